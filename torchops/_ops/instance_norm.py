"""An instance norm by way of the other two, for NormAct and for `fuse`."""

from typing import Any

import torch
from torch import Tensor

from torchops._ops.norm import batch_norm, group_norm


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    residual: Tensor | None,
    **act: Any,
) -> Tensor:
    """act(F.instance_norm(input, ...) + residual). `act` has the function and its params."""
    vectors = running_mean, running_var, weight, bias
    if not use_input_stats:
        return batch_norm(input, *vectors, False, momentum, eps, residual=residual, **act)
    shape = [*input.shape]
    if all(size == 1 for size in shape[2:]):
        raise ValueError(
            f"torchops: Expected more than 1 spatial element when training, got input size {shape}"
        )
    samples, channels, *spatial = shape
    if running_mean is None and running_var is None:
        dtype = (
            input.dtype if residual is None else torch.promote_types(input.dtype, residual.dtype)
        )
        return group_norm(input, channels, weight, bias, eps, residual=residual, dtype=dtype, **act)

    # The samples become more channels of one batch, each with a copy of the running statistics.
    if any(each is not None and each.shape != (channels,) for each in vectors):
        raise RuntimeError(
            f"torchops: the instance norm is not for the {channels} channels of input {shape}"
        )
    as_one = 1, samples * channels, *spatial
    if residual is not None and residual.shape != input.shape:
        raise RuntimeError(
            f"torchops: residual has shape {[*residual.shape]}, but input has shape {shape}"
        )
    residual = None if residual is None else residual.reshape(as_one)
    mean, var, weight, bias = [None if each is None else each.repeat(samples) for each in vectors]
    result = batch_norm(
        input.reshape(as_one),
        mean,
        var,
        weight,
        bias,
        True,
        momentum,
        eps,
        residual=residual,
        **act,
    )
    for running, copies in ((running_mean, mean), (running_var, var)):
        if running is not None and copies is not None:
            running.copy_(copies.view(samples, channels).mean(0))
    return result.view(shape)
