"""The public ops on the reference path, with no call into C++.

This is for tracers, and for tensor subclasses that know only stock functions. Each function has its
op's arguments, which the caller has checked.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from torchops._ops import reference
from torchops._ops.catalogue import PARAMETERS
from torchops._ops.stock_functions import FROM_OUTPUT, OPERATIONS


def _apply(
    x: Tensor,
    bias: Tensor | None,
    act: str = "relu",
    params: Sequence[float] | None = None,
    dim: int | None = None,
    residual: Tensor | None = None,
    keep: str = "mask",
    first: Tensor | None = None,
    second: Tensor | None = None,
    *,
    gated: bool = False,
    onto: Tensor | None = None,
    in_place: bool = False,
) -> Tensor:
    if (
        in_place and act in FROM_OUTPUT and residual is not None
    ):  # as in csrc/ops/activation/schemas.cpp
        return _apply(_apply(x, bias, "identity", None, dim, residual).to(x.dtype), None, act)
    given = list(params or ())
    given += [p.default or 0.0 for p in PARAMETERS[act][len(given) :]]
    dim = None if dim is None else range(x.dim())[dim]
    return reference.apply(x, bias, residual, first, second, dim, gated, act, given, onto)


def _relu(input: Tensor, propagate_nan: bool = True, keep: str = "mask") -> Tensor:
    return _apply(input, None, "relu" if propagate_nan else "_relu_dropping_nan")


def _add_bias(
    x: Tensor, bias: Tensor, dim: int | None = None, onto: Tensor | None = None
) -> Tensor:
    return _apply(x, bias, "identity", dim=dim, onto=onto)


def _activation(
    x: Tensor,
    act: str,
    params: Sequence[float] | None = None,
    dim: int | None = None,
    *rest: Any,
    **named: Any,
) -> Tensor:
    return _apply(x, None, act, params, dim, None, *rest, **named)


def _gated(
    gate: Tensor,
    up: Tensor | None = None,
    act: str = "silu",
    params: Sequence[float] | None = None,
    first: Tensor | None = None,
    second: Tensor | None = None,
) -> Tensor:
    return _apply(gate, None, act, params, None, up, first=first, second=second, gated=True)


def _binary(x: Tensor, y: Tensor | float, op: str, onto: Tensor | None = None) -> Tensor:
    tensor, number = (y, 0.0) if isinstance(y, Tensor) else (None, y)
    result = reference.binary(x, tensor, number, op)
    return result if onto is None else onto + result


_OPS: dict[str, Callable[..., Tensor]] = {
    "relu": _relu,
    "add_bias": _add_bias,
    "activation": _activation,
    "bias_act": _apply,
    "gated": _gated,
    "binary": _binary,
    "fill": lambda x, value: OPERATIONS["_fill"](x, value),
}


def call(
    name: str, *args: Any, out: Tensor | None = None, accumulate: bool = False, **named: Any
) -> Tensor:
    """What `torch.ops.torchops.<name>` does. An in-place op's x must be given by position."""
    if name.endswith("_"):
        # The backward must not hold x's storage, which any operand may share.
        copies = [arg.clone() if isinstance(arg, Tensor) else arg for arg in args]
        named = {**named, "in_place": True} if name == "bias_act_" else named
        return args[0].copy_(_OPS[name[:-1]](*copies, **named))  # type: ignore[no-any-return]
    result = _OPS[name](*args, **named, **({"onto": out} if accumulate else {}))
    if out is not None and (out.shape != result.shape or out.dtype != result.dtype):
        raise RuntimeError(f"torchops.{name}: out must have the shape and dtype of the result")
    return result if out is None else out.copy_(result)
