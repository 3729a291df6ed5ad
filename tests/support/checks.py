"""Runs one call of a public function, forward and backward, against its description's answer."""

import torch

import torchops
from tests.support.bounds import assert_same
from tests.support.catalogue import FIRST, INF
from tests.support.description import promoted
from tests.support.ops import binary, norm
from tests.support.ops.activation import PARAMETERS, Terms


class _AsIntermediate(torch.autograd.Function):
    """`view`, with its layout, as a non-leaf whose gradient goes to `leaf`."""

    @staticmethod
    def forward(ctx, leaf, view):
        return view[0].detach()

    @staticmethod
    def backward(ctx, grad):
        return grad, None


def _on_cpu(value):
    return value.detach().to("cpu", copy=True) if torch.is_tensor(value) else value


def check_call(
    row,
    x,
    bias=None,
    dim=None,
    residual=None,
    grad=None,
    keep="mask",
    inplace=False,
    *,
    params=None,
    up=None,
):
    """Checks bias_act, or gated if there is an `up`. Returns the output."""
    params = row.params if params is None else params
    other = residual if up is None else up
    result = x.dtype if inplace else promoted(x, other)
    compute, operands = promoted(x, other, torch.float32), map(_on_cpu, (x, bias, other))
    terms = Terms(row, [*map(_on_cpu, params)], compute, *operands, dim, gated=up is not None)

    named = dict(zip(PARAMETERS, params, strict=False))
    given = {"x": x, "bias": bias, "other": other, **named}
    leaves = {k: t.detach().requires_grad_() for k, t in given.items() if torch.is_tensor(t)}
    first = _AsIntermediate.apply(leaves["x"], [x]) if inplace else leaves["x"]
    params = tuple(leaves.get(name, p) for name, p in named.items())
    if up is None:
        options = {"residual": leaves.get("other"), "keep": keep, "inplace": inplace}
        out = torchops.bias_act(first, leaves.get("bias"), row.act, params, dim, **options)
    else:
        out = torchops.gated(first, leaves["other"], row.act, params)
    assert (out is first) == inplace
    terms.output(result).check(out, what="output")
    if row.exact and up is None:
        assert_same(out.detach(), terms.value.detach().to(result))

    grad = torch.randn(x.shape).to(out) if grad is None else grad
    before = grad.clone()
    grads = dict(zip(leaves, torch.autograd.grad(out, [*leaves.values()], grad), strict=True))
    assert_same(grad, before)

    from_output = row.from_output and up is None
    slope = row.from_output(_on_cpu(out).double()) if from_output else terms.derivative()
    dtypes = {name: leaf.dtype for name, leaf in leaves.items()}
    shapes = {name: leaf.shape for name, leaf in leaves.items()}
    expected = terms.gradients(grad.cpu(), slope, result, dtypes, shapes, unrounded_terms=True)
    for name, actual in grads.items():
        expected[name].check(actual, what=f"gradient of {name}")
    return out


def check_norm(
    x,
    groups=None,
    row=FIRST["identity"],
    residual=None,
    training=True,
    grad=None,
    *,
    affine=True,
    dtype=None,
    eps=1e-5,
):
    """Checks group_norm, or batch_norm if there are no `groups`. Returns the output."""
    like = {"dtype": promoted(x, torch.float32), "device": x.device}
    weight, bias, mean, var = torch.randn(4, x.size(1)).to(**like)
    if row.domain != (-INF, INF):  # a normalised value is within a few units of 0
        weight, bias = weight / 100, row.sample(x.size(1), **like).clamp(*row.domain)
    mean, var = (None, None) if groups else (mean + x.mean().nan_to_num(), var.exp())
    given = x, *((weight, bias) if affine else (None, None)), residual
    leaves = x, weight, bias, residual = [
        t if t is None else t.detach().requires_grad_() for t in given
    ]
    before = _on_cpu(mean), _on_cpu(var)
    exact = norm.norm_of(
        x, groups, weight, bias, residual, row.act, row.params, eps, training, *before
    )

    joined = {"residual": residual, "act": row.act, "params": row.params}
    if groups:
        out = torchops.group_norm(x, groups, weight, bias, eps, **joined, dtype=dtype)
    else:
        out = torchops.batch_norm(x, mean, var, weight, bias, training, 0.25, eps, **joined)
    exact.output(dtype or promoted(x, residual)).check(out, what="output")
    for is_variance, running in enumerate(() if groups else (mean, var)):
        if training:
            exact.running(before[is_variance], 0.25, is_variance).check(
                running, what="running statistic"
            )
        else:
            assert_same(running, before[is_variance])

    grad = torch.empty_like(out).copy_(torch.randn(x.shape)) if grad is None else grad.to(out.dtype)
    untouched = grad.clone()
    out.backward(grad)
    assert_same(grad, untouched)
    slope = row.from_output and row.from_output(_on_cpu(out).double())
    is_stored = residual is not None or slope is not None or (x.is_cpu and row.smooth)
    dtypes = [None if leaf is None else leaf.dtype for leaf in leaves]
    expected = exact.gradients(grad, training, dtypes, slope, is_stored)
    for name, leaf, gradient in zip(
        ("x", "weight", "bias", "residual"), leaves, expected, strict=True
    ):
        if leaf is not None:
            gradient.check(leaf.grad, what=f"gradient of {name}")
    return out


def check_binary(op, x, y):
    leaves = [t.detach().requires_grad_() for t in (x, y)]
    out = torchops.binary(*leaves, op)
    x, y = _on_cpu(x), _on_cpu(y)
    binary.forward(x, y, op)[0].check(out, what="output")

    grad = torch.randn(out.shape).to(out)
    expected = binary.backward(grad.cpu(), x, y, None, op, x.shape, y.shape, x.dtype, y.dtype)
    for actual, gradient in zip(torch.autograd.grad(out, leaves, grad), expected, strict=True):
        gradient.check(actual, what="gradient")
