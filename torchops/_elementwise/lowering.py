"""What each supported ATen op computes, as nodes of a graph.

Autograd derives the backward, and asks for it as more such ops.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from torchops._elementwise.graph import Node, Operand

Lowering = Callable[..., Any]

# These have the same name in a graph.
SAME_NAME = (
    "abs", "neg", "sqrt", "floor", "ceil", "trunc", "exp", "exp2", "expm1", "log", "log2", "log10",
    "log1p", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh",
    "atanh", "erf", "erfc", "atan2", "hypot", "fmod", "copysign", "silu", "lgamma",
    "digamma", "erfinv",
)  # fmt: skip


def _call(op: str) -> Lowering:
    return lambda x, *others: x.apply(op, *others)


def _is_nan(x: Node) -> Node:
    return ~x.equals(x)


def _sign(x: Node) -> Node:
    return (x > 0).select(1, (x < 0).select(-1, 0))


def _bound(op: str) -> Callable[[Node, Operand], Node]:
    """`op` passes a NaN only in its first argument."""

    def bounded(x: Node, limit: Operand) -> Node:
        limit = x.graph.value(limit)
        if limit.constant is not None and not math.isnan(limit.constant):
            return x.apply(op, limit)
        return _is_nan(limit).select(limit, x.apply(op, limit))

    return bounded


_maximum, _minimum = _bound("at_least"), _bound("at_most")


def _clamp(x: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    x = x if min is None else _maximum(x, min)
    return x if max is None else _minimum(x, max)


def _pow(base: Node, exponent: Node) -> Node:
    p = exponent.constant
    if p is None or abs(p) not in (0, 0.5, 1, 2, 3, 4, 5, 6, 7, 8):
        if base.constant == 2:
            return exponent.apply("exp2")
        return base.apply("pow" if exponent.slots else "power_of_number", exponent)
    if p < 0:
        # Past the square, the positive power would overflow where the result does not underflow.
        if p < -2:
            return _pow(1 / base, base.graph.value(-p))
        return 1 / _pow(base, base.graph.value(-p))
    if p <= 1:
        return base if p == 1 else base.apply("sqrt") if p else base.graph.value(1)
    root = _pow(base, base.graph.value(p // 2))
    return root * root * (base if p % 2 else 1)


def _has_other_sign(rest: Node, divisor: Node) -> Node:
    return ~rest.equals(0) & ((divisor < 0) ^ (rest < 0))


def _remainder(a: Node, b: Node) -> Node:
    rest = a.apply("fmod", b)
    return _has_other_sign(rest, b).select(rest + b, rest)


def _div(a: Node, b: Node, rounding_mode: str | None = None) -> Node:
    if rounding_mode != "floor":
        return (a / b).apply("trunc") if rounding_mode else a / b
    # As in Python, it agrees with the remainder even where a / b rounds up to a whole number.
    rest = a.apply("fmod", b)
    return b.equals(0).select(a / b, ((a - rest) / b - _has_other_sign(rest, b)).apply("nearest"))


def _round(x: Node, decimals: int = 0) -> Node:
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return (x / scale).apply("nearest") * scale
    return (x * scale).apply("nearest") / scale


def _sin(x: Node) -> Node:
    return x.apply("small_angle").apply("sin")


def _sigmoid(x: Node) -> Node:
    return (1 + (-x).apply("exp")).apply("reciprocal")


def _softplus(x: Node, beta: Operand = 1, threshold: Operand = 20) -> Node:
    return (x * beta > threshold).select(x, (x * beta).apply("exp").apply("log1p") / beta)


def _elu(x: Node, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1) -> Node:
    return (x > 0).select(x, (x * input_scale).apply("expm1") * alpha) * scale


def _log_sigmoid(x: Node) -> tuple[Node, Node]:
    """With the buffer that PyTorch's CPU kernel leaves for its backward."""
    buffer = (-abs(x)).apply("exp")
    return _minimum(x, 0) - buffer.apply("log1p"), buffer


def _logit(x: Node, eps: float | None = None) -> Node:
    x = x if eps is None else _clamp(x, eps, 1 - eps)
    return (x / (1 - x)).apply("log")


def _logaddexp(a: Node, b: Node) -> Node:
    # Equal infinities have no difference.
    return _maximum(a, b) + a.equals(b).select(0, -abs(a - b)).apply("exp").apply("log1p")


def _lerp(start: Node, end: Node, weight: Node) -> Node:
    span = end - start
    return (abs(weight) < 0.5).select(start + weight * span, end - span * (1 - weight))


def _nan_to_num(x: Node, nan: float, posinf: float, neginf: float) -> Node:
    return _is_nan(x).select(
        nan, x.equals(math.inf).select(posinf, x.equals(-math.inf).select(neginf, x))
    )


def _gelu(x: Node, approximate: str = "none", part: str = "") -> Node:
    return x.apply({"none": "gelu", "tanh": "gelu_tanh"}[approximate] + part)


def _outside(x: Node, width: Operand, value: Node) -> Node:
    return (abs(x) <= width).select(0, value)


# By the op's name without its overload. Tensors, and numbers of type Scalar, arrive as nodes.
LOWERINGS: dict[str, Lowering] = {
    **{name: _call(name) for name in SAME_NAME},
    "sin": _sin,
    "cos": lambda x: x.apply("small_angle").apply("cos"),
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "mul": operator.mul,
    "div": _div,
    "floor_divide": lambda a, b: _div(a, b, "floor"),
    "remainder": _remainder,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.apply("sqrt"),
    "pow": _pow,
    "addcmul": lambda x, a, b, value=1: x + a * value * b,
    "addcdiv": lambda x, a, b, value=1: x + a * value / b,
    "lerp": _lerp,
    "sign": _sign,
    "sgn": _sign,
    "round": _round,
    "frac": lambda x: x - x.apply("trunc"),
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "sinc": lambda x: x.equals(0).select(1, _sin(x * math.pi) / (x * math.pi)),
    "logit": _logit,
    "logaddexp": _logaddexp,
    "xlogy": lambda x, y: (x.equals(0) & y.equals(y)).select(0, x * y.apply("log")),
    "polygamma": lambda order, x: x.apply(("digamma", "trigamma")[order]),
    "nan_to_num": _nan_to_num,
    # Comparisons and choices
    "eq": Node.equals,
    "ne": lambda a, b: ~a.equals(b),
    "gt": operator.gt,
    "ge": operator.ge,
    "lt": operator.lt,
    "le": operator.le,
    "isnan": _is_nan,
    "isinf": lambda x: abs(x).equals(math.inf),
    "isposinf": lambda x: x.equals(math.inf),
    "isneginf": lambda x: x.equals(-math.inf),
    "signbit": lambda x: x.graph.value(1).apply("copysign", x) < 0,
    **{
        f"{kind}_{name}": function
        for kind in ("logical", "bitwise")
        for name, function in (
            ("and", operator.and_),
            ("or", operator.or_),
            ("xor", operator.xor),
            ("not", operator.invert),
        )
    },
    "where": Node.select,
    "masked_fill": lambda x, mask, value: mask.select(value, x),
    "heaviside": lambda x, at_zero: x.equals(0).select(at_zero, x > 0),
    "maximum": _maximum,
    "minimum": _minimum,
    "fmax": lambda a, b: (_is_nan(a) | (b > a)).select(b, a),
    "fmin": lambda a, b: (_is_nan(a) | (b < a)).select(b, a),
    "clamp": _clamp,
    "clamp_min": _maximum,
    "clamp_max": _minimum,
    # Activations
    "relu": lambda x: _maximum(x, 0),
    "threshold": lambda x, threshold, value: (x <= threshold).select(value, x),
    "leaky_relu": lambda x, slope=0.01: (x > 0).select(x, x * slope),
    "_prelu_kernel": lambda x, slope: (x > 0).select(x, x * slope),
    "hardtanh": lambda x, low=-1, high=1: _clamp(x, low, high),
    "hardsigmoid": lambda x: _clamp(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _clamp(x + 3, 0, 6) / 6,
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "sigmoid": _sigmoid,
    "softplus": _softplus,
    "mish": lambda x: x * _softplus(x).apply("tanh"),
    "log_sigmoid_forward": _log_sigmoid,
    "hardshrink": lambda x, width=0.5: _outside(x, width, x),
    "softshrink": lambda x, width=0.5: _outside(x, width, x - _sign(x) * width),
    "gelu": _gelu,
    # The built-in functions are faster than these ops' decompositions, and the shrinks have none.
    "gelu_backward": lambda grad, x, approximate="none": grad * _gelu(x, approximate, "_slope"),
    "silu_backward": lambda grad, x: grad * x.apply("silu_slope"),
    "hardshrink_backward": lambda grad, x, width: _outside(x, width, grad),
    "softshrink_backward": lambda grad, x, width: _outside(x, width, grad),
}
