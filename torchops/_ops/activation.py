"""The Python functions. Argument checks, autograd and the choice of path are in csrc/ops/."""

from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from torchops._interop import description as ops
from torchops._interop import route
from torchops._interop.route import is_ordinary
from torchops._ops.catalogue import TENSORS, Params, as_arguments, as_number

Keep = Literal["mask", "output"]


def _call(
    op: ops.Op,
    args: tuple[object, ...],
    inplace: bool = False,
    out: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    """Each argument in `args` costs time, so callers leave out the last ones if they can."""
    if out is None and not accumulate and is_ordinary(args):
        return op.in_place(*args) if inplace else op.new(*args)
    return route.call(op, args, inplace, out, accumulate)


def relu(
    input: Tensor, inplace: bool = False, *, propagate_nan: bool = True, keep: Keep = "mask"
) -> Tensor:
    """max(input, 0), for any shape.

    Args:
        inplace: Write the result over `input`.
        propagate_nan: If false, a NaN gives 0, with gradient 0.
        keep: What to hold for the backward: a `"mask"` of one bit per element, or the `"output"`.
    """
    if not propagate_nan or keep != "mask":
        return _call(ops.RELU, (input, propagate_nan, keep), inplace)
    args = (input,)
    if is_ordinary(args):
        return ops.RELU.in_place(input) if inplace else ops.RELU.new(input)
    if route.wants_stock("relu", args):
        return F.relu(input, inplace)
    return route.call(ops.RELU, args, inplace, None, False)


def add_bias(
    x: Tensor,
    bias: Tensor,
    dim: int | None = None,
    *,
    inplace: bool = False,
    out: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    """x + bias, with the shape, dtype and order of axes of `x`.

    Args:
        bias: Of any float dtype. It broadcasts to `x`, or with `dim` is a vector along that axis.
        dim: 1 for NCHW, -1 for NHWC and for the output of a Linear.
        inplace: Write the result over `x`.
        out: Write it here. Such a call is not differentiable.
        accumulate: Add it to what `out` holds.
    """
    return _call(ops.ADD_BIAS, (x, bias, dim), inplace, out, accumulate)


def activation(
    x: Tensor,
    act: str,
    params: Params = (),
    dim: int | None = None,
    *,
    keep: Keep = "mask",
    inplace: bool = False,
    out: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    """act(x), with the shape, dtype and order of axes of `x`.

    Args:
        act: One of `torchops.functions()`.
        params: The function's parameters, in order. A tensor is laid out as a bias is, and gets a
            gradient. Those that are left out take their defaults.
        keep: What a function with a two-valued derivative should hold for the backward: a `"mask"`
            of one bit per element, or the `"output"`.
        dim, inplace, out, accumulate: As in `add_bias`.
    """
    args: tuple[object, ...] = (x, act)
    if type(params) is not tuple or params or dim is not None or keep != "mask":
        numbers, tensors = as_arguments("torchops.activation", params)
        args += (numbers, dim, keep, *tensors)
    return _call(ops.ACTIVATION, args, inplace, out, accumulate)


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
    out: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    """act(x + bias + residual), with the shape and order of axes of `x`.

    Args:
        bias: As in `add_bias`, or None.
        residual: Of the shape of `x`. Its dtype and that of `x` promote to the result's.
        act, params, dim, keep, inplace, out, accumulate: As in `activation`.
    """
    args: tuple[object, ...] = (x, bias, act, None, dim)
    if type(params) is not tuple or params:
        numbers, tensors = as_arguments("torchops.bias_act", params)
        args = (x, bias, act, numbers, dim, residual, keep, *tensors)
    elif residual is not None or keep != "mask":
        args += (residual, keep)
    return _call(ops.BIAS_ACT, args, inplace, out, accumulate)


def gated(gate: Tensor, up: Tensor | None = None, act: str = "silu", params: Params = ()) -> Tensor:
    """act(gate) * up, holding only the two for the backward.

    Args:
        up: Of the shape of `gate`. If None, `gate` holds both along its last axis, the gate in the
            first half. (`torch.nn.functional.glu` activates the second half.)
        act, params: As in `activation`. A tensor parameter broadcasts to the result.
    """
    args: tuple[object, ...] = (gate, up, act)
    if type(params) is not tuple or params:
        numbers, tensors = as_arguments("torchops.gated", params)
        args += (numbers, *tensors)
    return _call(ops.GATED, args)


def binary(
    x: Tensor, y: Tensor | float, op: str, *, out: Tensor | None = None, accumulate: bool = False
) -> Tensor:
    """op(x, y). The two broadcast together, and promote, as in PyTorch.

    Args:
        op: add, sub, mul, div, maximum, minimum or pow.
        out, accumulate: As in `add_bias`.
    """
    if isinstance(y, TENSORS):
        return _call(ops.BINARY, (x, y, op), False, out, accumulate)
    number = as_number("torchops.binary", "y", y)
    return _call(ops.BINARY_NUMBER, (x, number, op), False, out, accumulate)


def fill_(x: Tensor, value: Tensor | float) -> Tensor:
    """Writes a number, or a 0-d tensor, to each element of `x`, and returns `x`."""
    if isinstance(value, TENSORS):
        return _call(ops.FILL, (x, value), True)
    return _call(ops.FILL_NUMBER, (x, as_number("torchops.fill_", "value", value)), True)
