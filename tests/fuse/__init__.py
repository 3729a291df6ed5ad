"""`torchops.fuse`."""
