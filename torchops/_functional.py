"""The Python functions. Argument checks, autograd and the choice of path are in csrc/ops/."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Literal

import torch
from torch import Tensor

from torchops import _export
from torchops._native import ops

Keep = Literal["mask", "output"]
Params = float | Sequence[float]

_relu: Callable[..., Tensor] = ops.relu.default
_relu_: Callable[..., Tensor] = ops.relu_.default
_add_bias: Callable[..., Tensor] = ops.add_bias.default
_add_bias_: Callable[..., Tensor] = ops.add_bias_.default
_bias_act: Callable[..., Tensor] = ops.bias_act.default
_bias_act_: Callable[..., Tensor] = ops.bias_act_.default


def as_numbers(op: str, params: Params) -> tuple[float, ...]:
    """`params` as a tuple: a bare number counts as a tuple of one."""
    values = tuple(params) if isinstance(params, (tuple, list)) else (params,)
    numbers = []
    for value in values:
        if not isinstance(value, (float, int, Real, torch.SymFloat)):
            raise TypeError(f"{op}: params must be numbers, but holds a {type(value).__name__}")
        numbers.append(float(value))
    return tuple(numbers)


def relu(
    input: Tensor, inplace: bool = False, *, propagate_nan: bool = True, keep: Keep = "mask"
) -> Tensor:
    """max(input, 0), for any shape.

    Args:
        inplace: Write the result over `input`.
        propagate_nan: If false, a NaN gives 0, with gradient 0.
        keep: What to hold for the backward: a `"mask"` of one bit per element, or the `"output"`.
    """
    if _export.is_active():
        _export.check(_relu, input, propagate_nan, keep)
        return _export.bias_act(
            inplace, input, None, "relu" if propagate_nan else "_relu_dropping_nan"
        )
    op = _relu_ if inplace else _relu
    if propagate_nan and keep == "mask":  # each argument that is passed costs time
        return op(input)
    return op(input, propagate_nan, keep)


def add_bias(x: Tensor, bias: Tensor, dim: int | None = None, *, inplace: bool = False) -> Tensor:
    """x + bias, with the shape, dtype and order of axes of `x`.

    Args:
        bias: Of any float dtype. It broadcasts to `x`, or with `dim` is a vector along that axis.
        dim: 1 for NCHW, -1 for NHWC and for the output of a Linear.
        inplace: Write the result over `x`.
    """
    if _export.is_active():
        _export.check(_add_bias, x, bias, dim)
        return _export.bias_act(inplace, x, bias, "identity", dim=dim)
    return (_add_bias_ if inplace else _add_bias)(x, bias, dim)


def bias_act(
    x: Tensor,
    bias: Tensor | None,
    act: str = "relu",
    params: Params = (),
    dim: int | None = None,
    *,
    residual: Tensor | None = None,
    keep: Keep = "mask",
    inplace: bool = False,
) -> Tensor:
    """act(x + bias + residual), with the shape and order of axes of `x`.

    Args:
        bias: As in `add_bias`, or None.
        act: identity, relu, leaky_relu, gelu, gelu_tanh or silu.
        params: The function's parameters: leaky_relu's slope, 0.01 by default.
        dim: As in `add_bias`.
        residual: Of the shape of `x`. Its dtype and that of `x` promote to the result's.
        keep: What relu and leaky_relu hold for the backward: a `"mask"` of one bit per element, or
            the `"output"`. The others hold their inputs.
        inplace: Write the result over `x`.
    """
    no_params = isinstance(params, tuple) and not params
    numbers = None if no_params else as_numbers("torchops.bias_act", params)
    if _export.is_active():
        _export.check(_bias_act, x, bias, act, numbers, dim, residual, keep)
        return _export.bias_act(inplace, x, bias, act, numbers, dim, residual)
    op = _bias_act_ if inplace else _bias_act
    if residual is None and keep == "mask":  # each argument that is passed costs time
        return op(x, bias, act, numbers, dim)
    return op(x, bias, act, numbers, dim, residual, keep)
