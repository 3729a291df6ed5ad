"""One row per function. Every suite runs over it.

The oracles are the textbook formulas, which share nothing with the kernels or the reference path.
Each takes `m`, a namespace of maths functions: torch on float64 tensors, or mpmath on one number.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import mpmath
import pytest
import torch
import torch.nn.functional as F

TORCH = SimpleNamespace(
    where=lambda c, a, b: torch.where(
        c, *(torch.as_tensor(v, dtype=torch.float64) for v in (a, b))
    ),
    exp=torch.exp,
    erfc=torch.erfc,
    sigmoid=torch.sigmoid,
    sqrt=math.sqrt,
    pi=math.pi,
)
MPMATH = SimpleNamespace(
    where=lambda c, a, b: a if c else b,
    exp=mpmath.exp,
    erfc=mpmath.erfc,
    sigmoid=mpmath.sigmoid,
    sqrt=mpmath.sqrt,
    pi=mpmath.pi,
)


@dataclass(frozen=True)
class Row:
    act: str
    value: Callable
    derivative: Callable
    stock: Callable
    limits: tuple  # value at -inf, and derivative at -inf; at +inf they are inf and 1
    params: tuple = ()
    smooth: bool = False
    exact: bool = False

    def __repr__(self):
        return self.act + "".join(f"_{p}" for p in self.params)


def leaky(slope):
    return Row(
        "leaky_relu",
        lambda m, x: m.where(x > 0, x, slope * x),
        lambda m, x: m.where(x > 0, 1, slope),
        lambda x: F.leaky_relu(x, slope),
        (-math.inf * slope if slope else 0, slope),
        (slope,),
    )


def normal_cdf(m, x):
    return m.erfc(-x / m.sqrt(2)) / 2


def tanh_argument(m, x):
    """Twice what tanh gets: (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel."""
    return 2 * m.sqrt(2 / m.pi) * (x + 0.044715 * x**3)


def gelu_tanh_derivative(m, x):
    u = tanh_argument(m, x)
    du = 2 * m.sqrt(2 / m.pi) * (1 + 3 * 0.044715 * x**2)
    return m.sigmoid(u) + x * du * m.sigmoid(u) * m.sigmoid(-u)


IDENTITY = Row(
    "identity", lambda m, x: x, lambda m, x: x**0, torch.clone, (-math.inf, 1), exact=True
)
RELU = Row(
    "relu",
    lambda m, x: m.where(x <= 0, 0, x),
    lambda m, x: m.where(x <= 0, 0, 1),
    torch.relu,
    (0, 0),
    exact=True,
)
GELU = Row(
    "gelu",
    lambda m, x: x * normal_cdf(m, x),
    lambda m, x: normal_cdf(m, x) + x * m.exp(-x * x / 2) / m.sqrt(2 * m.pi),
    F.gelu,
    (0, 0),
    smooth=True,
)
ROWS = [
    IDENTITY,
    RELU,
    leaky(0.01),
    leaky(-0.5),
    leaky(0.0),
    GELU,
    Row(
        "gelu_tanh",
        lambda m, x: x * m.sigmoid(tanh_argument(m, x)),
        gelu_tanh_derivative,
        lambda x: F.gelu(x, approximate="tanh"),
        (0, 0),
        smooth=True,
    ),
    Row(
        "silu",
        lambda m, x: x * m.sigmoid(x),
        lambda m, x: m.sigmoid(x) * (1 + x * m.sigmoid(-x)),
        F.silu,
        (0, 0),
        smooth=True,
    ),
]
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]

each_row = pytest.mark.parametrize("row", ROWS, ids=repr)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype)[6:])
each_keep = pytest.mark.parametrize("keep", ["mask", "output"])
each_inplace = pytest.mark.parametrize("inplace", [False, True], ids=["new", "inplace"])
