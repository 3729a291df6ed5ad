"""layer_norm and rms_norm, alone and with the add before them.

csrc/ops/row_norm/ has their checks, kernels and backward.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from torchops._interop import route
from torchops._interop.description import Arguments, Op, Role
from torchops._interop.route import is_ordinary
from torchops._native import define
from torchops._ops.norm import stock_layout
from torchops._ops.stock_functions import cast
from torchops._torch_private import AUTOCAST_WIDENS_RMS_NORM


@define(
    "_row_norm_reference(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, int axes,"
    " bool centers, float eps, float offset, ScalarType dtype, bool keeps_layout) -> Tensor[]"
)
def _reference(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    axes: int,
    centers: bool,
    eps: float,
    offset: float,
    dtype: torch.dtype,
    keeps_layout: bool,
) -> list[Tensor]:
    """The norm, and then the sum if there is a residual. The caller has checked the arguments."""
    if not 0 < axes <= x.dim():
        raise ValueError(f"torchops._row_norm_reference: x has {x.dim()} axes, and not {axes}")
    total = x if residual is None else x + residual
    compute, row = torch.promote_types(total.dtype, torch.float32), [*range(-axes, 0)]
    y = cast(total, compute)
    if centers:
        y = y - y.mean(row, keepdim=True)
    y = y * (y.square().mean(row, keepdim=True) + eps).rsqrt()
    if weight is not None:
        scale = cast(weight, compute)
        y = y * (scale + offset if offset else scale)
    if bias is not None:
        y = y + bias
    y = cast(y if keeps_layout else y.contiguous(), dtype)
    return [y] if residual is None else [y, total]


class _RowNorm(Op):
    """Describes all four. They differ only in the arguments that they have."""

    roles: ClassVar = {
        **dict.fromkeys(("input", "residual"), Role.FULL),
        **dict.fromkeys(("weight", "bias"), Role.BROADCAST),
    }

    def reference(self, *args: Any) -> Any:
        x, named, centers = args[0], self.named(args), "bias" in self.arguments
        get, residual = named.get, named.get("residual")
        dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
        compute = torch.promote_types(dtype, torch.float32)
        if (
            x.is_cuda
            and torch.is_autocast_enabled("cuda")
            and (centers or AUTOCAST_WIDENS_RMS_NORM)
        ):
            dtype = compute
        eps = get("eps", 1e-5 if centers else None)
        results = _reference(
            *(x, residual, get("weight"), get("bias"), len(named["normalized_shape"]), centers),
            torch.finfo(compute).eps if eps is None else eps,
            *(get("offset", 0.0), get("dtype") or dtype, get("keeps_layout", False)),
        )
        return results[0] if residual is None else (*results,)

    def reduced_axes(self, named: Arguments) -> tuple[int, ...]:
        return (*range(-len(named["normalized_shape"]), 0),)

    def as_keywords(self, named: Arguments) -> Arguments:
        return {name: x for name, x in named.items() if name not in ("keeps_layout", "saves_copy")}


LAYER_NORM, ADD_LAYER_NORM = _RowNorm("layer_norm"), _RowNorm("add_layer_norm")
RMS_NORM, ADD_RMS_NORM = _RowNorm("rms_norm"), _RowNorm("add_rms_norm")


def _fits_stock(input: Tensor, shape: Sequence[int], *parameters: Tensor | None) -> bool:
    """PyTorch's take parameters of the row's shape alone, and not every mix of dtypes."""
    is_cast = input.is_cuda and torch.is_autocast_enabled("cuda")
    return all(
        each is None or (each.dim() == len(shape) and (is_cast or each.dtype == input.dtype))
        for each in parameters
    )


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    offset: float = 0.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """(input - mean) / sqrt(variance + eps) * (offset + weight) + bias, over the last axes.

    Args:
        weight, bias: Their shapes end in `normalized_shape`, and broadcast to that of `input`.
        offset: Added to the weight in float32 or wider. Without a weight, the scale is 1.
        dtype: The result's. Without it, CUDA's autocast gives float32, as with PyTorch's.
    """
    args = input, normalized_shape, weight, bias, eps
    if offset or dtype is not None:
        return route.call(LAYER_NORM, (*args, offset, dtype))
    if is_ordinary(args):
        return LAYER_NORM.new(*args)
    if route.wants_stock("layer_norm", args) and _fits_stock(*args[:-1]):
        return F.layer_norm(*args)
    return route.call(LAYER_NORM, args)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    offset: float = 0.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """input / sqrt(mean(input²) + eps) * (offset + weight), over the last axes.

    Args:
        eps: By default that of float32, or of float64 for such an input.
        weight, offset, dtype: As in `layer_norm`.
    """
    args = input, normalized_shape, weight, eps
    if offset or dtype is not None:
        return route.call(RMS_NORM, (*args, offset, dtype))
    if is_ordinary(args):
        # PyTorch's keeps channels_last, and makes any other layout contiguous.
        if (
            input.dim() > 3
            and not input.is_nested
            and stock_layout(input) != torch.contiguous_format
        ):
            return RMS_NORM.new(*args, 0.0, None, True)
        return RMS_NORM.new(*args)
    if route.wants_stock("rms_norm", args) and _fits_stock(*args[:-1]):
        return F.rms_norm(*args)
    return route.call(RMS_NORM, args)


def add_layer_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    offset: float = 0.0,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """(layer_norm(input + residual, ...), input + residual).

    The two have one shape. Their sum has the promoted dtype, and is normalised as it is stored.
    """
    args = input, residual, normalized_shape, weight, bias, eps, offset, dtype
    return route.call(ADD_LAYER_NORM, args)  # type: ignore[return-value]


def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    offset: float = 0.0,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """(rms_norm(input + residual, ...), input + residual), as in `add_layer_norm`."""
    args = input, residual, normalized_shape, weight, eps, offset, dtype
    return route.call(ADD_RMS_NORM, args)  # type: ignore[return-value]
