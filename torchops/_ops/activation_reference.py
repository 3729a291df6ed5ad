"""The activations' reference: the same result in stock ops, for autograd to differentiate."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchops._interop import inductor
from torchops._native import define
from torchops._ops.catalogue import FROM_OUTPUT
from torchops._ops.stock_functions import FUNCTIONS, cast


@define(
    "_reference(Tensor x, Tensor? bias, Tensor? other, Tensor? first, Tensor? second, int? dim,"
    " bool gated, str act, float[] params, Tensor? onto) -> Tensor"
)
def apply(
    x: Tensor,
    bias: Tensor | None,
    other: Tensor | None,
    first: Tensor | None,
    second: Tensor | None,
    dim: int | None,
    gated: bool,
    act: str,
    params: Sequence[float],
    onto: Tensor | None,
) -> Tensor:
    """onto + act(x + bias + other), or act(x) * other, as a new tensor.

    The caller has checked the arguments. `params` is complete, and `first` and `second` replace its
    entries.
    """
    if gated and other is None:
        x, other = x.chunk(2, -1)
    alone = bias is None and other is None and onto is None and not params
    if alone and (x.is_floating_point() or act in ("relu", "_relu_dropping_nan")):
        # Autocast would widen some, such as exp.
        return x.clone() if act == "identity" else cast(FUNCTIONS[act](x), x.dtype)

    result = x.dtype if other is None else torch.promote_types(x.dtype, other.dtype)
    compute = torch.promote_types(result, torch.float32)

    def laid(operand: Tensor) -> Tensor:
        if dim is not None:
            operand = operand.reshape(-1, *[1] * (x.dim() - 1 - range(x.dim())[dim]))
        return cast(operand, compute)

    # An expanded x would leave the order of the result's axes to the other terms.
    expanded = x.layout == torch.strided and not x.is_nested and 0 in x.stride()
    total = x.to(compute, copy=True) if expanded else cast(x, compute)
    if bias is not None:
        bias = laid(bias)
        hinted = None if expanded else inductor.add_bias(x, bias)
        total = total + bias if hinted is None else hinted
    if other is not None and not gated:
        total = total + other
    given = [n if t is None else laid(t) for n, t in zip(params, (first, second), strict=False)]
    if act in FROM_OUTPUT and not gated and onto is None and result.is_floating_point:
        total = cast(total, result)  # so that the output which autograd saves is the result
    total = FUNCTIONS[act](total, *given)
    if other is not None and gated:
        total = total * other
    if onto is not None:
        total = total + onto
    if not result.is_floating_point:
        limits = torch.iinfo(result)
        total = total.nan_to_num(0).round().clamp(limits.min, limits.max)
    return cast(total, result)
