"""`torchops.fuse`. docs/architecture.md describes the way from a forward to a plan."""
