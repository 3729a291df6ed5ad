"""The elementwise activations of torch.nn.functional, with the same signatures."""

from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from torchops._interop import route, tracers
from torchops._interop.route import Route, is_ordinary
from torchops._ops.activation import ACTIVATION, COPY, ROUNDED_OUTPUT, activation
from torchops._rounding import SHORT_FLOATS, rounded, rounds_limit
from torchops._torch_private import is_any_autocast_enabled

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_NUMBERS = frozenset((float, int))
# In place, PyTorch's versions of these save their output.
_ELUS = ("elu", "selu", "celu")


def _stand_in(name: str, input: Any, *rest: Any, **named: Any) -> Tensor | None:
    """The result of a call that is not for the fused kernels: PyTorch's, or a node of torch.fx."""
    args = (input, *rest)
    stock = isinstance(input, Tensor) and input.dtype not in _FLOATS
    if not stock and not is_ordinary(args):
        if route.choose(args) is Route.PROXY:
            return tracers.leaf(name, *args, **named)
        # Unlike PyTorch's, ours take a tensor for any parameter, and mix dtypes.
        stock = _fits_stock(name, input, rest) and route.wants_stock(name, args)
    return getattr(F, name)(*args, **named) if stock else None


def _fits_stock(name: str, input: Any, rest: tuple[Any, ...]) -> bool:
    if name != "prelu":
        return not any(isinstance(arg, Tensor) for arg in rest)
    dtypes = [getattr(arg, "dtype", None) for arg in (input, *rest)]
    return dtypes[0] == dtypes[1] or (None not in dtypes and _is_autocast(input))


def _apply(name: str, input: Tensor, *params: Any, inplace: bool = False) -> Tensor:
    """The function of this name."""
    ordinary = is_ordinary((input, *params)) and input.dtype in _FLOATS
    if not ordinary:
        result = _stand_in(name, input, *params, **({"inplace": True} if inplace else {}))
        if result is not None:
            return result
    # With a negative alpha, the output does not tell which side of 0 the input was on.
    if inplace and name in _ELUS and all(isinstance(p, Real) and not p < 0 for p in params):
        return activation(input, name, params, keep=ROUNDED_OUTPUT, inplace=True)
    if ordinary and not params:
        return ACTIVATION.in_place(input, name) if inplace else ACTIVATION.new(input, name)
    if ordinary and _NUMBERS.issuperset(map(type, params)):
        return (ACTIVATION.in_place if inplace else ACTIVATION.new)(input, name, params)
    return activation(input, name, params, inplace=inplace)


def _limit(name: str, input: Any, limit: Any) -> Any:
    """The number that PyTorch's function of this name compares `input` with."""
    is_short = isinstance(input, Tensor) and input.dtype in SHORT_FLOATS
    if not is_short or route.is_traced() or not isinstance(limit, Real):
        return limit
    return rounded(float(limit), input.dtype) if rounds_limit(name, input.device) else limit


def _is_autocast(input: Tensor) -> bool:
    """Whether autocast would cast this argument, of an op that it knows."""
    return (
        is_any_autocast_enabled()
        and input.dtype in _FLOATS[:3]
        and not input.is_meta  # which has no autocast to ask
        and torch.is_autocast_enabled(input.device.type)
    )


def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x where x > 0, else alpha * (exp(x / alpha) - 1)."""
    return _apply("celu", input, alpha, inplace=inplace)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x where x > 0, else alpha * (exp(x) - 1)."""
    return _apply("elu", input, alpha, inplace=inplace)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """x * P(N(0, 1) < x), or with `approximate="tanh"` its approximation by tanh."""
    if approximate == "none":
        return _apply("gelu", input)
    if approximate != "tanh":
        raise RuntimeError(
            f"torchops.gelu: approximate must be 'none' or 'tanh', but is {approximate!r}"
        )
    result = _stand_in("gelu", input, approximate="tanh")
    return activation(input, "gelu_tanh") if result is None else result


def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """x where |x| > lambd, else 0."""
    return _apply("hardshrink", input, _limit("hardshrink", input, lambd))


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """x / 6 + 1 / 2, clamped to [0, 1]."""
    return _apply("hardsigmoid", input, inplace=inplace)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """x * hardsigmoid(x)."""
    return _apply("hardswish", input, inplace=inplace)


def hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """x clamped to [min_val, max_val]."""
    if not isinstance(above := min_val > max_val, torch.fx.Proxy) and above:
        raise ValueError(f"torchops.hardtanh: min_val, {min_val}, is above max_val, {max_val}")
    return _apply("hardtanh", input, min_val, max_val, inplace=inplace)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """x where x > 0, else negative_slope * x."""
    return _apply("leaky_relu", input, negative_slope, inplace=inplace)


def logsigmoid(input: Tensor) -> Tensor:
    """log(sigmoid(x))."""
    return _apply("logsigmoid", input)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """x * tanh(softplus(x))."""
    return _apply("mish", input, inplace=inplace)


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """x where x > 0, else weight * x. `weight` has one value, or one for each channel on axis 1."""
    if (result := _stand_in("prelu", input, weight)) is not None:
        return result
    # A function mode is offered the whole call. A formula's could not follow the look at a shape.
    if has_torch_function((None,)):
        return handle_torch_function(prelu, (input, weight), input, weight)  # type: ignore[no-any-return, unused-ignore]
    for name, tensor in (("input", input), ("weight", weight)):
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"torchops.prelu: {name} must be a tensor, but is a {type(tensor).__name__}"
            )
    if weight.dtype not in _FLOATS:
        raise RuntimeError(
            f"torchops.prelu: weight must be of a float dtype, but is {weight.dtype}"
        )
    channels = input.size(1) if input.dim() > 1 else 1
    if weight.dim() > 1 or (weight.numel() != 1 and weight.numel() != channels):
        raise RuntimeError(
            f"torchops.prelu: weight must be a vector of 1 or {channels} elements for input of "
            f"shape {list(input.shape)}, but has shape {list(weight.shape)}"
        )
    if _is_autocast(input):
        input = input.to(torch.get_autocast_dtype(input.device.type))
        # PyTorch's saves a cast of the weight, so an optimizer may step before the backward.
        weight = weight.clone() if torch.is_grad_enabled() else weight
    if input.dim() > 1:
        return activation(input, "leaky_relu", (weight,), 1)
    return activation(input, "leaky_relu", (weight.reshape(()),))


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """x clamped to [0, 6]."""
    return _apply("relu6", input, inplace=inplace)


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """1.0507 * elu(x, alpha=1.6733), with PyTorch's constants."""
    return _apply("selu", input, inplace=inplace)


def sigmoid(input: Tensor) -> Tensor:
    """1 / (1 + exp(-x))."""
    return _apply("sigmoid", input)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """x * sigmoid(x)."""
    return _apply("silu", input, inplace=inplace)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """x where beta * x > threshold, else log(1 + exp(beta * x)) / beta."""
    if isinstance(input, Tensor) and not input.is_cpu and _is_autocast(input):
        input = input.float()  # as autocast does, except on a CPU
    return _apply("softplus", input, beta, threshold)


def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """x - sign(x) * lambd where |x| > lambd, else 0."""
    return _apply("softshrink", input, _limit("softshrink", input, lambd))


def softsign(input: Tensor) -> Tensor:
    """x / (1 + |x|)."""
    return _apply("softsign", input)


def tanh(input: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return _apply("tanh", input)


def tanhshrink(input: Tensor) -> Tensor:
    """x - tanh(x)."""
    if (result := _stand_in("tanhshrink", input)) is not None:
        return result
    # PyTorch's saves neither its input nor its output, so a program may write to both.
    return activation(input, "tanhshrink", keep=COPY)


def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """x where x > threshold, else value."""
    threshold = _limit("threshold", input, threshold)
    return _apply("threshold", input, threshold, value, inplace=inplace)
