"""What is timed: one forward and one backward, all gradients included."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import torchops
from bench.formulas import FORMULAS

# The rest of torch.nn's activations, which share one set of kernels.
SHARED = (
    "sigmoid tanh relu6 hardtanh hardsigmoid hardswish elu selu celu softplus logsigmoid softsign "
    "tanhshrink hardshrink softshrink"
)
STOCK: dict[str, Callable[[Tensor], Tensor]] = {
    **{name: getattr(F, name) for name in f"relu gelu silu mish {SHARED}".split()},
    "identity": lambda x: x,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}
MASKED = ("relu", "relu6", "hardtanh", "hardsigmoid", "hardshrink", "softshrink")


@dataclass(frozen=True)
class Workload:
    """act(x + bias + residual), or act(x) * up. The bias, and prelu's weight, lie along axis 1."""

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

    @property
    def name(self) -> str:
        terms = ["bias"] * self.bias + ["residual"] * self.residual + [self.act]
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

    def fused(self, x: Tensor, **more: Tensor) -> Tensor:
        if self.gated:
            return torchops.gated(x, more["up"], self.act)
        if self.act == "prelu":
            return torchops.prelu(x, more["weight"])
        if self.act == "identity":
            return torchops.add_bias(x, more["bias"], 1)
        if not more:
            return getattr(torchops, self.act)(x)
        dim = None if self.blocked else 1
        return torchops.bias_act(
            x, more.get("bias"), self.act, dim=dim, residual=more.get("residual")
        )

    def stock(self, x: Tensor, **more: Tensor) -> Tensor:
        if self.act == "prelu":
            return F.prelu(x, more["weight"])
        if self.bias:
            x = x + (more["bias"][:, None, None] if x.dim() == 4 else more["bias"])
        if self.residual:
            x = x + more["residual"]
        return STOCK[self.act](x) * more["up"] if self.gated else STOCK[self.act](x)


MATRIX, IMAGES = (16384, 4096), (64, 256, 56, 56)
SMALL_CALLS = [
    Workload("gelu", (64, 256), torch.float32, chain=20),
    Workload("relu", (64, 256), torch.float32, bias=False, chain=20),
]
WORKLOADS = {
    "cuda": [
        Workload("relu", MATRIX),
        Workload("gelu_tanh", MATRIX),
        Workload("gelu", MATRIX),
        Workload("relu", MATRIX, torch.float32),
        Workload("gelu", MATRIX, torch.float32),
        Workload("identity", MATRIX),
        Workload("relu", MATRIX, bias=False),
        Workload("gelu", MATRIX, bias=False),
        Workload("silu", MATRIX, bias=False),
        Workload("mish", MATRIX, bias=False),
        Workload("relu", IMAGES),
        Workload("relu", IMAGES, channels_last=True),
        Workload("prelu", IMAGES, bias=False),
        Workload("relu", IMAGES, bias=False, residual=True, channels_last=True),
        Workload("relu", (2048, 512, 7, 7)),
        Workload("gelu", (16384, 4099)),
        Workload("silu", (8192, 14336), bias=False, gated=True),
        Workload("relu", MATRIX, offset=1),
        Workload("relu", (64, 16, 56, 56, 16), blocked=True),
        Workload("sigmoid", MATRIX, bias=False, gated=True),
        Workload("tanh", MATRIX),
        Workload("gelu", (4096, 4096), torch.float64),
        *(Workload(act, MATRIX, bias=False) for act in SHARED.split()),
        *SMALL_CALLS,
        *FORMULAS["cuda"],
    ],
    "cpu": [
        *(
            Workload(act, shape, dtype)
            for shape in ((1024, 1024), (4096, 4096), (4, 64, 64, 64))
            for dtype in (torch.float32, torch.bfloat16)
            for act in ("relu", "gelu", "gelu_tanh")
        ),
        *(
            Workload(act, (1024, 1024), torch.float32, bias=False)
            for act in f"relu gelu silu mish {SHARED}".split()
        ),
        Workload("prelu", (4, 64, 64, 64), torch.float32, bias=False),
        Workload("silu", (1024, 1024), torch.float32, bias=False, gated=True),
        Workload("relu", (4, 4, 64, 64, 16), torch.float32, blocked=True),
        *SMALL_CALLS,
        *FORMULAS["cpu"],
    ],
}
