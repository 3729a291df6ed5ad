"""The compiler behind `torchops.elementwise`. docs/architecture.md follows a call through it."""
