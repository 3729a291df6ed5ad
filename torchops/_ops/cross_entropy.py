"""cross_entropy. csrc/ops/cross_entropy/ has its checks, kernels and backward."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from torchops._interop import dtensor, route
from torchops._interop.description import Arguments, Op, Role
from torchops._interop.route import is_ordinary
from torchops._native import define
from torchops._ops.stock_functions import cast

REDUCTIONS = ("none", "mean", "sum")  # in the order of their numbers in C++


@define(
    "_cross_entropy_reference(Tensor logits, Tensor target, Tensor? weight, int ignore_index,"
    " int reduction, float smoothing, ScalarType dtype) -> Tensor"
)
def _reference(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: int,
    smoothing: float,
    dtype: torch.dtype,
) -> Tensor:
    compute = torch.promote_types(torch.promote_types(logits.dtype, target.dtype), torch.float32)
    logits, weight = cast(logits, compute), None if weight is None else cast(weight, compute)
    options: Any = {"ignore_index": ignore_index, "reduction": REDUCTIONS[reduction]}
    if target.is_floating_point() or target.dim() != 1 or logits.dim() != 2:
        target = cast(target, compute) if target.is_floating_point() else target
        loss = F.cross_entropy(logits, target, weight, label_smoothing=smoothing, **options)
        return cast(loss, dtype)

    # The fused form is written out, since the ONNX exporter drops F.cross_entropy's smoothing.
    counts = target != ignore_index
    log_p = logits.where(counts[:, None], 0).log_softmax(1)  # an ignored row may hold NaNs
    loss = F.nll_loss(log_p, target, weight, **options)
    if smoothing > 0:
        spread = -(log_p if weight is None else log_p * weight).mean(1).where(counts, 0)
        spread = spread.sum() if reduction else spread
        if REDUCTIONS[reduction] == "mean":
            shares = counts if weight is None else weight[target.long().where(counts, 0)] * counts
            spread = spread / shares.sum()
        loss = (1 - smoothing) * loss + smoothing * spread
    return cast(loss, dtype)


def _stock_dtype(input: Tensor, target: Tensor) -> torch.dtype:
    dtype = torch.promote_types(input.dtype, target.dtype)
    is_cast = (input.is_cpu or input.is_cuda) and torch.is_autocast_enabled(input.device.type)
    return torch.promote_types(dtype, torch.float32) if is_cast else dtype


def _has_rows(named: Arguments) -> bool:
    """Whether the result has a loss for each position along the first axis."""
    return named.get("reduction") == "none" and named["input"].dim() > 1


class _CrossEntropy(Op):
    roles: ClassVar = {"input": Role.FULL, "target": Role.FULL, "weight": Role.WHOLE}

    def reference(self, input: Tensor, target: Tensor, *rest: Any) -> Tensor:
        get = self.named((input, target, *rest)).get
        return _reference(
            *(input, target, get("weight"), get("ignore_index", -100)),
            REDUCTIONS.index(get("reduction", "mean")),
            get("label_smoothing", 0.0),
            get("dtype") or _stock_dtype(input, target),
        )

    def reduced_axes(self, named: Arguments) -> tuple[int, ...]:
        return (*range(_has_rows(named), named["input"].dim()),)

    def result_shape(self, named: Arguments) -> torch.Size:
        shape = named["input"].shape
        return torch.Size((shape[0], *shape[2:]) if _has_rows(named) else ())


CROSS_ENTROPY = _CrossEntropy("cross_entropy")


def _total_of_shards(args: tuple[Any, ...], dtype: torch.dtype | None) -> Tensor:
    """Each rank finds its own rows' losses, so that no logits are gathered."""
    input, target, _, ignore_index, reduction, smoothing = args
    compute = torch.promote_types(input.dtype, torch.float32)
    total = route.call(CROSS_ENTROPY, (*args[:4], "none", smoothing, compute)).sum()
    if reduction == "mean":
        total = total / (target != ignore_index).sum()
    return dtensor.replicated(total).to(dtype or _stock_dtype(input, target))


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """F.cross_entropy, fused for logits of shape [N, V] and N class indices.

    It reads 16-bit logits as they are, and never writes to them.

    Args:
        dtype: The result's, such as float32 for bfloat16 logits.
    """
    args = input, target, weight, ignore_index, reduction, label_smoothing
    if is_ordinary(args):
        return CROSS_ENTROPY.new(*args) if dtype is None else CROSS_ENTROPY.new(*args, dtype)
    is_stock = dtype is None and route.wants_stock("cross_entropy", args)
    if is_stock and (weight is None or weight.dtype == input.dtype):
        options: Any = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
        return F.cross_entropy(input, target, weight, reduction=reduction, **options)
    is_plain_total = reduction == "sum" or (reduction == "mean" and weight is None)
    is_sharded = not route.is_traced() and dtensor.can_take([input, target])
    if is_plain_total and is_sharded and (input.dim(), target.dim()) == (2, 1):
        return _total_of_shards(args, dtype)
    return route.call(CROSS_ENTROPY, (*args, dtype))
