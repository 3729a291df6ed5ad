"""Each operation that a formula may contain, against PyTorch's own in float64."""

import math
import random
import types

import pytest
import torch
import torch.nn.functional as F

import torchops
from tests.support.bounds import assert_same, assert_within, tolerance
from tests.support.catalogue import FIRST
from tests.support.formula_operations import GROUPS, OPERATIONS, selector
from tests.support.observing import fused_ops
from tests.support.published_formulas import assert_matches, check_formula

# The kinks of all the operations, and some ordinary numbers. Each is exact in bfloat16.
POINTS = [-6, -3, -2.5, -1, -0.5, -0.3125, 0, 0.09375, 0.5, 0.71875, 1, 1.5, 2, 3, 4.75, 6, 24]


def with_gradients(function, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = function(*inputs)
    return out.detach(), *torch.autograd.grad(
        out, inputs, torch.ones_like(out), materialize_grads=True
    )


def oracle(name, x, y, result):
    """In float64. A sigmoid or a tanh is differentiated from `result`, as that was stored."""
    value, by_x, by_y = with_gradients(OPERATIONS[name], x, y)
    if name in ("sigmoid", "tanh") and result.itemsize == 2:
        by_x = FIRST[name].from_output(result.cpu().double())
    return value, by_x, by_y


def run_together(functions, x, y, device, dtype):
    """For each function: its value, and its gradients in x and y."""
    which = torch.arange(len(functions)).to(device, dtype)[:, None]
    op = torchops.elementwise(selector(tuple(functions)))
    operands = (t.to(device, dtype).repeat(len(functions), 1) for t in (x, y))
    return zip(*with_gradients(lambda x, y: op(which, x, y), *operands), strict=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("names", GROUPS, ids=lambda names: f"{names[0]} to {names[-1]}")
def test_values_and_gradients_at_kinks_and_elsewhere(device, names, dtype):
    points = torch.tensor([*POINTS, math.nan], dtype=torch.float64)
    x, y = torch.cartesian_prod(points, points).unbind(1)
    functions = [OPERATIONS[name] for name in names]
    results = run_together(functions, x, y, device, dtype)
    for name, found in zip(names, results, strict=True):
        exact = oracle(name, x, y, found[0])
        for part, actual, wanted in zip(("value", "d/dx", "d/dy"), found, exact, strict=True):
            actual, wanted = actual.cpu().double(), wanted.to(dtype).double()
            if part != "value":  # at a NaN, PyTorch's own kernels disagree with one another
                actual, wanted = (t[~(x + y).isnan()] for t in (actual, wanted))
            eps = torch.finfo(dtype).eps * (1 if dtype.itemsize == 2 else 32)
            if name == "hardsigmoid":  # PyTorch's float64 kernel has 1/6 as a float32
                eps = max(eps, torch.finfo(torch.float32).eps)
            torch.testing.assert_close(
                actual, wanted, rtol=eps, atol=min(eps, 1e-5), equal_nan=True,
                msg=lambda text, what=f"{name}, {part}": f"{what}: {text}",
            )  # fmt: skip


# Those that csrc/math/elementary.h computes itself.
OWN = ["exp", "expm1", "log1p", "tanh", "sigmoid", "sin", "cos", "erf"]


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_own_maths_meets_the_bound_over_the_whole_range(device, dtype):
    if dtype.itemsize == 2:
        x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    else:
        anything = torch.randint(-(2**31), 2**31, (100_000,), dtype=torch.int32).view(dtype)
        near_zeros = torch.arange(-70_000, 70_000) * (math.pi / 2)
        dense = (torch.linspace(-end, end, 100_001) for end in (2, 110))
        x = torch.cat([anything, near_zeros, *dense, torch.tensor([math.inf, -math.inf])])
    x = x.double()
    functions = [OPERATIONS[name] for name in OWN]
    results = run_together(functions, x, x, device, dtype)
    for name, found in zip(OWN, results, strict=True):
        exact = oracle(name, x, x, found[0])
        for actual, wanted, scale in zip(
            found, exact, (x.abs().clamp(max=1), 1 + 0 * x), strict=False
        ):
            fits = wanted.to(dtype).isfinite()
            assert_same(actual.cpu()[~fits], wanted.to(dtype)[~fits])
            bound = tolerance(wanted, dtype, scale.nan_to_num(1))
            assert_within(actual.cpu()[fits], wanted[fits], bound[fits], name)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_arithmetic_and_casts_round_exactly_as_eager(device, dtype):
    def formula(x, y):
        rounded = x.bfloat16().to(x.dtype) - (x * 3).half().to(x.dtype)
        return (x * y + x) / y, rounded, (x / y).round(), (x * y).float().to(x.dtype)

    x, y = torch.randn(2, 5000, dtype=dtype, device=device)
    for actual, expected in zip(torchops.elementwise(formula)(x, y), formula(x, y), strict=True):
        assert_same(actual, expected)


def test_float32_steps_round_as_in_eager_beside_integers_and_float64(device):
    def formula(x, step):
        level = (x / step.abs()).floor().int() + 1
        inside = torch.where(x <= 0.1, x, (x * 10).long() % 2)
        return level.clamp(-8, 7) * x, inside, torch.ones_like(x).copysign(x.int())

    op, step = torchops.elementwise(formula), torch.tensor(0.1, dtype=torch.float64, device=device)
    for x in (torch.arange(-100.0, 100) * 0.05, torch.tensor([0.7])):
        x = x.to(device).requires_grad_()
        for actual, expected in zip(op(x, step), formula(x, step), strict=True):
            assert_same(actual.detach(), expected.detach())
        assert_same(*(torch.autograd.grad(f(x, step)[1].sum(), x)[0] for f in (op, formula)))


def test_a_0_d_float64_operand_is_rounded_whatever_the_shape(device):
    op = torchops.elementwise(lambda x, step: (x / step).floor())
    step = torch.tensor(0.1, dtype=torch.float64, device=device)
    for size in (1, 2):
        assert_same(op(torch.full((size,), 0.7, device=device), step), [7] * size)


def test_guards_see_an_overflow_of_float16(device):
    def formula(x):
        y = x.exp()
        return y.nan_to_num(), torch.where(y.isfinite(), y, 0), x * y.isinf()

    x = torch.tensor([0, 12, math.nan], dtype=torch.float16, device=device)
    for actual, expected in zip(torchops.elementwise(formula)(x), formula(x), strict=True):
        assert_same(actual, expected)


def test_a_16_bit_division_is_right_for_any_divisor(device):
    y = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).to(device)
    x = (y * 0.75)[None].repeat(2, 1)
    exact = (x.double() / y.double()).cpu()
    result = torchops.elementwise(lambda x, y: x / y)(x, y).cpu()
    assert torch.equal(result.isnan(), exact.isnan())
    torch.testing.assert_close(result.double(), exact, rtol=2**-8, atol=0, equal_nan=True)


# Each keeps moderate arguments moderate, and has no jump that a rounding could cross.
BRANCHES = [
    lambda a, b: a + b,
    lambda a, b: a - 0.5 * b,
    lambda a, b: a * torch.tanh(b),
    lambda a, b: a / (1 + b * b),
    lambda a, b: torch.sin(a) * b,
    lambda a, b: torch.cos(a + b),
    lambda a, b: torch.exp(-a * a) + b,
    lambda a, b: torch.log1p(a**2) - b,
    lambda a, b: torch.sqrt(a * a + 1) * torch.sigmoid(b),
    lambda a, b: F.gelu(a) + F.silu(b),
    lambda a, b: F.softplus(a) - torch.erf(b),
    lambda a, b: F.elu(a) * b.detach().cos(),
    lambda a, b: torch.where(a > 0, a * a, 0) / (2 + b.atan()),
    lambda a, b: F.mse_loss(a.tanh() + 0 * b, b.sin() + 0 * a, reduction="none"),
    lambda a, b: F.soft_margin_loss(a + b, torch.ones_like(a + b), reduction="none"),
    lambda a, b: (2 + a.tanh()).lgamma() + (2 + b.detach().sin()).digamma(),
    lambda a, b: (0.8 * a.tanh()).erfinv() * b,
]


# Each takes three tensors and a number.
LEAVES = [lambda x, y, z, k: x, lambda x, y, z, k: y * k, lambda x, y, z, k: z]
# Each takes a tensor of two parts, a smaller one, integers and a mask.
OTHER_LEAVES = [
    lambda x, y, n, mask: x.chunk(2, -1)[0],
    lambda x, y, n, mask: x[..., 1::2],
    lambda x, y, n, mask: y.unbind(1)[1].unsqueeze(1),
    lambda x, y, n, mask: y[0, 0].masked_fill(mask, 0.5),
    lambda x, y, n, mask: ((n * 3 + mask) % 5).to(x.dtype) - 2,
    lambda x, y, n, mask: torch.where(n[:, :1] & 1 == 0, x[..., ::2], mask),
]


def random_tree(generator, depth, leaves=LEAVES):
    if depth == 0:
        return generator.choice(leaves)
    branch = generator.choice(BRANCHES)
    left = random_tree(generator, depth - 1, leaves)
    right = random_tree(generator, generator.randrange(depth), leaves)
    return lambda a, b, c, d: branch(left(a, b, c, d), right(a, b, c, d))


DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.float16]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_expression_trees(device, seed):
    generator = random.Random(seed)
    tree, dtype = random_tree(generator, 4), DTYPES[seed % 4]
    shape = (5, 37, generator.choice([7, 264, 1500]))
    shapes = [shape, *([generator.choice([1, n]) for n in shape] for _ in range(2))]
    inputs = [torch.randn(s).to(device, dtype).requires_grad_() for s in shapes]
    check_formula(lambda x, y, z, k: x + tree(x, y, z, k), *inputs, k=0.75)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(9))
def test_random_trees_of_views_integers_and_masks(device, seed):
    """Each is differentiated, and then added to a list of destinations by a method."""
    generator = random.Random(seed)
    tree, dtype = random_tree(generator, 4, OTHER_LEAVES), DTYPES[seed % 2 * 2]
    width = generator.choice([7, 264, 1500])
    x, y = (torch.randn(5, n, m).to(device, dtype) for n, m in ((37, 2 * width), (3, width)))
    integers = generator.choice([torch.uint8, torch.int16, torch.int32, torch.int64])
    n = torch.randint(100, (5, 37, generator.choice([1, width])), dtype=integers).to(device)
    mask = (torch.rand(generator.choice([1, 37]), width) < 0.5).to(device)

    def fn(x, y, n, mask):
        return x[..., :width] + y[:, :1] + tree(x, y, n, mask)

    expected, *_ = assert_matches(fn, x.requires_grad_(), y.requires_grad_(), n, mask)

    def add_to(self, out, x):
        out += fn(x, self.y, self.n, self.mask)

    owner = types.SimpleNamespace(y=y, n=n, mask=mask)
    outs = [torch.ones_like(expected) for _ in range(2)]
    with torch.no_grad():
        assert fused_ops(torchops.elementwise(add_to).foreach, owner, outs, x)
    torch.testing.assert_close(outs, [expected.detach() + 1] * 2)
