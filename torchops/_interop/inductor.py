"""Gives Inductor the backward that it has for a Linear's or a convolution's own bias.

There it stores the gradient, which the matrix product needs anyway, and sums what it stored. A bias
that is added afterwards comes first in the backward, so Inductor would compute the gradient twice:
once inside the sum, and once to store it.
"""

from typing import Any

import torch
from torch import Tensor

from torchops._native import define
from torchops._torch_private import (
    FunctionalTensor,
    is_exporting,
    is_transformed,
    stored_by_inductor,
)

_PRODUCTS = ("Mm", "Addmm", "Bmm", "Convolution")
_VIEWS = ("UnsafeView", "View")


class _AddToProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor) -> Tensor:
        ctx.dtype, ctx.like_bias = x.dtype, (bias.shape, bias.dtype)
        return x.to(bias.dtype) + bias

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        shape, dtype = ctx.like_bias
        stored = stored_by_inductor(grad.to(ctx.dtype))
        return stored, stored.to(dtype).sum_to_size(shape)


def _is_product(x: Tensor) -> bool:
    node = x.grad_fn
    while node and node.name().partition("Backward")[0] in _VIEWS:
        node = node.next_functions[0][0]
    return node is not None and node.name().partition("Backward")[0] in _PRODUCTS


@define("_add_bias(Tensor x, Tensor bias) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
def _add_bias(x: Tensor, bias: Tensor) -> Tensor:
    """x + bias, in the dtype of bias. Dynamo keeps this whole, and AOTAutograd traces it."""
    if type(x) is FunctionalTensor and not is_transformed() and _is_product(x):
        return _AddToProduct.apply(x, bias)  # type: ignore[no-any-return]
    return x.to(bias.dtype) + bias


_op = torch.ops.torchops._add_bias.default


def add_bias(x: Tensor, bias: Tensor) -> Tensor | None:
    """x + bias with that backward, if torch.compile is tracing a GPU's step. Otherwise None."""
    if not torch.compiler.is_dynamo_compiling() or is_exporting():
        return None
    plain = type(x) is Tensor and type(bias) in (Tensor, torch.nn.Parameter)
    if not plain or not x.is_cuda or not bias.requires_grad or is_transformed():
        return None
    return _op(x, bias)  # type: ignore[no-any-return]
