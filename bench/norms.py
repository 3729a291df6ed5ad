"""Batch and group norms in training mode, each with the residual and the activation after it."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, bfloat16, float16, float32

import torchops
from bench.functions import STOCK


@dataclass(frozen=True)
class Norm:
    """act(norm(x) + residual), with float32 parameters. With `groups`, it is a group norm."""

    act: str
    shape: tuple[int, ...]
    dtype: torch.dtype = bfloat16
    groups: int | None = None
    residual: bool = False  # only before a relu
    channels_last: bool = True
    chain: int = 1  # as in Workload

    @property
    def name(self) -> str:
        terms = [
            "group_norm" if self.groups else "batch_norm",
            *["residual"] * self.residual,
            self.act,
        ]
        words = [
            f"lone {terms[0]}" if self.act == "identity" else "+".join(terms),
            "x".join(map(str, self.shape)),
            str(self.dtype).removeprefix("torch."),
        ]
        return " ".join(
            words + ["channels_last"] * self.channels_last + ["chain"] * (self.chain > 1)
        )

    @property
    def fewest_bytes(self) -> float:
        """x is read four times, and the incoming gradient twice. A residual brings a mask."""
        own = self.dtype.itemsize
        return (8 * own + self.residual * (2 * own + 0.25)) * math.prod(self.shape)

    def inputs(self, device: str) -> tuple[dict[str, Tensor], list[Tensor]]:
        """The operands by name, and the incoming gradients."""
        layout = torch.channels_last if self.channels_last else torch.contiguous_format

        def full() -> Tensor:
            return torch.empty(
                self.shape, dtype=self.dtype, device=device, memory_format=layout
            ).normal_()

        weight, bias = torch.rand(2, self.shape[1], device=device)
        operands = {"x": full(), "weight": weight + 0.5, "bias": bias - 0.5}
        operands |= {"residual": full()} if self.residual else {}
        if not self.groups:
            operands |= {
                "running_mean": torch.zeros_like(bias),
                "running_var": torch.ones_like(bias),
            }
        return operands, [full()]

    @functools.cached_property
    def fused(self) -> Callable[..., Tensor]:
        act, groups = self.act, self.groups
        if groups:
            return lambda x, weight, bias, residual=None: torchops.group_norm(
                x, groups, weight, bias, residual=residual, act=act
            )
        return lambda x, weight, bias, running_mean, running_var, residual=None: (
            torchops.batch_norm(
                x, running_mean, running_var, weight, bias, True, residual=residual, act=act
            )
        )

    @functools.cached_property
    def stock(self) -> Callable[..., Tensor]:
        act, groups = STOCK[self.act], self.groups

        def batch(
            x: Tensor,
            weight: Tensor,
            bias: Tensor,
            running_mean: Tensor,
            running_var: Tensor,
            residual: Tensor | None = None,
        ) -> Tensor:
            z = F.batch_norm(x, running_mean, running_var, weight, bias, True)
            return act(z if residual is None else z + residual)

        def group(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            if x.is_cpu or x.dtype == weight.dtype:
                return act(F.group_norm(x, groups or 1, weight, bias))
            # As under autocast: the norm runs in float32, and the next layer casts the result back.
            return act(F.group_norm(x.float(), groups or 1, weight, bias)).to(x.dtype)

        return group if groups else batch


_MAIN = [
    Norm("relu", (256, 64, 56, 56)),
    Norm("relu", (256, 256, 56, 56), residual=True),
    Norm("silu", (256, 144, 56, 56)),
    Norm("relu", (256, 256, 28, 28), channels_last=False),
    Norm("silu", (64, 256, 64, 64), groups=32),
]
# In float16, PyTorch's batch norm is cuDNN's.
ON_GPU = [*_MAIN, *(replace(row, dtype=float16) for row in _MAIN if not row.groups)]

# Each has 16 MiB or a little more.
_NEAR = [
    (64, 3, 224, 224),
    (64, 24, 75, 75),
    (32, 64, 64, 64),
    (176, 256, 14, 14),
    (336, 512, 7, 7),
]
_NEAR += [(84, 2048, 7, 7), (2, 64, 256, 256), (2, 320, 115, 115), (2, 2048, 46, 46)]
NEAR_ON_GPU = [
    Norm(act, shape, dtype, groups and math.gcd(groups, shape[1]), channels_last=last)
    for act, dtype, groups in (
        ("relu", bfloat16, None),
        ("relu", float16, None),
        ("silu", bfloat16, 32),
    )
    for shape in _NEAR
    for last in (True, False)
]

# Of about one million elements, and of about sixteen.
_ON_CPU = [(16, 64, 32, 32), (20, 256, 14, 14), (16, 256, 64, 64), (160, 2048, 7, 7)]
ON_CPU = [
    Norm(act, shape, dtype, groups, residual, last)
    for act, groups, residual in (
        ("relu", None, False),
        ("relu", None, True),
        ("silu", 32, False),
        ("identity", None, False),
        ("identity", 32, False),
    )
    for shape in _ON_CPU
    for dtype in (float32, bfloat16)
    for last in (True, False)
]

SMALL = [
    Norm(act, (4, 64, 8, 8), float32, groups, channels_last=False, chain=20)
    for act, groups in (("relu", None), ("silu", 32), ("identity", None), ("identity", 32))
]
