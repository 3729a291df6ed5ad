"""torchops with PyTorch's other features."""
