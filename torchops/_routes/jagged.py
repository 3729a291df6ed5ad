"""Runs the fused kernels on the values of jagged nested tensors, where the rows lie end to end."""

from typing import Any

import torch
from torch import Tensor

from torchops._routes.ops import SIDES, Op


def is_jagged(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.jagged


def _values(operand: Tensor, x: Any, *, along_dim: bool) -> Tensor | None:
    """What stands for `operand` beside `x.values()`, if anything does."""
    if operand.is_nested:
        fits = is_jagged(operand) and operand.shape[:2] == x.shape[:2] and operand.dim() == x.dim()
        return operand.values() if fits and not along_dim else None
    if along_dim or operand.dim() <= x.dim() - 2:
        return operand
    outer = operand.shape[: operand.dim() - x.dim() + 2]
    fits = operand.dim() <= x.dim() and outer.numel() == 1
    return operand.reshape(operand.shape[len(outer) :]) if fits else None


def call(op: Op, args: tuple[Any, ...], inplace: bool) -> Tensor | None:
    """None if x is not jagged along axis 1 with no gaps, or an operand varies along the batch."""
    x = args[0]
    if not is_jagged(x) or x._ragged_idx != 1 or x.lengths() is not None or op.name == "fill":
        return None
    named = dict(zip(op.arguments, args, strict=False))
    dim = named.get("dim")
    if dim is not None:
        if not (2 <= dim < x.dim() or 2 - x.dim() <= dim < 0):
            return None
        named["dim"] = dim - (dim > 0)
    if op.name == "gated" and named["up"] is None and x.dim() == 2:
        return None
    for name, operand in named.items():
        if isinstance(operand, Tensor):
            # The backward must not hold what is about to be overwritten.
            operand = operand.clone() if inplace and operand.is_nested else operand
            values = _values(operand, x, along_dim=dim is not None and name in SIDES)
            if values is None:
                return None
            named[name] = values
    result = torch.nested.nested_tensor_from_jagged(
        op.new(*named.values()),
        x.offsets(),
        min_seqlen=x._maybe_min_seqlen,
        max_seqlen=x._maybe_max_seqlen,
    )
    if not result.requires_grad:  # or it would be a view that refuses to be written in grad mode
        result = result.detach()
    # copy_ has no derivative for a jagged tensor. Adding to -0.0 changes no value.
    return x.fill_(-0.0).add_(result) if inplace else result
