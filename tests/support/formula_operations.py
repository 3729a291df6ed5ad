"""Each operation that a formula may contain, as a function of x and y."""

import torch
import torch.nn.functional as F

import torchops

UNARY = """abs neg sqrt rsqrt reciprocal square floor ceil trunc round frac sign sgn exp exp2 expm1
log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc sigmoid
logit sinc deg2rad rad2deg nan_to_num"""
ACTIVATIONS = """relu relu6 leaky_relu elu selu celu gelu silu mish softplus softsign hardtanh
hardsigmoid hardswish hardshrink softshrink tanhshrink logsigmoid rrelu"""
BINARY = """add sub rsub mul div pow atan2 hypot fmod remainder copysign maximum minimum fmax fmin
max min logaddexp xlogy clamp_min clamp_max"""


def of_one(function):
    return lambda x, y: function(x)


OPERATIONS = {
    **{name: of_one(getattr(torch, name)) for name in UNARY.split()},
    **{name: of_one(getattr(F, name)) for name in ACTIVATIONS.split()},
    **{name: getattr(torch, name) for name in BINARY.split()},
    **{f"pow {p}": lambda x, y, p=p: x**p for p in (0, 1, 2, 3, 5, 8, 0.5, -0.5, -1, -2, -3, 1.7)},
    "powers of numbers": lambda x, y: 2**x + 1.5**y,
    "reflected": lambda x, y: (1 - x) * (3 / y),
    "alpha": lambda x, y: torch.sub(torch.add(x, y, alpha=3), x, alpha=0.5),
    "addcmul": lambda x, y: torch.addcmul(x, x, y, value=0.5),
    "addcdiv": lambda x, y: torch.addcdiv(x, x, y, value=2),
    "lerp": lambda x, y: torch.lerp(x, y, 0.25) + torch.lerp(x, x * 2, y),
    "floor division": lambda x, y: torch.div(x, y, rounding_mode="floor"),
    "trunc division": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    "//": lambda x, y: x.detach() // y.detach() + x,
    "decimals": lambda x, y: torch.round(x, decimals=1) + torch.round(8 * x, decimals=-1),
    "comparisons": lambda x, y: x * ((x > y) + 2 * (x >= y) + 4 * (x < y) + 8 * (x <= y)),
    "equality": lambda x, y: torch.where(x == y, x, 2.0) + torch.where(x != 1, 3, y),
    "logic": lambda x, y: x * (((x > 0) & (y > 0)) | (~(x < 1) ^ (y < 1)) | x.logical_not()),
    "classes": lambda x, y: y * (x.isnan() + 2 * x.isinf() + 4 * x.isfinite() + 8 * x.signbit()),
    "masked_fill": lambda x, y: x.masked_fill(y > 0, -2),
    "heaviside": lambda x, y: torch.heaviside(x.detach(), y.detach()) * y,
    "clamp": lambda x, y: x.clamp(-1, 2),
    "clamp by tensors": lambda x, y: x.clamp(-y, y),
    "integers": lambda x, y: x.clamp(-9, 9).nan_to_num().to(torch.int32) * y,
    "fills": lambda x, y: x * torch.full_like(y, 2) + torch.ones_like(x) + x.new_zeros(()),
    "constants": lambda x, y: x * torch.tensor(2.0).pow(2) + torch.zeros(1, device=x.device).to(x),
    "new_tensor": lambda x, y: x * x.new_tensor(0.5) + torch.asarray(2.0, dtype=x.dtype),
    "in place": lambda x, y: F.relu((x + 1).mul_(y), inplace=True).clone().clamp_(max=2),
    "detach": lambda x, y: x * y.detach() + y.data,
    "gelu_tanh": lambda x, y: F.gelu(x, approximate="tanh"),
    "threshold": lambda x, y: F.threshold(x, 1, -2),
    "softplus with beta": lambda x, y: F.softplus(x, 2, 5),
    "elu in place": lambda x, y: F.elu(x.clone(), 0.5, inplace=True),
    "logit with eps": lambda x, y: torch.logit(x, 0.125),
    "ndtr": lambda x, y: torch.special.ndtr(x),
    "torchops": lambda x, y: torchops.bias_act(x, y, "leaky_relu", 0.25) + torchops.relu(y),
    "torchops.hardswish": lambda x, y: torchops.hardswish(x),
    "torchops.activation": lambda x, y: torchops.activation(x, "elu", y),
    "torchops.gated": lambda x, y: torchops.gated(x, y, "relu2"),
    "torchops.binary": lambda x, y: torchops.binary(x, y, "maximum"),
}
NAMES = list(OPERATIONS)
GROUPS = [NAMES[i : i + 12] for i in range(0, len(NAMES), 12)]


def selector(functions):
    """Many operations in one kernel: element i takes operation which[i]."""

    def formula(which, x, y):
        result = torch.zeros_like(x)
        for i, function in enumerate(functions):
            chosen = which == i
            value = function(torch.where(chosen, x, 0.5), torch.where(chosen, y, 0.5))
            result = torch.where(chosen, value, result)
        return result

    return formula
