"""The error bounds of docs/reference.md, and a check of one whole call against them."""

import torch
from table import TORCH

import torchops

# "A few roundings" of the sum of the terms' sizes.
SUM_ROUNDINGS = 4


def tolerance(exact, dtype, scale):
    """max(k·eps·|exact|, c·eps·scale, tiny)"""
    info = torch.finfo(dtype)
    k, c = (1, 1 / 256) if info.bits == 16 else (8, 4)
    tiny = 2.0**-24 if dtype == torch.float16 else info.tiny
    return torch.maximum(k * info.eps * exact.abs(), c * info.eps * scale).clamp(min=tiny)


def assert_within(actual, exact, bound, what):
    actual = actual.detach().cpu().double()
    assert actual.shape == exact.shape, what
    wrong = ~((actual - exact).abs() <= bound)
    assert not wrong.any(), (
        f"{what}: {int(wrong.sum())} of {wrong.numel()} are wrong; the first, at "
        f"{wrong.nonzero()[0].tolist()}, is {actual[wrong][0]}, not {exact[wrong][0]}"
    )


def assert_same(actual, expected):
    """Equal in dtype and in every value, with NaN equal to NaN."""
    if not isinstance(expected, torch.Tensor):
        expected = torch.tensor(expected, dtype=actual.dtype)
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


def strided_like(values, device, permutation=None, steps=None, pads=None, offset=0):
    """`values` as a view with these axes in memory, slowest first, in a storage of NaNs."""
    rank = values.dim()
    strides, span = [0] * rank, 1
    for axis in reversed(permutation or range(rank)):
        strides[axis] = span * (steps[axis] if steps else 1)
        span = strides[axis] * max(values.size(axis), 1) + (pads[axis] if pads else 0)
    storage = torch.full((offset + span,), torch.nan, dtype=values.dtype, device=device)
    return storage.as_strided(values.shape, strides, offset).copy_(values)


class _AsIntermediate(torch.autograd.Function):
    """`view`, with its layout, as a non-leaf whose gradient goes to `leaf`."""

    @staticmethod
    def forward(ctx, leaf, view):
        return view[0].detach()

    @staticmethod
    def backward(ctx, grad):
        return grad, None


def check_call(row, x, bias=None, dim=None, residual=None, grad=None, keep="mask", inplace=False):
    """Runs bias_act forward and backward, holding each result to its bound. Returns the output."""
    result = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    compute = torch.promote_types(result, torch.float32)
    result = x.dtype if inplace else result

    # The bounds apply at the argument that the function is given, which is summed in `compute`.
    z = x.cpu().to(compute, copy=True)
    if bias is not None:
        laid = bias
        if dim is not None:
            laid = bias.reshape(bias.numel(), *[1] * (x.dim() - 1 - dim % x.dim()))
        z = z + laid.cpu().to(compute)
    if residual is not None:
        z = z + residual.cpu().to(compute)
    z = z.double()

    leaves = [t if t is None else t.detach().requires_grad_() for t in (x, bias, residual)]
    first = _AsIntermediate.apply(leaves[0], [x]) if inplace else leaves[0]
    out = torchops.bias_act(
        first, leaves[1], row.act, row.params, dim, residual=leaves[2], keep=keep, inplace=inplace
    )
    assert out.dtype == result
    assert (out is first) == inplace
    value = row.value(TORCH, z)
    if row.exact:
        assert_same(out.detach(), value.to(result))
    assert_within(out, value, tolerance(value, result, z.abs().clamp(max=1)), "output")

    grad = torch.randn(x.shape).to(out) if grad is None else grad
    before = grad.clone()
    present = [leaf for leaf in leaves if leaf is not None]
    grads = dict(zip(present, torch.autograd.grad(out, present, grad), strict=True))
    assert_same(grad, before)

    incoming = grad.cpu().double()
    exact = incoming * row.derivative(TORCH, z)
    for name, leaf in (("x", leaves[0]), ("residual", leaves[2])):
        if leaf is not None:
            assert grads[leaf].dtype == leaf.dtype
            # A gradient is as good as the least precise tensor that it passed through.
            bound = torch.maximum(
                *(tolerance(exact, t, incoming.abs()) for t in (leaf.dtype, result))
            )
            assert_within(grads[leaf], exact, bound, f"gradient of {name}")
    if bias is not None:
        assert grads[leaves[1]].dtype == bias.dtype
        summed = torch.promote_types(result, torch.float32)
        terms = SUM_ROUNDINGS * torch.finfo(summed).eps * exact.abs()
        if row.smooth:  # terms are not rounded to a 16-bit type, but their approximation is shorter
            terms = terms + tolerance(
                exact if summed == result else 0 * exact, result, incoming.abs()
            )
        total, bound = (t.sum_to_size(laid.shape).reshape(bias.shape) for t in (exact, terms))
        bound = bound + tolerance(total, bias.dtype, 0 * total)
        assert_within(grads[leaves[1]], total, bound, "gradient of bias")
    return out


def launches(function):
    """The names of the loops that `function` runs, in order, and of the stock ops that it calls."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    names = [event.name for event in sorted(profile.events(), key=lambda e: e.time_range.start)]
    loops = ("flat", "rows", "planes", "strided", "sum")
    ours = [name.removeprefix("torchops::") for name in names]
    return [name for name in ours if name in loops], {n for n in names if n.startswith("aten::")}
