"""One row per function, and more for telling parameters. Every suite runs over it.

The oracles are the textbook formulas, which share nothing with the kernels or the reference path.
Each takes `m`, a namespace of maths functions: torch on float64 tensors, or mpmath on one number.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import SimpleNamespace

import mpmath
import pytest
import torch
import torch.nn.functional as F

INF = math.inf
_SHARED = (
    "exp expm1 log log1p erf erfc sigmoid sqrt sin cos tan asin acos atan sinh cosh tanh asinh "
    "acosh atanh floor ceil sign"
)
TORCH = SimpleNamespace(
    **{name: getattr(torch, name) for name in _SHARED.split()},
    where=lambda c, a, b: torch.where(
        c, *(torch.as_tensor(v, dtype=torch.float64) for v in (a, b))
    ),
    round=torch.round,
    number=lambda value: torch.tensor(value, dtype=torch.float64),
    pi=torch.tensor(math.pi, dtype=torch.float64),
)
MPMATH = SimpleNamespace(
    **{name: getattr(mpmath, name) for name in _SHARED.split() if name != "erfc"},
    where=lambda c, a, b: a if c else b,
    erfc=lambda x: mpmath.erfc(min(max(x, -1e6), 1e6)),  # it refuses larger ones
    round=mpmath.nint,
    number=mpmath.mpf,
    pi=mpmath.pi,
)


@dataclass(frozen=True)
class Row:
    act: str
    value: Callable  # of m, x and the parameters
    derivative: Callable
    pytorch: Callable  # of x and the parameters
    # The value and the derivative at -inf, then at inf. None where there is no limit.
    limits: tuple
    params: tuple = ()
    kinks: tuple = ()  # where the derivative jumps, or has a pole; PyTorch is the oracle there
    domain: tuple = (-INF, INF)  # where to sample for a finite value and a moderate slope
    smooth: bool = True  # false if the derivative takes at most two values
    exact: bool = False
    # The conditioning: what rounding a product adds to the derivative's error, in eps.
    amplifies: Callable | None = None
    # The derivative in terms of the stored output, where a backward uses that. A gate's does not.
    from_output: Callable | None = None

    def __repr__(self):
        return self.act + "".join(f"_{p:.3g}" for p in self.params)

    def stock(self, x):
        return self.pytorch(x, *self.params)

    def conditioning(self, x, dtype, params=None):
        eps = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
        return eps * self.amplifies(x, *(params or self.params)) if self.amplifies else 0

    def sample(self, *shape, **options):
        """Normal, or uniform over a domain that has ends."""
        if self.domain == (-INF, INF):
            return torch.randn(*shape).to(**options)
        return torch.empty(*shape).uniform_(*self.domain).to(**options)


RISING, FLAT = (0, 0, INF, 1), {"smooth": False, "exact": True}
POSITIVE, UNIT = (0.3, 3), (-0.8, 0.8)


def single(number):
    """Rounded as a float32 kernel would, for a function that magnifies the difference."""
    return torch.tensor(number, dtype=torch.float32).item()


def leaky(slope):
    return Row(
        "leaky_relu",
        lambda m, x, a: m.where(x > 0, x, a * x),
        lambda m, x, a: m.where(x > 0, 1, a),
        F.leaky_relu,
        (-INF * slope if slope else 0, slope, INF, 1),
        (slope,),
        kinks=(0,),
        smooth=False,
    )


def clamped(m, x, low, high):
    return m.where(x < low, low, m.where(x > high, high, x))


def hardtanh(low, high):
    return Row(
        "hardtanh",
        clamped,
        lambda m, x, low, high: m.where((x > low) & (x < high), 1, 0),
        F.hardtanh,
        (low, 0, high, 0),
        (low, high),
        kinks=(low, high),
        **FLAT,
    )


def hardsigmoid(a, b, kinks):
    def stock(x, a, b):
        """As PyTorch's kernel, which has no parameters and no second derivative."""
        return torch.where(
            (x > kinks[0]) & (x < kinks[1]), a * x + b, (a * x + b).clamp(0, 1).detach()
        )

    return Row(
        "hardsigmoid",
        lambda m, x, a, b: clamped(m, a * x + b, 0, 1),
        lambda m, x, a, b: m.where((a * x > -b) & (a * x < 1 - b), a, 0),
        stock,
        (0, 0, 1, 0),
        (a, b),
        kinks,
        smooth=False,
    )


def stairs(act, value, limits):
    stock = getattr(torch, act)
    return Row(act, value, lambda m, x: 0 * x, stock, (limits[0], 0, limits[1], 0), **FLAT)


def normal_cdf(m, x):
    return m.erfc(-x / m.sqrt(m.number(2))) / 2


def tanh_argument(m, x):
    """Twice what tanh gets: (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel."""
    return 2 * m.sqrt(2 / m.pi) * (x + 0.044715 * x**3)


def gelu_tanh_derivative(m, x):
    u = tanh_argument(m, x)
    du = 2 * m.sqrt(2 / m.pi) * (1 + 3 * 0.044715 * x**2)
    return m.sigmoid(u) + x * du * m.sigmoid(u) * m.sigmoid(-u)


def swish(a):
    return Row(
        "swish",
        lambda m, x, a=a: x * m.sigmoid(a * x),
        lambda m, x, a=a: m.sigmoid(a * x) * (1 + a * x * m.sigmoid(-a * x)),
        lambda x, a=a: x * torch.sigmoid(a * x),
        RISING if a > 0 else (-INF, 1, 0, 0) if a else (-INF, 0.5, INF, 0.5),
        (a,),
    )


def soft(m, x):
    """log(1 + exp(x))"""
    return m.where(x > 0, x, 0) + m.log1p(m.exp(-abs(x)))


def softplus(beta, threshold):
    return Row(
        "softplus",
        lambda m, x, b, t: m.where(b * x > t, x, soft(m, b * x) / b),
        lambda m, x, b, t: m.where(b * x > t, 1, m.sigmoid(b * x)),
        F.softplus,
        RISING,
        (beta, threshold),
        kinks=(threshold / beta,),
    )


def exponential(act, params, stock, shape):
    """x where x > 0, else alpha * (exp(x / width) - 1), all times scale."""

    def value(m, x, *params):
        alpha, width, scale = shape(*params)
        return scale * m.where(x > 0, x, alpha * m.expm1(m.where(x > 0, 0, x) / width))

    def derivative(m, x, *params):
        alpha, width, scale = shape(*params)
        return scale * m.where(x > 0, 1, alpha / width * m.exp(m.where(x > 0, 0, x) / width))

    alpha, _, scale = shape(*params)
    return Row(act, value, derivative, stock, (-alpha * scale, 0, INF, scale), params, kinks=(0,))


def celu(alpha):
    return exponential("celu", (alpha,), F.celu, lambda a: (a, a, 1))


def snake(a):
    return Row(
        "snake",
        lambda m, x, a: x + m.sin(a * x) ** 2 / a,
        lambda m, x, a: 1 + m.sin(2 * a * x),
        lambda x, a: x + torch.sin(a * x) ** 2 / a,
        (-INF, None, INF, None),
        (a,),
        amplifies=None if a == 1 else lambda x, a: (a * x).abs(),
    )


def power(p, limits):
    p = single(p)
    return Row(
        "pow",
        lambda m, x, p: x ** (p + 0 * abs(m.sign(x))),  # a number would take shortcuts at -0
        lambda m, x, p: p * x ** (p - 1 + 0 * abs(m.sign(x))) if torch.is_tensor(p) or p else 0 * x,
        torch.pow,
        limits,
        (p,),
        kinks=(0,),
        domain=POSITIVE,
    )


def maths(act, value, derivative, limits=(None,) * 4, **more):
    """`value` is None where m has the function."""
    value = value or (lambda m, x: getattr(m, act)(x))
    return Row(act, value, derivative, getattr(torch, act), limits, **more)


IDENTITY = Row(
    "identity", lambda m, x: x, lambda m, x: x**0, torch.clone, (-INF, 1, INF, 1), **FLAT
)
RELU = Row(
    "relu",
    lambda m, x: m.where(x <= 0, 0, x),
    lambda m, x: m.where(x <= 0, 0, 1),
    torch.relu,
    RISING,
    kinks=(0,),
    **FLAT,
)
GELU = Row(
    "gelu",
    lambda m, x: x * normal_cdf(m, x),
    lambda m, x: normal_cdf(m, x) + x * m.exp(-x * x / 2) / m.sqrt(2 * m.pi),
    F.gelu,
    RISING,
)
SELU = (1.6732632423543772, 1.0507009873554805)
AT_ONE = {"kinks": (-1, 1), "domain": UNIT}
AT_ZERO = {"kinks": (0,), "domain": POSITIVE}

# The first row of a function has its default parameters, if it has any.
ROWS = [
    IDENTITY,
    RELU,
    Row(
        "relu6",
        lambda m, x: clamped(m, x, 0, 6),
        lambda m, x: m.where((x > 0) & (x < 6), 1, 0),
        F.relu6,
        (0, 0, 6, 0),
        kinks=(0, 6),
        **FLAT,
    ),
    *map(leaky, (0.01, -0.5, 0.0)),
    Row(
        "clamp",
        clamped,
        lambda m, x, low, high: m.where((x >= low) & (x <= high), 1, 0),
        # With PyTorch 2.13's derivative at the ends, which 2.14 changed.
        lambda x, low, high: torch.where((x >= low) & (x <= high), x, x.detach().clamp(low, high)),
        (-0.5, 0, 0.75, 0),
        (-0.5, 0.75),
        kinks=(-0.5, 0.75),
        **FLAT,
    ),
    hardtanh(-1, 1),
    hardtanh(0.25, 1.5),
    hardsigmoid(1 / 6, 0.5, (-3, 3)),
    hardsigmoid(0.5, 0.25, (-0.5, 1.5)),
    *(
        Row(
            "threshold",
            lambda m, x, t, v: m.where(x <= t, v, x),
            lambda m, x, t, v: m.where(x <= t, 0, 1),
            F.threshold,
            (value, 0, INF, 1),
            (0.25, value),
            kinks=(0.25,),
            **FLAT,
        )
        for value in (-2.0, 3.0)
    ),
    Row(
        "hardshrink",
        lambda m, x, w: m.where(abs(x) > w, x, 0),
        lambda m, x, w: m.where(abs(x) > w, 1, 0),
        F.hardshrink,
        (-INF, 1, INF, 1),
        (0.5,),
        kinks=(-0.5, 0.5),
        **FLAT,
    ),
    Row(
        "softshrink",
        lambda m, x, w: x - clamped(m, x, -w, w),
        lambda m, x, w: m.where(abs(x) > w, 1, 0),
        F.softshrink,
        (-INF, 1, INF, 1),
        (0.5,),
        kinks=(-0.5, 0.5),
        smooth=False,
    ),
    *(
        Row(
            "linear",
            lambda m, x, a, b: a * x + b,
            lambda m, x, a, b: a + 0 * x,
            lambda x, a, b: a * x + b,
            (INF, a, -INF, a) if a else (0.25, 0, 0.25, 0),
            (a, 0.25),
            smooth=False,
        )
        for a in (-1.5, 0.0)
    ),
    maths("neg", lambda m, x: -x, lambda m, x: -(x**0), (INF, -1, -INF, -1), **FLAT),
    maths(
        "abs",
        lambda m, x: abs(x),
        lambda m, x: m.sign(x),
        (INF, -1, INF, 1),
        exact=True,
        kinks=(0,),
    ),
    stairs("floor", lambda m, x: m.floor(x), (-INF, INF)),
    stairs("ceil", lambda m, x: m.ceil(x), (-INF, INF)),
    stairs("round", lambda m, x: m.round(x), (-INF, INF)),
    stairs("sign", lambda m, x: m.sign(x), (-1, 1)),
    replace(
        stairs("logical_not", lambda m, x: m.where(x == 0, 1, 0), (0, 0)),
        pytorch=lambda x: x.logical_not() + 0 * x.sign(),
    ),
    GELU,
    Row(
        "gelu_tanh",
        lambda m, x: x * m.sigmoid(tanh_argument(m, x)),
        gelu_tanh_derivative,
        lambda x: F.gelu(x, approximate="tanh"),
        RISING,
    ),
    replace(swish(1.702), act="quick_gelu", params=()),
    replace(swish(1), act="silu", params=(), pytorch=F.silu),
    maths(
        "sigmoid",
        None,
        lambda m, x: m.sigmoid(x) * m.sigmoid(-x),
        (0, 0, 1, 0),
        from_output=lambda y: y * (1 - y),
    ),
    *map(swish, (1, -0.7, 0)),
    Row(
        "logsigmoid",
        lambda m, x: -soft(m, -x),
        lambda m, x: m.sigmoid(-x),
        F.logsigmoid,
        (-INF, 1, 0, 0),
    ),
    softplus(1, 20),
    softplus(4, 3),
    softplus(0.3, 200),
    Row(
        "mish",
        lambda m, x: x * m.tanh(soft(m, x)),
        lambda m, x: m.tanh(soft(m, x)) + x * m.sigmoid(x) / m.cosh(soft(m, x)) ** 2,
        F.mish,
        RISING,
    ),
    maths(
        "tanh",
        None,
        lambda m, x: 1 / m.cosh(x) ** 2,
        (-1, 0, 1, 0),
        from_output=lambda y: (1 - y) * (1 + y),
    ),
    Row(
        "tanhshrink",
        lambda m, x: x - m.tanh(x),
        lambda m, x: m.tanh(x) ** 2,
        F.tanhshrink,
        (-INF, 1, INF, 1),
    ),
    Row(
        "softsign",
        lambda m, x: x / (1 + abs(x)),
        lambda m, x: 1 / (1 + abs(x)) ** 2,
        F.softsign,
        (-1, 0, 1, 0),
    ),
    Row(
        "relu2",
        lambda m, x: m.where(x > 0, x * x, 0),
        lambda m, x: m.where(x > 0, 2 * x, 0),
        lambda x: x.relu() ** 2,
        (0, 0, INF, INF),
        kinks=(0,),
    ),
    Row(
        "hardswish",
        lambda m, x: x * clamped(m, x + 3, 0, 6) / 6,
        lambda m, x: m.where(x <= -3, 0, m.where(x < 3, (2 * x + 3) / 6, 1)),
        F.hardswish,
        RISING,
        kinks=(-3, 3),
    ),
    *(exponential("elu", (a,), F.elu, lambda a: (a, 1, 1)) for a in (1, 1.75)),
    exponential("selu", SELU, lambda x, a, s: s * F.elu(x, a), lambda a, s: (a, 1, s)),
    celu(1),
    celu(0.25),
    snake(1),
    snake(single(0.7)),
    maths("square", lambda m, x: x * x, lambda m, x: 2 * x, (INF, -INF, INF, INF)),
    maths("sqrt", None, lambda m, x: 0.5 / m.sqrt(x), (None, None, INF, 0), **AT_ZERO),
    maths(
        "rsqrt",
        lambda m, x: 1 / m.sqrt(x),
        lambda m, x: -0.5 / m.sqrt(x) ** 3,
        (None, None, 0, 0),
        **AT_ZERO,
    ),
    maths("reciprocal", lambda m, x: 1 / x, lambda m, x: -1 / x**2, (0, 0, 0, 0), **AT_ZERO),
    power(2.5, (None, None, INF, INF)),
    power(3, (-INF, INF, INF, INF)),
    power(0.3, (None, None, INF, 0)),
    power(-0.5, (None, None, 0, 0)),
    power(-3, (0, 0, 0, 0)),
    power(0, (1, 0, 1, 0)),
    maths("exp", None, lambda m, x: m.exp(x), (0, 0, INF, INF)),
    maths("log", None, lambda m, x: 1 / x, (None, None, INF, 0), **AT_ZERO),
    maths(
        "log2",
        lambda m, x: m.log(x) / m.log(m.number(2)),
        lambda m, x: 1 / (x * m.log(m.number(2))),
        (None, None, INF, 0),
        **AT_ZERO,
    ),
    maths("erf", None, lambda m, x: 2 / m.sqrt(m.pi) * m.exp(-x * x), (-1, 0, 1, 0)),
    maths("sin", None, lambda m, x: m.cos(x)),
    maths("cos", None, lambda m, x: -m.sin(x)),
    maths("tan", None, lambda m, x: 1 / m.cos(x) ** 2, domain=(-1.2, 1.2)),
    maths("asin", None, lambda m, x: 1 / m.sqrt(1 - x * x), **AT_ONE),
    maths("acos", None, lambda m, x: -1 / m.sqrt(1 - x * x), **AT_ONE),
    maths("atan", None, lambda m, x: 1 / (1 + x * x), (-math.pi / 2, 0, math.pi / 2, 0)),
    maths("cosh", None, lambda m, x: m.sinh(x), (INF, -INF, INF, INF)),
    maths("sinh", None, lambda m, x: m.cosh(x), (-INF, INF, INF, INF)),
    maths("asinh", None, lambda m, x: 1 / m.sqrt(x * x + 1), (-INF, 0, INF, 0)),
    maths(
        "acosh",
        None,
        lambda m, x: 1 / m.sqrt(x * x - 1),
        (None, None, INF, 0),
        kinks=(-1, 1),
        domain=(1.3, 4),
    ),
    maths("atanh", None, lambda m, x: 1 / (1 - x * x), **AT_ONE),
]
FIRST = {row.act: row for row in reversed(ROWS)}
FUNCTIONS = [row for row in ROWS if FIRST[row.act] is row]
WITH_PARAMS = [row for row in FUNCTIONS if row.params]
# One of each way through the ops: by form of derivative, and with or without kernels of its own.
KINDS = [
    *map(
        FIRST.get,
        ["identity", "relu", "leaky_relu", "gelu", "linear", "hardtanh", "hardsigmoid", "elu"],
    ),
    FIRST["tanh"],
    leaky(-0.5),
]
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]

each_row = pytest.mark.parametrize("row", ROWS, ids=repr)
each_function = pytest.mark.parametrize("row", FUNCTIONS, ids=repr)
each_with_params = pytest.mark.parametrize("row", WITH_PARAMS, ids=repr)
each_kind = pytest.mark.parametrize("row", KINDS, ids=repr)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype)[6:])
each_keep = pytest.mark.parametrize("keep", ["mask", "output"])
each_inplace = pytest.mark.parametrize("inplace", [False, True], ids=["new", "inplace"])
