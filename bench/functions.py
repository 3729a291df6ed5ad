"""Each function of the catalogue in stock ops, and what a workload must know of it."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

# The rest of torch.nn's activations.
OTHERS = (
    "sigmoid tanh relu6 hardtanh hardsigmoid hardswish elu selu celu softplus logsigmoid softsign "
    "tanhshrink hardshrink softshrink"
)
_MATHS = (
    "neg abs floor ceil round sign square sqrt rsqrt reciprocal exp log log2 erf sin cos tan asin "
    "acos atan cosh sinh asinh acosh atanh"
)
# For the parameters that have no default.
PARAMS = {"clamp": (-1, 1), "threshold": (0.5, 0), "linear": (2, 1), "pow": (2.5,)}

STOCK: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(F, name) for name in f"relu prelu gelu silu mish leaky_relu {OTHERS}".split()},
    **{name: getattr(torch, name) for name in _MATHS.split()},
    "identity": lambda x: x,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "swish": F.silu,
    "relu2": lambda x: F.relu(x).square(),
    "snake": lambda x: x + torch.sin(x).square(),
    "logical_not": lambda x: (x == 0) + 0 * x,
    "clamp": lambda x: x.clamp(-1, 1),
    "threshold": lambda x: F.threshold(x, 0.5, 0),
    "linear": lambda x: 2 * x + 1,
    "pow": lambda x: x**2.5,
}

# Where the argument must lie, for a finite value and a moderate slope. Otherwise it is normal.
DOMAINS = {
    **dict.fromkeys(("sqrt", "rsqrt", "reciprocal", "pow", "log", "log2", "acosh"), (1.5, 4.0)),
    **dict.fromkeys(("tan", "asin", "acos", "atanh"), (-0.8, 0.8)),
}

# The full-size reads and writes of a forward and a backward, if they are not 5. A mask is apart.
MASKED = ("relu", "relu6", "leaky_relu", "clamp", "hardtanh", "hardsigmoid", "threshold")
MASKED += ("hardshrink", "softshrink")
PASSES = {
    **dict.fromkeys((*MASKED, "neg", "linear"), 4),
    **dict.fromkeys(("identity", "floor", "ceil", "round", "sign", "logical_not"), 3),
}
# These jump, or their slopes do, away from zero. Eager PyTorch rounds x + bias before it compares.
STEPS = (
    "clamp",
    "hardtanh",
    "hardsigmoid",
    "threshold",
    "hardshrink",
    "softshrink",
    "relu6",
    "floor",
    "ceil",
    "round",
    "hardswish",
)
