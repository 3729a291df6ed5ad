"""Times torchops beside eager PyTorch, torch.compile and the memory floor: `python -m bench -h`."""
