"""Max pooling that saves half as much for the backward.

A stock pool saves both its input and an int64 index for each window. Its backward zeroes the whole
gradient, and then scatters into it.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchops._elementwise.op import OptionalOp
from torchops._fuse.ops import POOLS, TENSORS, Op, is_dense
from torchops._fuse.recompute import unpack_by_calling
from torchops._ops.norm import CHANNELS_LAST

PATTERN = "max-pool"
TILED, INDICES_ONLY = f"{PATTERN}, as a formula", f"{PATTERN}, saving only its indices"
_LARGEST_WINDOW = 9  # Each of a window's elements is an operand of the formula.
_PACKET_BYTES = 16
_Sizes = tuple[int, ...]


def sizes_of(op: Op, given: Any) -> list[_Sizes] | None:
    """A call's window, stride, padding and dilation along each axis. None if it is not plain."""
    x, window, rank = given.get("input"), given.get("kernel_size"), POOLS.index(op.name) + 1
    if not (type(x) in TENSORS and is_dense(x) and x.is_floating_point() and x.dim() == rank + 2):
        return None
    # On a CPU, autocast widens the pool of a volume.
    is_usual = x.is_cuda or (x.is_cpu and not (rank == 3 and torch.is_autocast_enabled("cpu")))
    if not is_usual or type(given.get("ceil_mode", False)) is not bool:
        return None
    if given.get("return_indices", False) is not False:
        return None
    stride = window if given.get("stride") is None else given["stride"]
    found = []
    for sizes in (window, stride, given.get("padding", 0), given.get("dilation", 1)):
        sizes = (*sizes,) if type(sizes) in (tuple, list) else (sizes,) * rank
        if len(sizes) != rank or {*map(type, sizes)} != {int}:
            return None
        found.append(sizes)
    return found


def tiled(
    x: Tensor, window: _Sizes, stride: _Sizes, padding: _Sizes, dilation: _Sizes
) -> Tensor | None:
    """The pool in one pass each way, if its windows cover x exactly once. It saves x alone."""
    if window != stride or any(padding) or {*dilation} != {1}:
        return None
    if min(window) < 1 or not 1 < math.prod(window) <= _LARGEST_WINDOW:
        return None
    if any(size % each for size, each in zip(x.shape[2:], window, strict=True)):
        return None
    return _largest_of_each(window)(x) if _suits_a_formula(x, window) else None


def _suits_a_formula(x: Tensor, window: _Sizes) -> bool:
    """Whether the formula is quicker than the stock kernel, and its result has the same strides."""
    if x.dim() == 3 or x.stride(1) != 1:
        # A GPU's strided loop is ahead only while it has few operands.
        return x.is_contiguous() and (x.is_cpu or math.prod(window) <= 4)
    # A CPU's stock kernel is quick in channels_last. A GPU's is beaten by loads of whole packets.
    if x.is_cpu or x.size(1) * x.itemsize % _PACKET_BYTES:
        return False
    # A formula would give an axis of size 1 another stride, which sways a convolution's layout.
    has_long_axes = all(map(operator.gt, x.shape, (1, 1, *window)))
    return has_long_axes and x.is_contiguous(memory_format=CHANNELS_LAST[x.dim()])


@functools.cache
def _largest_of_each(window: _Sizes) -> OptionalOp:
    slices = ([slice(start, None, size) for start in range(size)] for size in window)
    places: Any = tuple(itertools.product([...], *slices))  # each takes one element of each window

    def max_pool(x: Tensor) -> Tensor:
        """As in PyTorch, the gradient goes to the first of equals, or to the last NaN."""
        best: Tensor = x[places[0]]
        for place in places[1:]:
            best = torch.where((x[place] > best) | x[place].isnan(), x[place], best)
        return best

    return OptionalOp(max_pool)


def without_saving_input(op: Op, given: dict[str, Any]) -> Tensor:
    """The stock pool. With the indices, its backward needs no more of the input than its layout."""
    with torch.autograd.graph.saved_tensors_hooks(_pack, unpack_by_calling):
        return op.function(**given | {"return_indices": True})[0]  # type: ignore[no-any-return]


def _pack(x: Tensor) -> Callable[[], Tensor]:
    if not x.is_floating_point():
        return lambda: x
    options: Any = {"dtype": x.dtype, "device": x.device}
    return functools.partial(torch.empty_strided, x.shape, x.stride(), **options)
