"""Formulas as they stand in models: with views, integers and masks, or several results."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.formulas import Formula, Shape, clamped_swiglu


def lstm_cell(x: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    i, f, g, o = x.chunk(4, 1)
    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell


def ada_ln(x: Tensor, conditioning: Tensor) -> Tensor:
    shift, scale = conditioning.chunk(2, 1)
    return x * (1 + scale.unsqueeze(1)) + shift.unsqueeze(1)


def focal_loss(
    x: Tensor, target: Tensor, mask: Tensor, alpha: float = 0.25, gamma: float = 2
) -> Tensor:
    label, p = target.to(x.dtype), x.sigmoid()
    cross_entropy = F.binary_cross_entropy_with_logits(x, label, reduction="none")
    p_right = p * label + (1 - p) * (1 - label)
    weight = alpha * label + (1 - alpha) * (1 - label)
    return weight * (1 - p_right) ** gamma * cross_entropy * mask


def interleaved_swiglu(x: Tensor) -> Tensor:
    return clamped_swiglu(x[..., ::2], x[..., 1::2])


@dataclass(frozen=True)
class Layer(Formula):
    """Its first other operands may be `labels`: zeros and ones of these dtypes."""

    labels: tuple[torch.dtype, ...] = ()

    def _operands(self, make: Callable[[Shape, torch.dtype], Tensor]) -> list[Tensor]:
        dtypes = [self.dtype, *self.labels, *[self.dtype] * (len(self.others) - len(self.labels))]
        return [*map(make, (self.shape, *self.others), dtypes)]

    @functools.cached_property
    def _results(self) -> tuple[Tensor, ...]:
        found = self.stock(*self._operands(lambda s, d: torch.empty(s, dtype=d, device="meta")))
        return found if isinstance(found, tuple) else (found,)

    @property
    def fewest_bytes(self) -> float:
        """Each operand is read twice, and each float has a gradient, as each result has.

        In place of a second read, labels may be saved in the dtype of `x`: a write and a read.
        """
        sizes = self._operands(lambda shape, dtype: torch.empty(shape, dtype=dtype, device="meta"))
        operands = sum(
            3 * x.nbytes if x.is_floating_point() else x.nbytes + min(x.nbytes, 2 * sizes[0].nbytes)
            for x in sizes
        )
        return operands + 2 * sum(y.nbytes for y in self._results)

    def inputs(self, device: str) -> tuple[dict[str, Tensor], list[Tensor]]:
        def random(shape: Shape, dtype: torch.dtype) -> Tensor:
            values = torch.randn(shape, device=device)
            return (values if dtype.is_floating_point else values > 0).to(dtype)

        grads = [random(y.shape, y.dtype) for y in self._results]
        return dict(
            zip(self.stock.__code__.co_varnames, self._operands(random), strict=False)
        ), grads


def layers(rows: int, dtype: torch.dtype) -> list[Layer]:
    """Their sizes are in proportion to `rows`, which is a multiple of 128."""
    logits, labels = (rows, 4096), (torch.int64, torch.bool)
    batch = rows // 128
    return [
        Layer(lstm_cell, (rows, 8192), ((rows, 2048),), dtype),
        Layer(ada_ln, (batch, 1024, 1152), ((batch, 2304),), dtype),
        Layer(focal_loss, logits, (logits, logits), dtype, labels=labels),
        Layer(interleaved_swiglu, (rows, 5760), (), dtype),
    ]
