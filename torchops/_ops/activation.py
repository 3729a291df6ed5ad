"""relu, add_bias, activation, bias_act and gated, which apply a function of the catalogue.

csrc/ops/activation/ has their checks, kernels and backward.
"""

from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from torchops._interop import route
from torchops._interop.description import Arguments, Op, Role
from torchops._interop.route import is_ordinary
from torchops._ops.activation_reference import apply
from torchops._ops.catalogue import (
    FROM_OUTPUT,
    Params,
    as_arguments,
    numbers_for_checks,
    with_defaults,
)

Keep = Literal["mask", "output"]
# The values of `keep` that are not for users: see Keep in csrc/ops/activation/op.h.
ROUNDED_OUTPUT: Any = "_rounded_output"
COPY: Any = "_copy"


class _Activation(Op):
    """Describes all five. They differ only in the arguments that they have."""

    roles: ClassVar = {
        **dict.fromkeys(("input", "x", "gate", "residual", "up"), Role.FULL),
        **dict.fromkeys(("bias", "first", "second"), Role.ALONG_DIM),
    }

    def __init__(self, name: str, default_act: str = "relu", is_gate: bool = False) -> None:
        super().__init__(name)
        self.default_act, self.is_gate = default_act, is_gate

    def reference(self, *args: Any, onto: Tensor | None = None) -> Tensor:
        x, get = args[0], self.named(args).get
        act = get("act", self.default_act) if get("propagate_nan", True) else "_relu_dropping_nan"
        params = with_defaults(act, get("params") or ())
        terms = get("bias"), get("up" if self.is_gate else "residual"), get("first"), get("second")
        return apply(x, *terms, get("dim"), self.is_gate, act, params, onto)

    def reduced_axes(self, named: Arguments) -> tuple[int, ...]:
        """A packed gate reads both halves of its last axis."""
        return (-1,) if self.is_gate and named.get("up") is None else ()

    def result_shape(self, named: Arguments) -> torch.Size:
        shape = super().result_shape(named)
        return torch.Size([*shape[:-1], shape[-1] // 2]) if self.reduced_axes(named) else shape

    def reference_in_place(self, *args: Any) -> Tensor:
        named = self.named(args)
        if named.get("act") not in FROM_OUTPUT or named.get("residual") is None:
            return super().reference_in_place(*args)
        # The output that autograd saves must be the one that x gets, as in BiasAct::copy_result_to.
        x, bias, act = named["x"], named["bias"], named["act"]
        total = self.reference(x, bias, "identity", None, named.get("dim"), named["residual"])
        return x.copy_(self.reference(total.to(x.dtype), None, act))  # type: ignore[no-any-return]

    def saves_result(self, named: Arguments) -> bool:
        return named.get("act") in FROM_OUTPUT or named.get("keep") in ("output", ROUNDED_OUTPUT)

    def for_checks(self, args: tuple[Any, ...]) -> list[Any]:
        return numbers_for_checks(args)

    def as_keywords(self, named: Arguments) -> Arguments:
        tensors = named.pop("first", None), named.pop("second", None)
        if "params" in named:
            numbers = named["params"] or []
            merged = [n if t is None else t for n, t in zip(numbers, tensors, strict=False)]
            named["params"] = (*merged, *numbers[2:])
        return named

    def refusal_in_formula(self, named: Arguments) -> str:
        if self.reduced_axes(named):
            return "`gated` of one tensor depends on shapes. Pass both halves"
        return super().refusal_in_formula(named)


RELU, ACTIVATION, BIAS_ACT = map(_Activation, ("relu", "activation", "bias_act"))
ADD_BIAS, GATED = _Activation("add_bias", "identity"), _Activation("gated", "silu", is_gate=True)


def relu(
    input: Tensor, inplace: bool = False, *, propagate_nan: bool = True, keep: Keep = "mask"
) -> Tensor:
    """max(input, 0), for any shape.

    Args:
        inplace: Write the result over `input`.
        propagate_nan: If false, a NaN gives 0, with gradient 0.
        keep: What to save for the backward: a `"mask"` of one bit per element, or the `"output"`.
    """
    if not propagate_nan or keep != "mask":
        return route.call(RELU, (input, propagate_nan, keep), inplace)
    args = (input,)
    if is_ordinary(args):
        return RELU.in_place(input) if inplace else RELU.new(input)
    if route.wants_stock("relu", args):
        return F.relu(input, inplace)
    return route.call(RELU, args, inplace)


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
        accumulate: Add it to what is in `out`.
    """
    return route.call(ADD_BIAS, (x, bias, dim), inplace, out, accumulate)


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
        keep: What a function with a two-valued derivative should save for the backward: a `"mask"`
            of one bit per element, or the `"output"`.
        dim, inplace, out, accumulate: As in `add_bias`.
    """
    args: tuple[object, ...] = (x, act)
    if type(params) is not tuple or params or dim is not None or keep != "mask":
        numbers, tensors = as_arguments("torchops.activation", params)
        args += (numbers, dim, keep, *tensors)
    return route.call(ACTIVATION, args, inplace, out, accumulate)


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
    return route.call(BIAS_ACT, args, inplace, out, accumulate)


def gated(gate: Tensor, up: Tensor | None = None, act: str = "silu", params: Params = ()) -> Tensor:
    """act(gate) * up, saving only the two for the backward.

    Args:
        up: Of the shape of `gate`. If None, `gate` holds both along its last axis, the gate in the
            first half. (`torch.nn.functional.glu` activates the second half.)
        act, params: As in `activation`. A tensor parameter broadcasts to the result.
    """
    args: tuple[object, ...] = (gate, up, act)
    if type(params) is not tuple or params:
        numbers, tensors = as_arguments("torchops.gated", params)
        args += (numbers, *tensors)
    return route.call(GATED, args)
