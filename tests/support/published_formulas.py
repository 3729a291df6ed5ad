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


def focal_loss(logits, target, mask, alpha=0.25, gamma=2.0):
    """Lin et al., 2017. `target` has integer labels, and `mask` is false where there is none."""
    label = target.to(logits.dtype)
    p = torch.sigmoid(logits)
    cross_entropy = F.binary_cross_entropy_with_logits(logits, label, reduction="none")
    p_right = p * label + (1 - p) * (1 - target)
    weight = alpha * label + (1 - alpha) * (1 - label)
    return (weight * (1 - p_right) ** gamma * cross_entropy).masked_fill(~mask, 0)


def ada_ln(x, branch, conditioning):
    """adaLN-Zero's modulation and gate: Peebles and Xie, 2023."""
    shift, scale, gate = conditioning.chunk(3, dim=1)
    return x * (1 + scale.unsqueeze(1)) + shift[:, None] + gate[:, None, :] * branch


def packed_lstm_cell(from_input, from_hidden, bias, cell):
    parts = zip(from_input.chunk(4, 1), from_hidden.chunk(4, -1), bias.chunk(4), strict=True)
    return lstm_cell(*(a + b + c for a, b, c in parts), cell)


def interleaved_swiglu(x, alpha=1.702, limit=1.5):
    """gpt-oss, whose gates and values alternate."""
    return clamped_swiglu(x[..., ::2], x[..., 1::2], alpha, limit)


def adamw(p, g, m, v, step, lr, beta1=0.9, beta2=0.999, eps=1e-8, decay=0.01):
    """Loshchilov and Hutter, 2019. `step` counts from 1."""
    p.mul_(1 - lr * decay)
    m.lerp_(g, 1 - beta1)
    v.mul_(beta2).addcmul_(g, g, value=1 - beta2)
    p -= lr / (1 - beta1**step) * m / (v.sqrt() / (1 - beta2**step) ** 0.5 + eps)


def lion(p, g, m, lr):
    """Chen et al., 2023."""
    p -= lr * torch.sign(0.9 * m + 0.1 * g)
    m.lerp_(g, 0.01)


def ema(average, p, decay):
    average.lerp_(p, 1 - decay)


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


def assert_matches(fn, *inputs, op=None, **numbers):
    """As check_formula, for views and integers. It also checks that both passes were fused."""
    op, found = op or torchops.elementwise(fn), []
    wide = [
        x.detach().cpu().double().requires_grad_(x.requires_grad)
        if x.is_floating_point()
        else x.cpu()
        for x in inputs
    ]
    plain, exact = as_tuple(fn(*inputs, **numbers)), as_tuple(fn(*wide, **numbers))
    grads = [torch.randn(y.shape).to(y) for y in plain if y.requires_grad]

    def with_gradients(outputs, inputs, grads):
        roots, leaves = ([x for x in each if x.requires_grad] for each in (outputs, inputs))
        gradients = roots and torch.autograd.grad(roots, leaves, grads, materialize_grads=True)
        return *outputs, *gradients

    report = torchops.explain(
        lambda: found.extend(with_gradients(as_tuple(op(*inputs, **numbers)), inputs, grads))
    )
    assert all(launch.kernel != "reference" for launch in report)
    assert report or not any(y.numel() for y in plain)
    expected = with_gradients(plain, inputs, grads)
    assert [(y.shape, y.dtype) for y in found] == [(y.shape, y.dtype) for y in expected]
    exact = with_gradients(exact, wide, [grad.cpu().double() for grad in grads])
    for i, (actual, wanted) in enumerate(zip(found, exact, strict=True)):
        actual, wanted = actual.detach(), wanted.detach()
        if not actual.is_floating_point():
            assert torch.equal(actual.cpu(), wanted)
        elif actual.numel():
            # The terms of a sum are not in sight, so its largest value stands for their size.
            size = 1 + wanted.abs().max()
            assert_within(actual, wanted, bound(wanted, size, actual.dtype, actual.dtype), f"{i}")
    return found
