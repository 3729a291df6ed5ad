"""The elementwise losses of torch.nn.functional, for `reduction="none"`.

Some are ATen ops of their own, and are lowered here. The others are made of ops that a formula has.
"""

import math
import sys
import traceback
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchops._elementwise.graph import Node, Operand
from torchops._elementwise.lowering import LOWERINGS, Lowering
from torchops._rounding import SHORT_FLOATS

NAMES = {
    "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy",
    "binary_cross_entropy_with_logits", "kl_div", "poisson_nll_loss", "gaussian_nll_loss",
    "soft_margin_loss", "hinge_embedding_loss", "margin_ranking_loss",
}  # fmt: skip

_clamp, _sign = LOWERINGS["clamp"], LOWERINGS["sign"]


def require_same_shape(input: Tensor, target: Tensor) -> None:
    if input.shape != target.shape:
        raise ValueError(
            f"the target has shape {list(target.shape)}, but must have that of the input, "
            f"{list(input.shape)}"
        )


def expect_same_shape(input: Tensor, target: Tensor) -> None:
    if input.shape != target.shape:
        warnings.warn(
            f"a loss in a formula broadcasts a target of shape {list(target.shape)} against an "
            f"input of shape {list(input.shape)}, which is seldom what is meant",
            stacklevel=2,
        )


def require_same_rank(input: Tensor, other: Tensor) -> None:
    if input.dim() != other.dim():
        raise RuntimeError(
            f"shapes {list(input.shape)} and {list(other.shape)} must have as many axes"
        )


def require_no_larger(input: Tensor, other: Tensor) -> None:
    if torch.broadcast_tensors(input, other)[0].shape != input.shape:
        raise RuntimeError(
            f"shape {list(other.shape)} does not broadcast to the input's, {list(input.shape)}"
        )


# What PyTorch asks of the shape of each other positional argument, beside that of the first.
SHAPE_CHECKS = {
    "binary_cross_entropy": require_same_shape,
    "binary_cross_entropy_with_logits": require_same_shape,
    **dict.fromkeys(("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"), expect_same_shape),
    "margin_ranking_loss": require_same_rank,
    "soft_margin_loss": require_no_larger,
}


def all_keywords(function: object, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those that a function mode was given, and the `weight` that F.l1_loss does not pass on."""
    if function is F.l1_loss and "weight" not in kwargs:
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_code is F.l1_loss.__code__:
                return {**kwargs, "weight": frame.f_locals["weight"]}
    return kwargs


def is_reduced(kwargs: dict[str, Any]) -> bool:
    if kwargs.get("size_average") is not None or kwargs.get("reduce") is not None:
        return kwargs.get("reduce") is not False
    return kwargs.get("reduction") != "none"


def laid_out_variance(var: Tensor, input: Tensor) -> Tensor:
    """The view of `var` that gaussian_nll_loss broadcasts."""
    if var.shape != input.shape and var.shape == input.shape[:-1]:
        return var.unsqueeze(-1)
    require_variance(var, input)
    return var


def require_variance(var: Tensor, input: Tensor) -> None:
    """For a variance that must broadcast as it is: it has the input's shape, but for one 1."""
    others = [own for own, size in zip(var.shape, input.shape, strict=False) if own != size]
    if var.dim() != input.dim() or others not in ([], [1]):
        raise ValueError(
            f"`var` has shape {list(var.shape)}, which does not fit an input of shape "
            f"{list(input.shape)}. Give it an axis of size 1 for each that it lacks"
        )


def gaussian_nll(input: Tensor, target: Tensor, var: Tensor, full: bool, eps: float) -> Tensor:
    """PyTorch's waits for the device, to raise for a negative variance. Here that gives a NaN."""
    floor = var.clone()
    with torch.no_grad():  # the gradient passes the floor
        floor.clamp_(min=eps).masked_fill_(var < 0, math.nan)
    loss = 0.5 * (floor.log() + (input - target) ** 2 / floor)
    return loss + 0.5 * math.log(2 * math.pi) if full else loss


def _smooth_l1(x: Node, target: Node, _reduction: int, beta: Operand = 1.0) -> Node:
    distance = abs(x - target)
    return (distance < beta).select(0.5 * distance * distance / beta, distance - 0.5 * beta)


def _smooth_l1_backward(grad: Node, x: Node, target: Node, _reduction: int, beta: Operand) -> Node:
    error = x - target
    return (abs(error) >= beta).select(_sign(error) * grad, error * grad / beta)


def _huber(x: Node, target: Node, _reduction: int, delta: Operand = 1.0) -> Node:
    distance = abs(x - target)
    return (distance < delta).select(0.5 * distance * distance, delta * (distance - 0.5 * delta))


def _weighted(loss: Node, weight: Operand | None) -> Node:
    return loss if weight is None else loss * weight


def _is_probability(p: Node) -> Node:
    return (p >= 0) & (p <= 1)


def _of_probabilities(p: Node, target: Node, dtype: torch.dtype, value: Node) -> Node:
    """PyTorch raises unless both are from 0 to 1, as stored. A kernel cannot, and gives a NaN."""
    if dtype in SHORT_FLOATS:
        p, target = (x if x.op == "slot" else x.rounded(dtype) for x in (p, target))
    return (_is_probability(p) & _is_probability(target)).select(value, math.nan)


def _cross_entropy(
    p: Node, target: Node, weight: Node | None, _reduction: int, *, dtype: torch.dtype
) -> Node:
    inside = _clamp(p, 0, 1)
    log_p, log_not_p = _clamp(inside.apply("log"), -100), _clamp((-inside).apply("log1p"), -100)
    loss = (target - 1) * log_not_p - target * log_p
    return _of_probabilities(p, target, dtype, _weighted(loss, weight))


def _cross_entropy_backward(
    grad: Node, p: Node, target: Node, weight: Node | None, _reduction: int, *, dtype: torch.dtype
) -> Node:
    # A 16-bit value that is past 1 only until it is rounded counts as clamped, and has no slope.
    slope = _is_probability(p).select(grad * (p - target) / _clamp((1 - p) * p, 1e-12), 0)
    return _of_probabilities(p, target, dtype, _weighted(slope, weight))


def _cross_entropy_with_logits(
    x: Node, target: Node, weight: Node | None, pos_weight: Node | None, _reduction: int
) -> Node:
    log_p, _ = LOWERINGS["log_sigmoid_forward"](x)
    log_p = log_p if pos_weight is None else log_p * ((pos_weight - 1) * target + 1)
    return _weighted((1 - target) * x - log_p, weight)


def _soft_margin_backward(grad: Node, x: Node, target: Node, _reduction: int) -> Node:
    slope: Node = -target * LOWERINGS["sigmoid"](-target * x)
    return slope * grad


LOSSES: dict[str, Lowering] = {
    "mse_loss": lambda x, target, _: (x - target) * (x - target),
    "mse_loss_backward": lambda grad, x, target, _: 2 * (x - target) * grad,
    "smooth_l1_loss": _smooth_l1,
    "smooth_l1_loss_backward": _smooth_l1_backward,
    "huber_loss": _huber,
    "huber_loss_backward": lambda grad, x, target, _, delta: (
        _clamp(x - target, -delta, delta) * grad
    ),
    "binary_cross_entropy": _cross_entropy,
    "binary_cross_entropy_backward": _cross_entropy_backward,
    "binary_cross_entropy_with_logits": _cross_entropy_with_logits,
    "soft_margin_loss": lambda x, target, _: -LOWERINGS["log_sigmoid_forward"](target * x)[0],
    "soft_margin_loss_backward": _soft_margin_backward,
}
