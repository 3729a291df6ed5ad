"""How many elements a step's largest tensor must have for the step to be deferred."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import nn

from torchops._fuse.ops import CONSTANTS, TENSORS
from torchops._torch_private import is_any_autocast_enabled


class Least(NamedTuple):
    cpu: int
    gpu: int


ANY_SIZE = Least(0, 0)
# Below these a GPU waits for the host, which a site of few steps keeps longer than the stock ops
# do. On a CPU, a formula must also be worth its compilation.
BUILT_IN, FORMULA = Least(0, 2**24), Least(2**15, 2**24)
# A norm's site saves more passes than the others, and so is worth its host time sooner.
NORM, LONE_NORM = Least(0, 2**23), Least(2**15, 2**23)
# The stock loss takes ten passes or more, in several launches.
LOSS = Least(2**15, 2**20)
# From so many steps on, a site saves the host time too.
LONG = 5

# The number of elements in each of a call's tensors, and all else that tells of its steps' sizes.
OfCall = tuple[list[int], list[Any]]


def of_call(args: Any, kwargs: dict[str, Any]) -> OfCall:
    """An unknown object among the arguments makes the call unlike any other."""
    counts: list[int] = []
    others: list[Any] = [torch.is_grad_enabled(), is_any_autocast_enabled()]
    for x in (values := [*args, *kwargs.values()]):
        if (kind := type(x)) in TENSORS:
            counts.append(x.numel())
            others.append(x.device)
        elif kind in CONSTANTS:
            others.append(x)
        elif issubclass(kind, nn.Module):
            continue
        elif (kind is tuple or kind is list or kind is dict) and len(values) < 64:
            values += itertools.islice(x.values() if kind is dict else x, 64)
        else:
            others.append(object())
    return counts, others
