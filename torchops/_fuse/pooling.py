"""Max pooling that does not save its input.

A stock pool saves both its input and an int64 index for each window. Its backward zeroes the whole
gradient, and then scatters into it.
"""

import functools
import itertools
import math
import operator
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops._elementwise.graph import FLOATS
from torchops._elementwise.op import OptionalOp
from torchops._fuse.ops import POOLS, TENSORS, Op, is_dense
from torchops._ops.norm import CHANNELS_LAST

PATTERN = "max-pool"
TILED, INDICES_ONLY = f"{PATTERN}, as a formula", f"{PATTERN}, saving only its indices"
_LARGEST_WINDOW = 9  # Each of a window's elements is an operand of the formula.
_PACKET_BYTES = 16
_Sizes = tuple[int, ...]


def sizes_of(op: Op, given: Any) -> list[_Sizes] | None:
    """A call's window, stride, padding and dilation along each axis. None if it is not plain."""
    x, window, rank = given.get("input"), given.get("kernel_size"), POOLS.index(op.name) + 1
    if not (type(x) in TENSORS and is_dense(x) and x.dtype in FLOATS and x.dim() == rank + 2):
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
    """The pool in one pass each way, if its windows cover x exactly once."""
    if window != stride or any(padding) or {*dilation} != {1}:
        return None
    if min(window) < 1 or not 1 < math.prod(window) <= _LARGEST_WINDOW:
        return None
    if any(map(operator.mod, x.shape[2:], window)) or not _suits_a_formula(x, window):
        return None
    if x.requires_grad and x.is_inference():  # for which a stock op records no gradient
        return None
    formulas = _formulas(window)
    found = formulas.largest(x.detach())
    return found and _Tiled.apply(x, found, formulas)[0]  # type: ignore[no-any-return,no-untyped-call,unused-ignore]


def _suits_a_formula(x: Tensor, window: _Sizes) -> bool:
    """Whether the formula is quicker than the stock kernel, and its result has the same strides."""
    if x.stride(1) != 1:
        # A GPU's strided loop is ahead only while it has few operands.
        return x.is_contiguous() and (x.is_cpu or math.prod(window) <= 4)
    # A CPU's stock kernel is quick in channels_last. A GPU's is beaten by loads of whole packets.
    if x.is_cpu or x.dim() == 3 or x.size(1) * x.itemsize % _PACKET_BYTES:
        return False
    # A formula would give an axis of size 1 another stride, which sways a convolution's layout.
    has_long_axes = all(map(operator.gt, x.shape, (1, 1, *window)))
    return has_long_axes and x.is_contiguous(memory_format=CHANNELS_LAST[x.dim()])


class _Formulas(NamedTuple):
    places: Any  # indices, of which each takes one element from every window
    largest: OptionalOp
    spread: OptionalOp


@functools.cache
def _formulas(window: _Sizes) -> _Formulas:
    slices = ([slice(start, None, size) for start in range(size)] for size in window)
    places: Any = tuple(itertools.product([...], *slices))

    def max_pool(x: Tensor) -> tuple[Tensor, Tensor]:
        """Each window's result and its place. As in PyTorch, the first of equals or last NaN."""
        best = x[places[0]]
        chosen = torch.zeros_like(best)  # in the dtype of x, so that all operands share packets
        for i, place in enumerate(places[1:], 1):
            wins = (x[place] > best) | x[place].isnan()
            best, chosen = torch.where(wins, x[place], best), torch.where(wins, i, chosen)
        return best, chosen

    def max_pool_backward(out: Tensor, grad: Tensor, chosen: Tensor) -> Tensor:
        for i, place in enumerate(places):
            out[place].copy_(torch.where(chosen == i, grad, 0))
        return out

    return _Formulas(places, OptionalOp(max_pool), OptionalOp(max_pool_backward))


class _Tiled(torch.autograd.Function):
    """The gradient of a tiled pool's result. A formula's own would read x again, and not `chosen`.

    The second result is empty. It links a gradient that is differentiated again to x, which then
    gets zeros from it, as in PyTorch.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, found: Any, formulas: _Formulas) -> tuple[Tensor, Tensor]:
        (best, chosen), link = found, x.new_empty(0)
        ctx.formulas, ctx.layout = formulas, (x.shape, x.stride())
        ctx.save_for_backward(chosen, link)
        ctx.save_for_forward(chosen)
        return best, link

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
        (chosen, link), spread = ctx.saved_tensors, ctx.formulas.spread
        out = grad.new_empty_strided(*ctx.layout)
        if torch.is_grad_enabled() or spread(out, grad, chosen) is None:
            out = spread.__wrapped__(out, grad, chosen) + link.sum()
        return out, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> tuple[Tensor, Tensor]:
        (chosen,), result = ctx.saved_tensors, tangent.new_zeros(())
        for i, place in enumerate(ctx.formulas.places):
            result = torch.where(chosen == i, tangent[place], result)
        return result, tangent.new_empty(0)


def without_saving_input(op: Op, given: dict[str, Any]) -> Tensor:
    """The stock pool. With the indices, its backward needs no more of the input than its layout."""
    with torch.autograd.graph.saved_tensors_hooks(_pack, _unpack):
        return op.function(**given | {"return_indices": True})[0]  # type: ignore[no-any-return]


def _pack(x: Tensor) -> Any:
    if x.dtype is torch.int64:  # the indices
        return x
    return weakref.ref(x.untyped_storage()), x.shape, x.stride(), x.dtype, x.device


def _unpack(packed: Any) -> Tensor:
    """The indices, or a stand-in for the input. It borrows the input's memory if that is there."""
    if isinstance(packed, Tensor):
        return packed
    reference, shape, strides, dtype, device = packed
    storage = None if torch.compiler.is_dynamo_compiling() else reference()
    if storage is None or not storage.nbytes():
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)
