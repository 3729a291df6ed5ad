"""How an op works with the rest of PyTorch: tracers, DTensors, jagged tensors and subclasses.

`route.py` chooses among the routes, which learn about an op from its `description.py` alone.
No file imports Dynamo or torch.distributed.tensor: until a program has, it has no use for them.
"""
