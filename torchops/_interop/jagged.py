"""Runs the fused kernels on the values of jagged nested tensors, where the rows lie end to end."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchops._interop.description import Op, Role
from torchops._torch_private import is_transformed, known_row_lengths, ragged_axis


def is_jagged(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.jagged


def _jagged_as(x: Any) -> Callable[[Tensor], Tensor]:
    """Makes values into a jagged tensor with the rows of x, and does not keep x alive."""
    shortest, longest = known_row_lengths(x)
    return functools.partial(
        torch.nested.nested_tensor_from_jagged,
        offsets=x.offsets(),
        min_seqlen=shortest,
        max_seqlen=longest,
    )


class _Values(torch.autograd.Function):
    """The values of x. `x.values()` would save x, and its backward fail after `x += relu(x)`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.restore = _jagged_as(x)
        return x.values().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.restore(grad)


def _values(operand: Tensor, x: Any, *, along_dim: bool) -> Tensor | None:
    """What stands for `operand` beside `x.values()`, if anything does."""
    if operand.is_nested:
        fits = is_jagged(operand) and operand.shape[:2] == x.shape[:2] and operand.dim() == x.dim()
        if not fits or along_dim:
            return None
        needs_grad = operand.requires_grad and torch.is_grad_enabled() and not is_transformed()
        return _Values.apply(operand) if needs_grad else operand.values()
    if along_dim or operand.dim() <= x.dim() - 2:
        return operand
    outer = operand.shape[: operand.dim() - x.dim() + 2]
    fits = operand.dim() <= x.dim() and outer.numel() == 1
    return operand.reshape(operand.shape[len(outer) :]) if fits else None


def _result_like(x: Tensor, values: Tensor) -> Tensor:
    result = _jagged_as(x)(values)
    # Without the detach, it would be a view that refuses to be written in grad mode.
    return result if result.requires_grad else result.detach()


def call(op: Op, args: tuple[Any, ...], inplace: bool) -> Tensor | None:
    """The op's result, or None if it cannot run on the values.

    It can if x is jagged along axis 1 with no gaps, and the op neither reduces along the first two
    axes nor has an operand that varies along them.
    """
    x, named = args[0], op.named(args)
    if not is_jagged(x) or ragged_axis(x) != 1 or x.lengths() is not None or op.new is None:
        return None
    if any(axis % x.dim() < 2 for axis in op.reduced_axes(named)):
        return None
    dim = named.get("dim")
    if dim is not None:
        if not (2 <= dim < x.dim() or 2 - x.dim() <= dim < 0):
            return None
        named["dim"] = dim - (dim > 0)
    for name, operand in named.items():
        if isinstance(operand, Tensor):
            # The backward must not save what is about to be overwritten.
            operand = operand.clone() if inplace and operand.is_nested else operand
            values = _values(
                operand, x, along_dim=dim is not None and op.roles[name] is Role.ALONG_DIM
            )
            if values is None:
                return None
            named[name] = values
    found: Any = op.new(*named.values())
    if isinstance(found, tuple):
        return (*(_result_like(x, each) for each in found),)  # type: ignore[return-value]
    result = _result_like(x, found)
    # copy_ has no derivative for a jagged tensor. Adding to -0.0 changes no value.
    return x.fill_(-0.0).add_(result) if inplace else result
