"""Chooses the way for a call."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.overrides import has_torch_function

from torchops._inspection import Launch, note
from torchops._interop import dtensor, jagged, tracers
from torchops._interop.description import Op
from torchops._torch_private import disabled_torch_function, is_jit_tracing

_PASSIVE = (Tensor.__torch_function__.__func__, disabled_torch_function)  # type: ignore[attr-defined]


def is_ordinary(args: tuple[Any, ...]) -> bool:
    """Whether C++ can have the call as it is. Every call asks, so this is kept short.

    torch.export needs no test of its own: it traces with Dynamo, or else under a function mode,
    which makes `has_torch_function` true.
    """
    return not (
        is_dynamo_compiling()
        or type(args[0]) is not Tensor
        or has_torch_function(args)
        or is_jit_tracing()
    )


def _has_own_rules(args: Sequence[Any]) -> bool:
    """Whether an argument intercepts torch functions, among which it will not know ours."""
    for arg in args:
        handler = getattr(type(arg), "__torch_function__", _PASSIVE[0])
        if getattr(handler, "__func__", handler) not in _PASSIVE and not jagged.is_jagged(arg):
            return True
    return False


def wants_stock(name: str, args: tuple[Any, ...]) -> bool:
    """Whether a function named after one of torch.nn.functional should be that function.

    A compiler or an exporter then sees just what it would in the stock model.
    """
    if tracers.is_tracing():
        return True
    if has_proxy(args) or not _has_own_rules(args):
        return False
    note(Launch(name, "reference"))
    return True


def has_proxy(args: Sequence[Any]) -> bool:
    return any(isinstance(arg, Proxy) for arg in args)


def call(
    op: Op, args: tuple[Any, ...], inplace: bool, out: Tensor | None, accumulate: bool
) -> Tensor:
    if out is None and accumulate:
        raise ValueError(f"torchops.{op.name}: accumulate=True adds to out, but out is None")
    if out is not None and inplace:
        raise ValueError(f"torchops.{op.name}: give inplace=True or out, but not both")
    if type(out) is Tensor and is_ordinary(args):
        return op(args, inplace, out, accumulate)
    if tracers.is_tracing():
        return tracers.inline(op, args, inplace, out, accumulate)
    if has_proxy((*args, out)):
        return tracers.leaf_of_op(op, args, inplace, out, accumulate)
    if _has_own_rules((*args, out)):
        note(Launch(op.name, "reference"))
        return tracers.inline(op, args, inplace, out, accumulate)
    if dtensor.can_take([arg for arg in (*args, out) if isinstance(arg, Tensor)]):
        return dtensor.call(op, args, inplace, out, accumulate)
    if out is None and (result := jagged.call(op, args, inplace)) is not None:
        return result
    return op(args, inplace, out, accumulate)
