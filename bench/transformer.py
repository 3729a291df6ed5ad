"""The steps of a transformer between its products: row norms, rotary and the loss.

Each has the form in which models write it, and Liger's where there is one.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, bfloat16, float32

import torchops

Inputs = tuple[dict[str, Tensor], list[Tensor]]  # the operands by name, and the incoming gradients
Results = Tensor | tuple[Tensor, Tensor]
EPS = 1e-6


def _name(words: str, step: "Step", *more: str) -> str:
    dtype = str(step.dtype).removeprefix("torch.")
    return " ".join(
        [words, "x".join(map(str, step.shape)), dtype, *more, *["chain"] * (step.chain > 1)]
    )


@dataclass(frozen=True)
class RowNorm:
    """A norm over the last axis. A layer norm has float32 parameters, as under autocast."""

    kind: str  # "layer" or "rms"
    shape: tuple[int, ...]
    dtype: torch.dtype = bfloat16
    residual: torch.dtype | None = None  # its dtype, if the norm is of a sum
    written_out: bool = False  # as in Llama, and not as `F.rms_norm`
    chain: int = 1  # as in Workload

    @property
    def name(self) -> str:
        words = "add+" if self.residual else "" if self.written_out else "lone "
        more = ["written_out"] * self.written_out
        more += ["float32_stream"] * (self.residual not in (None, self.dtype))
        return _name(f"{words}{self.kind}_norm", self, *more)

    @property
    def fewest_bytes(self) -> float:
        """A residual adds its own read and gradient, and the sum's write, read and gradient."""
        own, other = self.dtype.itemsize, self.residual and self.residual.itemsize
        each = 5 * own if not other else 8 * own if other == own else 4 * own + 5 * other
        return each * math.prod(self.shape)

    def inputs(self, device: str) -> Inputs:
        def full(dtype: torch.dtype) -> Tensor:
            return torch.randn(self.shape, dtype=dtype, device=device)

        weight, bias = torch.rand(2, self.shape[-1], device=device)
        operands = {"x": full(self.dtype), "weight": (weight + 0.5).to(self.dtype)}
        if self.kind == "layer":
            operands |= {"weight": weight + 0.5, "bias": bias - 0.5}
        if not self.residual:
            return operands, [full(self.dtype)]
        return operands | {"residual": full(self.residual)}, [full(self.dtype), full(self.residual)]

    def fused(self, x: Tensor, residual: Tensor | None = None, **given: Tensor) -> Results:
        parameters: dict[str, Any] = given
        row, is_layer = self.shape[-1:], self.kind == "layer"
        if residual is None:
            norm = torchops.layer_norm if is_layer else torchops.rms_norm
            return norm(x, row, **parameters, eps=EPS)
        add_norm = torchops.add_layer_norm if is_layer else torchops.add_rms_norm
        return add_norm(x, residual, row, **parameters, eps=EPS, dtype=x.dtype)

    def stock(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Results:
        total, row = x if residual is None else x + residual, self.shape[-1:]
        if self.written_out:
            wide = total.to(torch.promote_types(total.dtype, float32))
            y = weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPS)).to(x.dtype)
        elif self.kind == "rms":
            y = F.rms_norm(total, row, weight, EPS)
        else:  # On a GPU, autocast runs the norm in float32, and the next layer casts its result.
            wide = total if x.is_cpu else total.to(weight.dtype)
            y = F.layer_norm(wide, row, weight, bias, EPS).to(x.dtype)
        return y if residual is None else (y, total)

    def liger(self) -> Callable[..., Any] | None:
        from liger_kernel.transformers import functional

        if self.kind == "layer":
            if self.residual:
                return None
            return lambda x, weight, bias: functional.liger_layer_norm(x, weight, bias, EPS)
        if self.residual:
            add_norm = functional.liger_fused_add_rms_norm
            return lambda x, weight, residual: add_norm(x, residual, weight, EPS, in_place=False)
        return lambda x, weight: functional.liger_rms_norm(x, weight, EPS, in_place=False)


@dataclass(frozen=True)
class Rotary:
    """On the view [B, H, T, D] of a tensor of `shape` [B, T, H, D], as attention has it."""

    shape: tuple[int, int, int, int]
    dtype: torch.dtype = bfloat16
    interleaved: bool = False
    chain: int = 1

    @property
    def name(self) -> str:
        return _name("rotary", self, *["interleaved"] * self.interleaved)

    @property
    def fewest_bytes(self) -> float:
        return 4 * self.dtype.itemsize * math.prod(self.shape)

    def inputs(self, device: str) -> Inputs:
        x, grad = torch.randn(2, *self.shape, dtype=self.dtype, device=device).transpose(2, 3)
        angles = torch.rand(self.shape[1], self.shape[3] // 2, device=device) * 2 * math.pi
        angles = angles.repeat_interleave(2, -1) if self.interleaved else angles.repeat(1, 2)
        tables = {"fixed_cos": angles.cos().to(x), "fixed_sin": angles.sin().to(x)}
        return {"x": x.detach(), **tables}, [grad]

    def fused(self, x: Tensor, fixed_cos: Tensor, fixed_sin: Tensor) -> Tensor:
        return torchops.rotary(x, fixed_cos, fixed_sin, interleaved=self.interleaved)

    def stock(self, x: Tensor, fixed_cos: Tensor, fixed_sin: Tensor) -> Tensor:
        if self.interleaved:
            turned = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
        else:
            half = x.size(-1) // 2
            turned = torch.cat((-x[..., half:], x[..., :half]), -1)
        return x * fixed_cos + turned * fixed_sin

    def liger(self) -> None:
        """Liger turns queries and keys together, and in place."""


@dataclass(frozen=True)
class Loss:
    """The mean cross-entropy of logits of `shape`, as float32."""

    shape: tuple[int, int]
    dtype: torch.dtype = bfloat16
    chain: int = 1  # of calls, each on the same logits

    @property
    def name(self) -> str:
        return _name("lone cross_entropy" if self.dtype == float32 else "cross_entropy", self)

    @property
    def fewest_bytes(self) -> float:
        return 3 * self.dtype.itemsize * math.prod(self.shape)

    def inputs(self, device: str) -> Inputs:
        x = torch.randn(self.shape, dtype=self.dtype, device=device)
        target = torch.randint(self.shape[1], self.shape[:1], device=device)
        return {"x": x, "target": target}, [torch.tensor(0.5, device=device)]

    def fused(self, x: Tensor, target: Tensor) -> Tensor:
        return torchops.cross_entropy(x, target, dtype=float32)

    def stock(self, x: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(x.to(torch.promote_types(x.dtype, float32)), target)

    def liger(self) -> Callable[..., Any]:
        from liger_kernel.transformers.functional import liger_cross_entropy

        return functools.partial(liger_cross_entropy, loss_dtype=float32)


Step = RowNorm | Rotary | Loss

_LLAMA = RowNorm("rms", (16384, 4096), written_out=True)
ON_GPU: list[Step] = [
    _LLAMA,
    replace(_LLAMA, shape=(524288, 128)),
    replace(_LLAMA, residual=bfloat16),
    RowNorm("layer", (65536, 768)),
    RowNorm("layer", (65536, 768), residual=float32),
    Rotary((8, 2048, 32, 128)),
    Loss((8192, 32000)),
]

# All but the last two have 16 MiB or a little more. The norms' peers are PyTorch's own fused ones.
_WIDTHS = (64, 96, 384, 769, 1152, 2048, 4099, 5120, 8192, 16384)
NEAR_ON_GPU: list[Step] = [
    *(
        RowNorm(kind, (-(-(2**24) // dtype.itemsize // width), width), dtype)
        for kind in ("rms", "layer")
        for dtype in (bfloat16, float32)
        for width in _WIDTHS
    ),
    *(
        Rotary(shape, interleaved=interleaved)
        for shape in ((16, 2048, 4, 64), (2, 2048, 32, 64), (2, 2048, 26, 80))
        for interleaved in (False, True)
    ),
    *(
        Loss((2**24 // dtype.itemsize // classes + 1, classes), dtype)
        for classes in (1000, 50257, 262144)
        for dtype in (bfloat16, float32)
    ),
    Loss((8192, 50257)),
    Loss((2048, 262144)),
]

# Of about one million elements, and of about sixteen.
ON_CPU: list[Step] = [
    step
    for dtype in (float32, bfloat16)
    for times in (1, 16)
    for step in (
        *(RowNorm(kind, (1365 * times, 768), dtype) for kind in ("layer", "rms")),
        *(RowNorm(kind, (1365 * times, 768), dtype, dtype) for kind in ("layer", "rms")),
        RowNorm("rms", (256 * times, 4096), dtype, written_out=True),
        RowNorm("rms", (8192 * times, 128), dtype, written_out=True),
        RowNorm("layer", (10922 * times, 96), dtype),
        Rotary((times, 1024, 16, 64), dtype),
        Loss((32 * times, 32000), dtype),
        Loss((1024 * times, 1000), dtype),
    )
]

SMALL: list[Step] = [
    RowNorm("layer", (64, 256), float32, chain=20),
    RowNorm("rms", (64, 256), float32, chain=20),
    RowNorm("rms", (64, 256), float32, written_out=True, chain=20),
    RowNorm("layer", (64, 256), float32, float32, chain=20),
    Rotary((2, 32, 4, 64), float32, chain=20),
    Loss((64, 256), float32, chain=20),
    Loss((64, 256), chain=20),
]
