"""What is timed: one forward and one backward, all gradients included."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import torchops
from bench.formulas import FORMULAS

STOCK: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}


@dataclass(frozen=True)
class Workload:
    """act(x + bias + residual), with the bias along axis 1."""

    act: str
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16
    bias: bool = True
    residual: bool = False
    channels_last: bool = False
    offset: int = 0
    # A chain of small calls measures the host's overhead, so it has no floor and no CUDA graph.
    chain: int = 1

    @property
    def name(self) -> str:
        terms = ["bias"] * self.bias + ["residual"] * self.residual + [self.act]
        words = [
            "add_bias" if self.act == "identity" else "+".join(terms),
            "x".join(map(str, self.shape)),
            str(self.dtype).removeprefix("torch."),
        ]
        extras = {
            "channels_last": self.channels_last,
            "offset": self.offset,
            "chain": self.chain > 1,
        }
        return " ".join(words + [word for word, applies in extras.items() if applies])

    @property
    def fewest_bytes(self) -> float:
        size = self.dtype.itemsize
        mask = 1 / 8 / size
        passes = {"identity": 3, "relu": 4 + 2 * mask}.get(self.act, 5 + self.residual)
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
        if self.bias:
            operands["bias"] = torch.randn(self.shape[1], dtype=self.dtype, device=device)
        if self.residual:
            operands["residual"] = full()
        return operands, full()

    def fused(
        self, x: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        if self.act == "identity" and bias is not None:
            return torchops.add_bias(x, bias, 1)
        if self.act == "relu" and bias is None and residual is None:
            return torchops.relu(x)
        return torchops.bias_act(x, bias, self.act, dim=1, residual=residual)

    def stock(
        self, x: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        if bias is not None:
            x = x + (bias if x.dim() == 2 else bias[:, None, None])
        if residual is not None:
            x = x + residual
        return STOCK[self.act](x)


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
        Workload("relu", IMAGES),
        Workload("relu", IMAGES, channels_last=True),
        Workload("relu", IMAGES, bias=False, residual=True, channels_last=True),
        Workload("relu", (2048, 512, 7, 7)),
        Workload("gelu", (16384, 4099)),
        Workload("relu", MATRIX, offset=1),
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
            for act in ("relu", "gelu", "silu")
        ),
        *SMALL_CALLS,
        *FORMULAS["cpu"],
    ],
}
