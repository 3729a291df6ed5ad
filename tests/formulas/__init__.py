"""`torchops.elementwise`."""
