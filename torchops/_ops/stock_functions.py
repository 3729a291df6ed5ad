"""Each built-in function in stock PyTorch ops. A parameter is a number or a tensor.

Kinks are written with `where` unless all supported versions of PyTorch agree on their derivatives.
A branch that is not taken gets a harmless argument, or its gradient of zero could turn into NaN.
x comes before a parameter, since the first operand decides a result's layout.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, where

Param = float | Tensor


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x` in this dtype. A tracer would record even a cast that does nothing."""
    return x if x.dtype == dtype else x.to(dtype)


def _tied(result: Tensor, param: Param) -> Tensor:
    """Gives a gradient, of zero, to a parameter that is only compared."""
    return where(result > result, param, result) if isinstance(param, Tensor) else result


def _leaky_relu(x: Tensor, slope: Param) -> Tensor:
    if not isinstance(slope, Tensor):
        return F.leaky_relu(x, slope)
    return where(x > 0, x, where(x > 0, 0, x) * slope)


def _both(mask: Tensor, condition: Tensor | bool) -> Tensor:
    """mask & condition. torch.jit.trace cannot take `&` with a Python bool."""
    if isinstance(condition, Tensor):
        return mask & condition
    return mask if condition else mask & ~mask


def _clamp(x: Tensor, low: Param, high: Param) -> Tensor:
    clamped = x.clamp(min=low).clamp(max=high).detach()
    clamped = where((x > high) | _both(x < low, high < low), high, clamped)
    return where((x >= low) & (x <= high), x, where(_both(x < low, low < high), low, clamped))


def _hardtanh(x: Tensor, low: Param, high: Param) -> Tensor:
    if not isinstance(low, Tensor) and not isinstance(high, Tensor):
        return F.hardtanh(x, low, high)
    raised = where(x <= low, low, x)
    return where(raised >= high, high, raised)


def _hardswish(x: Tensor) -> Tensor:
    """Written out for float64, since on CUDA F.hardswish has its 1/6 in float32."""
    return x * (F.relu6(x + 3) / 6) if x.dtype == torch.float64 else F.hardswish(x)


def _hardsigmoid(x: Tensor, a: Param, b: Param) -> Tensor:
    inside = (x * a > -b) & (x * a < 1 - b)
    return where(inside, where(inside, x, 0) * a + b, (x * a + b).detach().clamp(0, 1))


def _threshold(x: Tensor, threshold: Param, value: Param) -> Tensor:
    return _tied(where(x <= threshold, value, x), threshold)


def _hardshrink(x: Tensor, lambd: Param) -> Tensor:
    return _tied(where(x.abs() <= lambd, 0, x), lambd)


def _softshrink(x: Tensor, lambd: Param) -> Tensor:
    return where(x.abs() <= lambd, 0, x - x.sign() * lambd)


def _softplus(x: Tensor, beta: Param, threshold: Param) -> Tensor:
    # PyTorch's overflows below a high threshold.
    if not isinstance(beta, Tensor) and not isinstance(threshold, Tensor) and threshold <= 20:
        return F.softplus(x, beta, threshold)
    linear = x * beta > threshold
    return _tied(where(linear, x, -F.logsigmoid(-beta * where(linear, 0, x)) / beta), threshold)


def _elu(x: Tensor, alpha: Param) -> Tensor:
    if not isinstance(alpha, Tensor):
        return F.elu(x, alpha)
    return where(x > 0, x, alpha * where(x > 0, 0, x).expm1())


def _celu(x: Tensor, alpha: Param) -> Tensor:
    return where(x > 0, x, alpha * (where(x > 0, 0, x) / alpha).expm1())


def _snake(x: Tensor, a: Param) -> Tensor:
    if not isinstance(a, Tensor):
        return x + (a * x).sin().square() / a if a else x.clone()
    # At a = 0, the first term of the series has the right derivatives.
    zero = a == 0
    safe = where(zero, 1, a)
    return x + where(zero, a * where(zero, x, 0).square(), (safe * x).sin().square() / safe)


_SAME_NAME_IN_TORCH = (
    "relu neg abs floor ceil round sign sigmoid tanh square sqrt rsqrt reciprocal pow exp log log2 "
    "erf sin cos tan asin acos atan cosh sinh asinh acosh atanh"
)
_SAME_NAME_IN_F = "gelu logsigmoid tanhshrink softsign"

FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME_IN_TORCH.split()},
    **{name: getattr(F, name) for name in _SAME_NAME_IN_F.split()},
    "identity": lambda x: x,
    # These would take a stray parameter for `inplace`.
    "relu6": lambda x: F.relu6(x),
    "silu": lambda x: F.silu(x),
    "mish": lambda x: F.mish(x),
    "_relu_dropping_nan": lambda x: torch.relu(x).masked_fill(x.isnan(), 0),
    "leaky_relu": _leaky_relu,
    "clamp": _clamp,
    "hardtanh": _hardtanh,
    "hardsigmoid": _hardsigmoid,
    "hardswish": _hardswish,
    "threshold": _threshold,
    "hardshrink": _hardshrink,
    "softshrink": _softshrink,
    "linear": lambda x, a, b: x * a + b,
    "logical_not": lambda x: where(x == 0, x.sign() + 1, 0),
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
    "swish": lambda x, a: x * (a * x).sigmoid(),
    "softplus": _softplus,
    "relu2": lambda x: x.relu().square(),
    "elu": _elu,
    "selu": lambda x, alpha, scale: _elu(x, alpha) * scale,
    "celu": _celu,
    "snake": _snake,
    # For a backward that has saved the output, y: see csrc/ops/activation/op.h.
    "_sigmoid_derivative_from_output": lambda y: (1 - y) * y,
    "_tanh_derivative_from_output": lambda y: 1 - y * y,
    "_elu_derivative_from_output": lambda y, alpha: where(y > 0, 1, y + alpha),
    "_selu_derivative_from_output": lambda y, alpha, scale: where(y > 0, scale, y + alpha * scale),
    "_celu_derivative_from_output": lambda y, alpha: where(y > 0, 1, (y + alpha) / alpha),
}
