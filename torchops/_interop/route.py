"""Chooses the route of a call of an op or a drop-in. A formula asks only whether it is traced.

C++ cannot see Dynamo or torch.fx, and an exporter keeps even a composite op whole. So these choices
are made in Python, and only the one between the kernels and the reference is left to C++.
"""

import enum
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.overrides import has_torch_function

from torchops._inspection import Launch, note
from torchops._interop import dtensor, jagged, tracers
from torchops._interop.description import Op
from torchops._torch_private import disabled_torch_function, is_exporting, is_jit_tracing

# The `__torch_function__`s of subclasses that intercept nothing.
_PASSIVE = (Tensor.__torch_function__.__func__, disabled_torch_function)  # type: ignore[attr-defined]


class Route(enum.Enum):
    EAGER = enum.auto()  # on tensors that C++ takes, or on the plain ones inside them
    TRACER = enum.auto()  # under Dynamo, torch.export or torch.jit.trace
    PROXY = enum.auto()  # on a proxy of torch.fx
    SUBCLASS = enum.auto()  # on a subclass that intercepts torch functions, and does not know ours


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


def is_traced() -> bool:
    return is_dynamo_compiling() or is_exporting() or is_jit_tracing()


def choose(args: tuple[Any, ...]) -> Route:
    """The route of a call that may not be ordinary."""
    if is_traced():
        return Route.TRACER
    if any(isinstance(arg, Proxy) for arg in args):
        return Route.PROXY
    for arg in args:
        handler = getattr(type(arg), "__torch_function__", _PASSIVE[0])
        if getattr(handler, "__func__", handler) not in _PASSIVE and not jagged.is_jagged(arg):
            return Route.SUBCLASS
    return Route.EAGER


def wants_stock(name: str, args: tuple[Any, ...]) -> bool:
    """Whether a function named after one of torch.nn.functional should be that function.

    A compiler, an exporter or a subclass then sees just what it would in the stock model.
    """
    route = choose(args)
    if route is Route.SUBCLASS:
        note(Launch(name, "reference"))
    return route in (Route.TRACER, Route.SUBCLASS)


def call(
    op: Op,
    args: tuple[Any, ...],
    inplace: bool = False,
    out: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    """Calls an op. Each of `args` costs time, so callers leave out the last ones if they can."""
    if out is None and not accumulate and is_ordinary(args):
        return op.in_place(*args) if inplace else op.new(*args)
    if out is None and accumulate:
        raise ValueError(f"torchops.{op.name}: accumulate=True adds to out, but out is None")
    if out is not None and inplace:
        raise ValueError(f"torchops.{op.name}: give inplace=True or out, but not both")
    if type(out) is Tensor and is_ordinary(args):
        return op.dispatch(args, inplace, out, accumulate)

    route = choose((*args, out))
    if route is Route.PROXY:
        return tracers.leaf_of_op(op, args, inplace, out, accumulate)
    if route is Route.SUBCLASS:
        note(Launch(op.name, "reference"))
    if route is not Route.EAGER:
        return tracers.inline(op, args, inplace, out, accumulate)
    if dtensor.can_take([arg for arg in (*args, out) if isinstance(arg, Tensor)]):
        return dtensor.call(op, args, inplace, out, accumulate)
    if out is None and (result := jagged.call(op, args, inplace)) is not None:
        return result
    return op.dispatch(args, inplace, out, accumulate)
