"""What is timed: one forward and one backward, all gradients included."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import torchops

# The rest of torch.nn's activations.
OTHERS = (
    "sigmoid tanh relu6 hardtanh hardsigmoid hardswish elu selu celu softplus logsigmoid softsign "
    "tanhshrink hardshrink softshrink"
)
STOCK: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(F, name) for name in f"relu prelu gelu silu mish {OTHERS}".split()},
    "identity": lambda x: x,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}
MASKED = ("relu", "relu6", "hardtanh", "hardsigmoid", "hardshrink", "softshrink")


@dataclass(frozen=True)
class Workload:
    """act(x + bias), act(x + residual) or act(x) * up. A bias or a weight lies along axis 1."""

    act: str
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16
    bias: bool = True
    residual: bool = False
    gated: bool = False
    channels_last: bool = False
    blocked: bool = False  # the channels are on axes 1 and 4
    offset: int = 0
    # A chain of small calls measures the host's overhead, so it has no floor and no CUDA graph.
    chain: int = 1
    module: str | None = None  # of both `nn`s, to call in place of the functions

    @property
    def name(self) -> str:
        terms = (
            ["bias"] * self.bias
            + ["residual"] * self.residual
            + [f"nn.{self.module}" if self.module else self.act]
        )
        terms += ["gate"] * self.gated
        words = [
            "add_bias" if self.act == "identity" else "+".join(terms),
            "x".join(map(str, self.shape)),
            str(self.dtype).removeprefix("torch."),
        ]
        extras = {
            "channels_last": self.channels_last,
            "blocked": self.blocked,
            "offset": self.offset,
            "chain": self.chain > 1,
        }
        return " ".join(words + [word for word, applies in extras.items() if applies])

    @property
    def fewest_bytes(self) -> float:
        size = self.dtype.itemsize
        mask = 1 / 8 / size
        passes = 3 if self.act == "identity" else 5 + self.residual
        passes = 8 if self.gated else 4 + 2 * mask if self.act in MASKED else passes
        return (passes + self.residual) * math.prod(self.shape) * size

    def inputs(self, device: str) -> tuple[dict[str, Tensor], Tensor]:
        """The operands by name, and the incoming gradient."""

        def full(offset: int = 0) -> Tensor:
            values = torch.randn(offset + math.prod(self.shape), dtype=self.dtype, device=device)
            if self.channels_last:
                n, c, h, w = self.shape
                return values[offset:].view(n, h, w, c).permute(0, 3, 1, 2)
            return values[offset:].view(self.shape)

        operands = {"x": full(self.offset)}
        side = (1, self.shape[1], 1, 1, self.shape[-1]) if self.blocked else (self.shape[1],)
        for name, present in (("bias", self.bias), ("weight", self.act == "prelu")):
            if present:
                operands[name] = torch.randn(side, dtype=self.dtype, device=device)
        for name, present in (("residual", self.residual), ("up", self.gated)):
            if present:
                operands[name] = full()
        return operands, full()

    @functools.cached_property
    def fused(self) -> Callable[..., Tensor]:
        act, dim = self.act, None if self.blocked else 1
        if self.module:
            return getattr(torchops.nn, self.module)()
        if self.gated:
            return lambda x, up: torchops.gated(x, up, act)
        if act == "identity":
            return lambda x, bias: torchops.add_bias(x, bias, dim)
        if not self.bias and not self.residual:
            return getattr(torchops, act, None) or (lambda x: torchops.activation(x, act))
        return lambda x, bias=None, residual=None: torchops.bias_act(
            x, bias, act, dim=dim, residual=residual
        )

    @functools.cached_property
    def stock(self) -> Callable[..., Tensor]:
        if self.module:
            return getattr(torch.nn, self.module)()
        act = STOCK[self.act]
        if self.gated:
            return lambda x, up: act(x) * up
        if self.residual:
            return lambda x, residual: act(x + residual)
        if self.bias and len(self.shape) == 4:
            return lambda x, bias: act(x + bias[:, None, None])
        return (lambda x, bias: act(x + bias)) if self.bias else act
