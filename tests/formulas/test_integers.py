"""Bool and integer tensors in formulas. Their arithmetic has PyTorch's bits."""

import pytest
import torch
import torch.nn.functional as F

import torchops
from tests.support.observing import fused_ops, saved_by
from tests.support.published_formulas import assert_matches, focal_loss

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]

OPERATIONS = (
    lambda a, b: a + b,
    lambda a, b: torch.sub(a, b, alpha=3) - (5 - a),
    lambda a, b: a * b + torch.addcmul(a, a, b, value=2),
    lambda a, b: -a + a.abs() * a.sign(),
    lambda a, b: a // nonzero(b),
    lambda a, b: torch.div(a, nonzero(b), rounding_mode="trunc"),
    lambda a, b: a % nonzero(b),
    lambda a, b: a.fmod(nonzero(b)),
    lambda a, b: a // 7 + a % 3,
    lambda a, b: (a & b) + (a | 5) * (~a ^ b),
    lambda a, b: a << b,
    lambda a, b: a >> b,
    lambda a, b: (a << 3) ^ (a >> 2),
    lambda a, b: a**3 + a.square() + a**0,
    lambda a, b: a**b,
    lambda a, b: a.maximum(b) - a.minimum(b) + a.clamp(2, 100) + F.relu(a),
    lambda a, b: torch.where(a > b, a, 7) + a.masked_fill(b == 1, 9),
    lambda a, b: ((a < b) + 2 * (a <= b) + 4 * (a == b) + 8 * (a >= 1) + 16 * (a != b)).to(a),
    lambda a, b: (a.logical_and(b) | a.logical_not()).to(a) + a.bool() * b.floor(),
    lambda a, b: a.to(torch.int8).to(a) + (a.long() * 2**40 + 1).to(a),
    lambda a, b: torch.heaviside(a, b) + torch.full_like(a, 3),
)


def nonzero(b):
    """Nor -1, since PyTorch's own CPU kernels trap on the lowest integer over that."""
    return torch.where((b == 0) | (b + 1 == 0), 3, b)


def everything(which, a, b):
    result = torch.zeros_like(a)
    for i, operation in enumerate(OPERATIONS):
        result = torch.where(which == i, operation(a, b), result)
    return result


def edges(dtype):
    info = torch.iinfo(dtype)
    values = [0, 1, 2, 3, 7, 8, 31, 63, 64, 100, info.max // 3, info.max - 1, info.max]
    values += [-1, -2, -7, -100, info.min + 1, info.min] if info.min else []
    return torch.tensor(values, dtype=dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_each_operation_at_the_edges_of_each_dtype(device, dtype):
    a, b = torch.cartesian_prod(edges(dtype), edges(dtype)).unbind(1)
    which = torch.arange(len(OPERATIONS))[:, None]
    found = torchops.elementwise(everything)(*(x.to(device) for x in (which, a, b))).cpu()
    for i, operation in enumerate(OPERATIONS):
        assert torch.equal(found[i], operation(a, b)), f"operation {i}"


def test_the_lowest_integer_over_minus_one_wraps(device):
    a = torch.tensor([-(2**63), 5], device=device)
    quotient, rest = torchops.elementwise(lambda a, b: (a // b, a % b))(a, a * 0 - 1)
    assert (quotient.tolist(), rest.tolist()) == ([-(2**63), -5], [0, 0])


@pytest.mark.parametrize("size", [3, 64, 200_001])
def test_a_cpu_raises_for_a_division_by_zero_and_for_no_other(size):
    op, a = torchops.elementwise(lambda a, b: a // b), torch.arange(1, size + 1)
    assert torch.equal(op(a * 3, a), a * 0 + 3)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        op(a, a - size)


def mixed(x, mask, small, large):
    level = (x * 4).floor().to(torch.int16) + small
    return torch.where(mask, x, large) * small, mask ^ (large > 2**62), level, large + mask


LAYOUTS = {
    "flat": lambda make: [make(5, 1027) for _ in range(4)],
    "rows": lambda make: [make(70, 264), make(264), make(70, 264), make(264)],
    "planes": lambda make: [make(3, 5, 8200), make(3, 5, 8200), make(5, 1), make(3, 1, 1)],
    "strided": lambda make: [make(33, 50), make(50, 33).t(), make(33, 100)[:, ::2], make(33, 1)],
    "unaligned": lambda make: [make(9, 515)[:, i : i + 511] for i in (0, 1, 2, 3)],
}


@pytest.mark.slow
@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_integers_beside_floats_in_every_loop(device, layout, dtype):
    draws = iter([
        lambda shape: torch.randint(-40, 40, shape).to(dtype) / 8,
        lambda shape: torch.rand(shape) < 0.5,
        lambda shape: torch.randint(-2, 3, shape, dtype=torch.int8).sign(),
        lambda shape: torch.randint(-(2**63), 2**63 - 1, shape),
    ])  # fmt: skip
    inputs = LAYOUTS[layout](lambda *shape: next(draws)(shape).to(device))
    for found, wanted in zip(torchops.elementwise(mixed)(*inputs), mixed(*inputs), strict=True):
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_masked_focal_loss(device, dtype):
    logits = (3 * torch.randn(37, 81)).to(device, dtype).requires_grad_()
    target = torch.randint(2, (37, 81), device=device)
    for mask in (torch.rand(37, 81) < 0.8, torch.rand(37, 1) < 0.8):
        assert_matches(focal_loss, logits, target, mask.to(device))


def test_a_backward_reads_wide_labels_as_the_forward_narrowed_them(device):
    def fn(x, labels):
        return (x * labels.to(x.dtype) * (labels >= 0)).sigmoid()

    op, x = torchops.elementwise(fn), torch.randn(5, 300).to(device, torch.bfloat16)
    x.requires_grad_()
    for shape, narrow in (((5, 300), [torch.bool, torch.bfloat16]), ((5, 1), [])):
        labels = torch.randint(-2, 3, shape, device=device)
        y, saved = saved_by(lambda labels=labels: op(x, labels))
        assert sorted(each.itemsize for each in saved[2:]) == [each.itemsize for each in narrow]
        (expected,) = torch.autograd.grad(fn(x, labels).sum(), x)
        for create_graph in (False, True):
            (found,) = torch.autograd.grad(y.sum(), x, retain_graph=True, create_graph=create_graph)
            torch.testing.assert_close(found, expected, rtol=0.02, atol=0.005)


def test_an_integer_result_has_no_gradient_and_a_differentiable_backward_works(device):
    def quantise(x, step, keep):
        level = (x / step).round().clamp(-8, 7).to(torch.int8)
        return level, (x * step).sin() * level * keep, x > 0

    x, step = (torch.rand(s, dtype=torch.float64, device=device) + 0.3 for s in ((4, 3), (3,)))
    keep, op = torch.arange(3, device=device) > 0, torchops.elementwise(quantise)
    leaves = (x.requires_grad_(), step.requires_grad_())
    assert [y.requires_grad for y in op(*leaves, keep)] == [False, True, False]
    assert torch.autograd.gradgradcheck(lambda *leaves: op(*leaves, keep)[1], leaves)


def test_a_write_computes_in_the_wider_dtype(device):
    def fn(a, b, count):
        a //= b
        count += a > 0

    a = torch.tensor([100, -100, 7], dtype=torch.int8, device=device)
    b, count = torch.tensor([258, 3, 2], device=device), torch.full((3,), 2**60, device=device)
    assert fused_ops(torchops.elementwise(fn), a, b, count) == ["elementwise(fn)"]
    assert (a.tolist(), (count - 2**60).tolist()) == ([0, -34, 3], [0, 0, 1])


def test_a_number_that_becomes_an_integer_keeps_its_digits(device):
    op = torchops.elementwise(lambda t, n: t.masked_fill(t > 0, n) + (t == n))
    t = torch.tensor([0, 5], device=device)
    for n in (2**24 + 1, 2.0**24 + 1, 2**60 + 1):
        assert op(t, n).tolist() == [0, int(n)]


def test_a_0_d_float64_is_compared_and_cast_in_full(device):
    times = torch.tensor([1700000001, 1700000002], device=device)
    limit = torch.tensor(1700000001.5, dtype=torch.float64, device=device)
    assert torchops.elementwise(lambda t, a: t > a)(times, limit).tolist() == [False, True]
    assert torchops.elementwise(lambda t, a: t - a.long())(times, limit).tolist() == [0, 1]


def test_a_computed_number_may_be_an_int_in_one_call_and_a_float_in_another():
    op, t = torchops.elementwise(lambda t, k: t * 2**k), torch.tensor([2**40 + 1])
    for k in (-1, 2, -2):
        torch.testing.assert_close(op(t, k), t * 2**k, rtol=0, atol=0)


def test_other_dtypes_are_refused_by_name():
    op = torchops.elementwise(lambda x, codes: x + codes)
    for dtype in (torch.complex64, torch.uint16, torch.float8_e5m2):
        with pytest.raises(RuntimeError, match=f"`codes` is {dtype}.*Cast it before the call"):
            op(torch.ones(2), torch.zeros(2, dtype=dtype))
