"""The error bounds of docs/reference.md, and a check of one whole call against them."""

import torch

import torchops
from tests.support.catalogue import TORCH

# "A few roundings" of the sum of the terms' sizes.
SUM_ROUNDINGS = 4


def tolerance(exact, dtype, scale):
    """max(k·eps·|exact|, c·eps·scale, tiny)"""
    info = torch.finfo(dtype)
    k, c = (1, 1 / 256) if info.bits == 16 else (8, 4)
    tiny = 2.0**-24 if dtype == torch.float16 else info.tiny
    return torch.maximum(k * info.eps * exact.abs(), c * info.eps * scale).clamp(min=tiny)


def assert_within(actual, exact, bound, what):
    """Where `exact` is NaN or overflows the dtype, `actual` must do the same."""
    assert actual.shape == exact.shape, what
    rounded = exact.to(actual.dtype).double()
    actual = actual.detach().cpu().double()
    close = ((actual - exact).abs() <= bound) & exact.isfinite()
    wrong = ~(close | (rounded.isinf() & (actual == rounded)) | (exact.isnan() & actual.isnan()))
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
    """`values` as a view with these axes in memory, slowest first, among NaNs or ones."""
    rank = values.dim()
    strides, span = [0] * rank, 1
    for axis in reversed(permutation or range(rank)):
        strides[axis] = span * (steps[axis] if steps else 1)
        span = strides[axis] * max(values.size(axis), 1) + (pads[axis] if pads else 0)
    filler = torch.nan if values.is_floating_point() else 1
    storage = torch.full((offset + span,), filler, dtype=values.dtype, device=device)
    return storage.as_strided(values.shape, strides, offset).copy_(values)


class _AsIntermediate(torch.autograd.Function):
    """`view`, with its layout, as a non-leaf whose gradient goes to `leaf`."""

    @staticmethod
    def forward(ctx, leaf, view):
        return view[0].detach()

    @staticmethod
    def backward(ctx, grad):
        return grad, None


def _laid(side, dim, rank):
    return side if dim is None else side.reshape(side.numel(), *[1] * (rank - 1 - dim % rank))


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
    """Runs bias_act, or gated if there is an `up`, forward and backward, and holds each result to
    its bound. Returns the output."""
    params = row.params if params is None else params
    other = residual if up is None else up
    result = x.dtype if other is None else torch.promote_types(x.dtype, other.dtype)
    compute = torch.promote_types(result, torch.float32)
    result = x.dtype if inplace else result

    # The bounds apply at the argument that the function is given, which is summed in `compute`.
    z = x.cpu().to(compute, copy=True)
    if bias is not None:
        z = z + _laid(bias, dim, x.dim()).cpu().to(compute)
    if residual is not None:
        z = z + residual.cpu().to(compute)
    z = z.double()
    # One value for each element, so that autograd gives each element's term of the gradient.
    spread = [
        _laid(p, dim, x.dim()).cpu().to(compute).double().expand(x.shape).detach().requires_grad_()
        if torch.is_tensor(p)
        else p
        for p in params
    ]
    factor = 1 if up is None else up.cpu().double()

    given = {"x": x, "bias": bias, "other": other, **dict(enumerate(params))}
    leaves = {k: t.detach().requires_grad_() for k, t in given.items() if torch.is_tensor(t)}
    first = _AsIntermediate.apply(leaves["x"], [x]) if inplace else leaves["x"]
    params = tuple(leaves.get(i, p) for i, p in enumerate(params))
    if up is None:
        options = {"residual": leaves.get("other"), "keep": keep, "inplace": inplace}
        out = torchops.bias_act(first, leaves.get("bias"), row.act, params, dim, **options)
    else:
        out = torchops.gated(first, leaves["other"], row.act, params)
    assert out.dtype == result
    assert (out is first) == inplace
    formula = row.value(TORCH, z, *spread)
    value, size = formula.detach(), z.abs().clamp(max=1)
    if row.exact and up is None:
        assert_same(out.detach(), value.to(result))
    assert_within(
        out, value * factor, tolerance(value * factor, result, size * abs(factor)), "output"
    )

    grad = torch.randn(x.shape).to(out) if grad is None else grad
    before = grad.clone()
    grads = dict(zip(leaves, torch.autograd.grad(out, [*leaves.values()], grad), strict=True))
    assert_same(grad, before)

    def check_full(name, exact, scale):
        # A gradient is as good as the least precise tensor that it passed through.
        bounds = (tolerance(exact, dtype, scale) for dtype in (leaves[name].dtype, result))
        assert_within(grads[name], exact, torch.maximum(*bounds), f"gradient of {name}")

    def check_summed(name, exact, scale):
        summed, side = torch.promote_types(result, torch.float32), leaves[name]
        terms = SUM_ROUNDINGS * torch.finfo(summed).eps * exact.abs()
        if row.smooth:  # terms are not rounded to a 16-bit type, but their approximation is shorter
            terms = terms + tolerance(exact if summed == result else 0 * exact, result, scale)
        shape = _laid(side, dim, x.dim()).shape
        total, bound = (t.sum_to_size(shape).reshape(side.shape) for t in (exact, terms))
        bound = bound + tolerance(total, side.dtype, 0 * total)
        assert_within(grads[name], total, bound, f"gradient of {name}")

    incoming = grad.cpu().double() * factor
    exact = incoming * row.derivative(TORCH, z, *spread).detach()
    if row.from_output and up is None:
        exact = incoming * row.from_output(out.detach().cpu().double())
    scale = incoming.abs()
    if row.amplifies:  # in units of the bound's c = 4
        scale = scale * (1 + row.amplifies(z, *spread).detach() / 4)
    for name, leaf in leaves.items():
        assert grads[name].dtype == leaf.dtype
        if name == "bias":
            check_summed(name, exact, scale)
        elif name == "other" and up is not None:
            check_full(name, grad.cpu().double() * value, grad.cpu().double().abs() * size)
        elif name in ("x", "other"):
            check_full(name, exact, scale)
        else:
            terms = torch.zeros_like(z)
            if formula.requires_grad:
                options = {"retain_graph": True, "materialize_grads": True}
                (terms,) = torch.autograd.grad(formula, spread[name], incoming, **options)
            check_summed(name, terms, scale * (1 + z * z))  # some are a difference of such squares
    return out


def check_binary(op, x, y):
    """The same for `binary`."""
    leaves = [t.detach().requires_grad_() for t in (x, y)]
    out = torchops.binary(*leaves, op)
    assert out.dtype == torch.result_type(x, y)
    compute = torch.promote_types(out.dtype, torch.float32)
    wide = [
        t.cpu().to(compute).double().expand(out.shape).detach().requires_grad_() for t in (x, y)
    ]
    exact = getattr(torch, op)(*wide)
    assert_within(out, exact.detach(), tolerance(exact.detach(), out.dtype, 0 * exact), "output")

    grad = torch.randn(out.shape).to(out)
    terms = torch.autograd.grad(exact, wide, grad.cpu().double())
    for actual, leaf, term in zip(
        torch.autograd.grad(out, leaves, grad), leaves, terms, strict=True
    ):
        assert actual.dtype == leaf.dtype
        total, size = (t.sum_to_size(leaf.shape) for t in (term, term.abs()))
        bound = (SUM_ROUNDINGS + 8) * torch.finfo(compute).eps * size  # each term has its own error
        assert_within(actual, total, bound + tolerance(total, leaf.dtype, 0 * total), "gradient")


def held_by(function):
    held = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: held.append(t) or t.detach(), lambda t: t
    ):
        out = function()
    return out, held


def launches(function):
    """The names of the loops that `function` runs, in order, and of the stock ops that it calls."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    names = [event.name for event in sorted(profile.events(), key=lambda e: e.time_range.start)]
    loops = ("flat", "rows", "planes", "strided", "sum")
    ours = [name.removeprefix("torchops::") for name in names]
    return [name for name in ours if name in loops], {n for n in names if n.startswith("aten::")}
