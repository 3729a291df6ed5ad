"""What is timed: one forward and one backward, all gradients included."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

import torchops
from bench.functions import DOMAINS, MASKED, PARAMS, PASSES, STOCK


@dataclass(frozen=True)
class Workload:
    """act(x + bias), act(x + residual) or act(x) * up. A bias or a weight lies along axis 1."""

    act: str
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16
    bias: bool = True
    residual: bool = False
    gated: bool = False
    packed: bool = False  # x and up are the halves of one tensor, and `shape` is that of each
    other_dtype: torch.dtype | None = None  # of the residual or of up, and so of the result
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
            "add_bias" if self.act == "identity" and self.bias else "+".join(terms),
            "x".join(map(str, self.shape)),
            "+".join(str(d).removeprefix("torch.") for d in (self.dtype, self.other_dtype) if d),
        ]
        extras = {
            "packed": self.packed,
            "channels_last": self.channels_last,
            "blocked": self.blocked,
            "offset": self.offset,
            "chain": self.chain > 1,
        }
        return " ".join(words + [word for word, applies in extras.items() if applies])

    @property
    def fewest_bytes(self) -> float:
        own, other = self.dtype.itemsize, (self.other_dtype or self.dtype).itemsize
        if self.gated:  # each operand is read twice and has a gradient; the result has one too
            return (3 * own + 5 * other) * math.prod(self.shape)
        passes = PASSES.get(self.act, 5)
        size = passes * own + (self.act in MASKED) / 4
        if self.residual:  # it shares the gradient of x, unless their dtypes differ
            size += 2 * (other - own) + other * (1 + (passes == 5) + (own != other))
        return size * math.prod(self.shape)

    def inputs(self, device: str) -> tuple[dict[str, Tensor], list[Tensor]]:
        """The operands by name, and the incoming gradients."""

        def full(
            dtype: torch.dtype, offset: int = 0, shape: tuple[int, ...] = self.shape
        ) -> Tensor:
            values = torch.randn(offset + math.prod(shape), dtype=dtype, device=device)
            if self.channels_last:
                n, c, h, w = shape
                return values[offset:].view(n, h, w, c).permute(0, 3, 1, 2)
            return values[offset:].view(shape)

        other_dtype = self.other_dtype or self.dtype
        shape = (*self.shape[:-1], self.shape[-1] * (1 + self.packed))
        operands = {"x": full(self.dtype, self.offset, shape)}
        side = (1, self.shape[1], 1, 1, self.shape[-1]) if self.blocked else (self.shape[1],)
        for name, present in (("bias", self.bias), ("weight", self.act == "prelu")):
            if present:
                operands[name] = torch.randn(side, dtype=self.dtype, device=device)
        for name, present in (("residual", self.residual), ("up", self.gated and not self.packed)):
            if present:
                operands[name] = full(other_dtype)
        if self.act in DOMAINS:
            operands["x"].uniform_(*DOMAINS[self.act])
            if self.bias:
                operands["bias"].uniform_(-0.1, 0.1)
        return operands, [full(other_dtype)]

    @functools.cached_property
    def fused(self) -> Callable[..., Tensor]:
        act, dim = self.act, None if self.blocked else 1
        params = PARAMS.get(act, ())
        if self.module:
            return getattr(torchops.nn, self.module)()
        if self.gated:
            return lambda x, up=None: torchops.gated(x, up, act, params)
        if act == "identity":
            return lambda x, bias: torchops.add_bias(x, bias, dim)
        if not self.bias and not self.residual:
            return getattr(torchops, act, None) or (lambda x: torchops.activation(x, act))
        return lambda x, bias=None, residual=None: torchops.bias_act(
            x, bias, act, params, dim=dim, residual=residual
        )

    @functools.cached_property
    def stock(self) -> Callable[..., Tensor]:
        if self.module:
            return getattr(torch.nn, self.module)()
        act = STOCK[self.act]
        if self.packed:
            return lambda x: (lambda gate, up: act(gate) * up)(*x.chunk(2, -1))
        if self.gated:
            return lambda x, up: act(x) * up
        if self.residual:
            return lambda x, residual, bias=None: act((x if bias is None else x + bias) + residual)
        if self.bias and len(self.shape) == 4:
            return lambda x, bias: act(x + bias[:, None, None])
        return (lambda x, bias: act(x + bias)) if self.bias else act
