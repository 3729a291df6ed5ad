"""The cross-entropy of logits and class indices, without the cast of the logits before it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchops._elementwise.graph import FLOATS
from torchops._fuse.graph import Match, Value, needed_of, widened_from
from torchops._fuse.ops import LOSS
from torchops._ops.cross_entropy import CROSS_ENTROPY

PATTERN = "cross-entropy"
# The arguments of F.cross_entropy that the op has too, in the op's order, with their defaults.
_OPTIONS = {"weight": None, "ignore_index": -100, "reduction": "mean", "label_smoothing": 0.0}


def fused(logits: Tensor, given: dict[str, Any], dtype: torch.dtype | None) -> Tensor:
    """`given` has the arguments of F.cross_entropy by name."""
    options = (given.get(name, default) for name, default in _OPTIONS.items())
    return CROSS_ENTROPY.new(logits, given["target"], *options, dtype)


def matches(last: Value, taken: set[Value]) -> Iterator[Match]:
    if not last.op or last.name != LOSS:
        return
    given, dtype = last.op.named(last.args, last.names), last.dtype
    casts: list[Value] = []
    logits, target = widened_from(given.pop("input"), casts), given["target"]
    is_legacy = any(given[n].constant is not None for n in given.keys() - {"target", *_OPTIONS})
    if is_legacy or len(logits.shape) != 2 or logits.dtype not in FLOATS:
        return
    if (len(target.shape), target.dtype) == (1, torch.int64):
        steps = needed_of(last, [last], casts, taken)
        yield Match(
            PATTERN,
            steps,
            [logits, *given.values()],
            lambda logits, *values: fused(logits, dict(zip(given, values, strict=True)), dtype),
            [logits],
            any_size=len(steps) > 1,
        )
