"""The reference path: each formula once in stock PyTorch ops, for autograd to differentiate.

It serves what the fused kernels do not: higher orders, forward mode, torch.func, compilers, export,
tensor subclasses and other devices. The caller has checked the arguments.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "identity": lambda x: x,
    "relu": torch.relu,
    "_relu_dropping_nan": lambda x: torch.relu(x).masked_fill(x.isnan(), 0),
    "leaky_relu": F.leaky_relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}


def bias_act(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    act: str,
    params: Sequence[float],
    dim: int | None,
) -> Tensor:
    """act(x + bias + residual), as a new tensor. `dim` counts from 0."""
    if bias is None and residual is None:
        return x.clone() if act == "identity" else FUNCTIONS[act](x, *params)

    result = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    compute = torch.promote_types(result, torch.float32)
    # An expanded x would leave the order of the result's axes to the other terms.
    total = x.to(compute, copy=0 in x.stride())
    if bias is not None:
        if dim is not None:
            bias = bias.reshape(bias.numel(), *[1] * (x.dim() - 1 - dim))
        total = total + bias.to(compute)
    if residual is not None:
        total = total + residual
    return FUNCTIONS[act](total, *params).to(result)


_library = torch.library.Library("torchops", "FRAGMENT")
_library.define(
    "_reference(Tensor x, Tensor? bias, Tensor? residual, str act, float[] params, int? dim)"
    " -> Tensor"
)
_library.impl("_reference", bias_act, "CompositeImplicitAutograd")
