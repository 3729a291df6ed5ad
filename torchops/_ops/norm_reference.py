"""The norms' reference: the same result in stock ops, for autograd to differentiate."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchops._interop.route import is_traced
from torchops._native import define
from torchops._ops.catalogue import FROM_OUTPUT
from torchops._ops.stock_functions import FUNCTIONS, cast


@define(
    "_norm_reference(Tensor x, Tensor? weight, Tensor? bias, Tensor? residual,"
    " Tensor(a!)? running_mean, Tensor(b!)? running_var, int? groups, bool training,"
    " float momentum, float eps, str act, float[] params, ScalarType dtype) -> Tensor"
)
def apply(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    groups: int | None,
    training: bool,
    momentum: float,
    eps: float,
    act: str,
    params: Sequence[float],
    dtype: torch.dtype,
) -> Tensor:
    """act(norm(x) + residual), for a batch norm if there are no `groups`.

    The caller has checked the arguments, and `params` is complete.
    """
    compute = torch.promote_types(x.dtype, torch.float32)
    given = weight, bias, running_mean, running_var
    weight, bias, mean, var = [None if each is None else _packed(each, compute) for each in given]
    if groups is not None:
        total = _group_norm(cast(x, compute), groups, weight, bias, eps)
    else:
        total = _batch_norm(cast(x, compute), weight, bias, mean, var, training, momentum, eps)
        for running, wide in ((running_mean, mean), (running_var, var)):
            if training and running is not None and wide is not None and wide is not running:
                running.copy_(wide)
    if residual is not None:
        total = total + residual
    # So that the output which autograd saves is the result.
    total = cast(total, dtype) if act in FROM_OUTPUT else total
    return cast(FUNCTIONS[act](total, *params), dtype)


def _packed(vector: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous vector, since cuDNN does not look at the strides of running statistics."""
    return cast(vector if vector.is_contiguous() else vector.contiguous(), dtype)


def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    """PyTorch's own op, which exporters know. `F.batch_norm` would refuse an eps of 0."""
    if not is_traced() and x.size(1) == 0:  # which it refuses beside a weight
        return x.clone()
    rest = weight, bias, mean, var, training, momentum, eps, torch.backends.cudnn.enabled
    # On a CPU, its backward can mistake the layout of an image by the stride of an axis of size 1.
    if not is_traced() and x.is_cpu and x.dim() > 3 and any(size == 1 for size in x.shape):
        return torch.batch_norm(x.flatten(2), *rest).view(x.shape)
    return torch.batch_norm(x, *rest)


def _group_norm(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """Written out, since on channels_last PyTorch's may change the layout, or cancel."""
    grouped = x.unflatten(1, (groups, x.size(1) // groups))
    axes = [*range(2, grouped.dim())]
    centered = grouped - grouped.mean(axes, keepdim=True)
    total: Tensor = (centered * (centered.square().mean(axes, keepdim=True) + eps).rsqrt()).flatten(
        1, 2
    )
    along_channels = [x.size(1)] + [1] * (x.dim() - 2)
    if weight is not None:
        total = total * weight.reshape(along_channels)
    return total if bias is None else total + bias.reshape(along_channels)
