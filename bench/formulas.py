"""Workloads for `torchops.elementwise`. Eager and torch.compile run the plain function."""

import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torchops


def snake(x: Tensor, alpha: Tensor) -> Tensor:
    return x + torch.sin(alpha * x) ** 2 / (alpha + 1e-9)


def gelu_tanh(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def xielu(x: Tensor, raw_p: Tensor, raw_n: Tensor) -> Tensor:
    negative = (torch.expm1(x.clamp(max=-1e-6)) - x) * (0.5 + F.softplus(raw_n))
    return torch.where(x > 0, F.softplus(raw_p) * x * x, negative) + 0.5 * x


def clamped_swiglu(x: Tensor, up: Tensor) -> Tensor:
    gate = x.clamp(max=7.0)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7.0, 7.0) + 1)


def film(x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    return x * (1 + gamma) + beta


Shape = tuple[int, ...]


@dataclass(frozen=True)
class Formula:
    """stock(x, *others), where `others` have these shapes."""

    stock: Callable[..., Any]
    shape: Shape
    others: tuple[Shape, ...] = ()
    dtype: torch.dtype = torch.bfloat16
    float32_parameters: bool = False  # which make the result float32 too
    built_in: str | None = None  # the same function's name in bias_act, as one more peer
    chain: int = 1

    @property
    def name(self) -> str:
        words = ["formula", self.stock.__name__, "x".join(map(str, self.shape))]
        words.append(str(self.dtype).removeprefix("torch."))
        return " ".join(words + ["mixed"] * self.float32_parameters + ["chain"] * (self.chain > 1))

    @property
    def fewest_bytes(self) -> float:
        """Each full-size input is read twice and has a gradient, and the result has one too."""
        inputs = 1 + self.others.count(self.shape)
        result = torch.float32 if self.float32_parameters else self.dtype
        return (3 * inputs * self.dtype.itemsize + 2 * result.itemsize) * math.prod(self.shape)

    @functools.cached_property
    def fused(self) -> Callable[..., Tensor]:
        return torchops.elementwise(self.stock)

    def inputs(self, device: str) -> tuple[dict[str, Tensor], list[Tensor]]:
        """The operands by name, and the incoming gradients."""
        wide = torch.float32 if self.float32_parameters else self.dtype
        operands = [
            torch.randn(shape, dtype=self.dtype, device=device)
            if shape == self.shape
            else torch.rand(shape, dtype=wide, device=device) + 0.5
            for shape in (self.shape, *self.others)
        ]
        names = inspect.signature(self.stock).parameters
        grad = torch.randn(self.shape, dtype=wide, device=device)
        return dict(zip(names, operands, strict=True)), [grad]
