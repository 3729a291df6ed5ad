"""Published formulas, as their users write them, and a check of one against its float64 self."""

import math

import torch
import torch.nn.functional as F

import torchops
from tests.support.bounds import assert_within
from tests.support.description import as_tuple


def snake(x, alpha):
    """Ziyin et al., 2020."""
    return x + torch.sin(alpha * x) ** 2 / (alpha + 1e-9)


def snake_beta(x, log_alpha, log_beta):
    """BigVGAN: Lee et al., 2023."""
    return x + 1.0 / (log_beta.exp() + 1e-9) * torch.pow(torch.sin(x * log_alpha.exp()), 2)


def xielu(x, raw_p, raw_n, beta=0.5, eps=-1e-6):
    """Huang and Schlag, 2024."""
    alpha_p, alpha_n = F.softplus(raw_p), beta + F.softplus(raw_n)
    negative = (torch.expm1(torch.clamp_max(x, eps)) - x) * alpha_n + beta * x
    return torch.where(x > 0, alpha_p * x * x + beta * x, negative)


def star_relu(x, scale, bias):
    """Yu et al., 2022."""
    return scale * F.relu(x) ** 2 + bias


def clamped_swiglu(gate, up, alpha=1.702, limit=1.5):
    """gpt-oss, 2025, with a limit that normal samples reach."""
    gate, up = gate.clamp(max=limit), up.clamp(min=-limit, max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up + 1)


def bias_swiglu(gate, up, gate_bias, up_bias):
    """Shazeer, 2020."""
    return F.silu(gate + gate_bias) * (up + up_bias)


def film(x, gamma, beta):
    """Perez et al., 2018."""
    return x * (1 + gamma) + beta


def quantise(x, step, bits=3):
    """The learned step size of Esser et al., 2020, with a straight-through gradient."""
    level = (x / step).clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    return (level + (level.round() - level).detach()) * step


def gelu_tanh(x):
    """Hendrycks and Gimpel, 2016."""
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def dynamic_tanh(x, alpha, weight, bias):
    """Zhu et al., 2025."""
    return torch.tanh(alpha * x) * weight + bias


def acon(x, p1, p2, beta):
    """ACON-C: Ma et al., 2021."""
    return (p1 - p2) * x * torch.sigmoid(beta * (p1 - p2) * x) + p2 * x


def smu(x, mu, alpha=0.25):
    """Biswas et al., 2022."""
    return ((1 + alpha) * x + (1 - alpha) * x * torch.erf(mu * (1 - alpha) * x)) / 2


def lstm_cell(i, f, g, o, cell):
    """Hochreiter and Schmidhuber, 1997, with a forget gate."""
    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell


X, CHANNEL, FEATURE = (3, 20, 1104), (20, 1), (1104,)
PUBLISHED = {
    snake: [X, CHANNEL],
    snake_beta: [X, CHANNEL, CHANNEL],
    xielu: [X, (1,), (1,)],
    star_relu: [X, (), ()],
    clamped_swiglu: [X, X],
    bias_swiglu: [X, X, FEATURE, FEATURE],
    film: [X, (3, 1, 1104), (3, 1, 1104)],
    quantise: [X, CHANNEL],
    gelu_tanh: [X],
    dynamic_tanh: [X, (1,), FEATURE, FEATURE],
    acon: [X, CHANNEL, CHANNEL, CHANNEL],
    smu: [X, ()],
    lstm_cell: [X] * 5,
}


def samples(shapes, device="cpu", dtype=torch.float32):
    """Normal values for the first shape, and parameters between 0.5 and 1.5 for the others."""
    values = (torch.randn(s) if s == shapes[0] else torch.rand(s) + 0.5 for s in shapes)
    return [value.to(device, dtype).requires_grad_() for value in values]


def bound(exact, size, dtype, precision):
    """Half an ulp for the store, and 64 roundings of `size` for the arithmetic before it."""
    info = torch.finfo(dtype)
    rounding = 64 * torch.finfo(torch.promote_types(precision, torch.float32)).eps
    return info.eps / 2 * exact.abs().clamp(min=info.tiny) + rounding * size


def check_formula(fn, *inputs, op=None, grads=None, **numbers):
    """Checks values and all gradients against `fn` in float64. Outputs must have one shape."""
    outputs = as_tuple((op or torchops.elementwise(fn))(*inputs, **numbers))
    plain = as_tuple(fn(*inputs, **numbers))
    assert [(y.shape, y.dtype, y.device) for y in outputs] == [
        (y.shape, y.dtype, y.device) for y in plain
    ]
    precision = outputs[0].dtype
    # Expanded, so that each term of a summed gradient can be seen.
    wide = [x.detach().cpu().double().expand(outputs[0].shape).requires_grad_() for x in inputs]
    exact = as_tuple(fn(*wide, **numbers))
    for y, wanted in zip(outputs, exact, strict=True):
        wanted = wanted.detach()
        assert_within(y, wanted, bound(wanted, 1 + wanted.abs(), y.dtype, precision), "output")

    pairs = [(x, w) for x, w in zip(inputs, wide, strict=True) if x.requires_grad]
    if not pairs:
        return outputs
    assert all("Elementwise" in y.grad_fn.name() for y in outputs)
    grads = grads or [torch.randn(y.shape).to(y) for y in outputs]
    leaves, wide = zip(*pairs, strict=True)
    found = torch.autograd.grad(outputs, leaves, grads, materialize_grads=True)
    grads = [grad.cpu().double() for grad in grads]
    terms = torch.autograd.grad(exact, wide, grads, materialize_grads=True)
    for i, (x, actual, term) in enumerate(zip(leaves, found, terms, strict=True)):
        assert actual.dtype == x.dtype
        total = term.sum_to_size(x.shape)
        size = (sum(grad.abs() for grad in grads) + term.abs()).sum_to_size(x.shape)
        assert_within(actual, total, bound(total, size, x.dtype, precision), f"gradient {i}")
    return outputs
