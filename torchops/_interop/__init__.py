"""The ways that a call takes when it is not an eager one on plain tensors.

`route.py` chooses among the others. None of them imports Dynamo or torch.distributed.tensor: until
a program has done so itself, it has no use for them.
"""
