"""Where PyTorch rounds a number to the 16-bit dtype of the tensor that it is compared with.

It matters for an element that equals the rounded number. bfloat16 stores 0.3 as 0.3008, which
`hardshrink(x, 0.3)` sets to 0 only if the 0.3 is rounded too. PyTorch decides kernel by kernel.
"""

import ctypes
import math

import torch

SHORT_FLOATS = (torch.float16, torch.bfloat16)


def rounds_limit(function: str, device: torch.device) -> bool:
    """Whether this activation's first parameter is rounded. hardtanh's and softplus's are not."""
    return function in ("hardshrink", "softshrink") or (
        function == "threshold" and device.type == "cuda"
    )


def rounded(number: float, dtype: torch.dtype) -> float:
    """`number` as `dtype`, of at most 32 bits, stores it. It makes no tensor for a mode to see."""
    single, info = ctypes.c_float(number).value, torch.finfo(dtype)
    if not math.isfinite(single):
        return single
    spacing = info.eps * max(math.ldexp(0.5, math.frexp(single)[1]), info.tiny)
    size = round(abs(single) / spacing) * spacing
    return math.copysign(size if size <= info.max else math.inf, single)
