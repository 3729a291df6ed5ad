"""Numbers in a formula are never stale, and cost a kernel only where they must."""

import functools
import math
from math import exp

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import torchops
from tests.support.bounds import assert_same
from tests.support.published_formulas import check_formula, samples, snake
from torchops._elementwise import formula

LIMIT = 7.0


@pytest.fixture
def programs(monkeypatch):
    """The distinct kernels that have been asked for."""
    seen, load = set(), formula.Formula._load

    def spy(self, program, *loop):
        address = load(self, program, *loop)
        seen.add(address)
        return address

    monkeypatch.setattr(formula.Formula, "_load", spy)
    return seen


def arithmetic(x, a):
    y = x.clone()
    y += a
    y *= a
    y -= a
    y /= a
    return (
        (a + x) * (a - x) + (x - a) * a + a * x / a + a / (x * x + 1) + y
        + torch.add(x, x, alpha=a) + torch.sub(x, x * x, alpha=a) + torch.rsub(x, a)
        + torch.subtract(x, a) + torch.multiply(x, a) + torch.divide(x, a) + x.true_divide(a)
        + x % a + x.remainder(a) + x.fmod(a) + x.detach() // a + x.detach().floor_divide(a)
        + torch.addcmul(x, x, x, value=a) + torch.addcdiv(x, x, x * x + 1, value=a)
        + x.abs() ** a + a**x + torch.lerp(x, x * x, a) + x * (2**a - 1) / -a
    )  # fmt: skip


def choices(x, a):
    tests = (x > a, x >= a, a > x, x <= a, x == a, x != a, x.greater(a), x.less(a))
    return (
        x * sum(tests) + torch.where(x > 0, x, a) + x.masked_fill(x < 0, a)
        + x.clamp(-a, a) + x.clip(max=a) + x.clamp_min(a) + x.clamp_max(a)
        + x * torch.full_like(x, a) + x * x.new_full((), a) + x * torch.full((), a, dtype=x.dtype)
        + F.leaky_relu(x, a) + F.elu(x, a) + F.hardtanh(x, -a, a) + F.softplus(x, a, 3 * a)
        + F.threshold(x, a, -a) + F.hardshrink(x, a) + F.softshrink(x, a)
    )  # fmt: skip


@pytest.mark.parametrize("fn", [arithmetic, choices])
def test_number_arguments_are_run_time_values(device, programs, fn):
    op, (x,) = torchops.elementwise(fn), samples([(500,)], device, torch.float64)
    for a in (1.0, 0.3, 2.0, 0.5, 3.0):
        check_formula(fn, x, op=op, a=a)
    assert len(programs) == 2


def test_new_shapes_compile_nothing(device, programs):
    op = torchops.elementwise(snake)
    for shape in ((2, 3, 2048), (1, 7, 4096), (5, 2, 3, 8192)):
        x, alpha = samples([shape, (shape[-2], 1)], device)
        op(x, alpha).sum().backward()
    assert len(programs) == 2


def test_defaults_keywords_and_constants(programs):
    @torchops.elementwise
    def clip(x, limit=7.0, *, lower=False):
        return x.clamp(min=-limit) if lower else x.clamp(max=limit)

    x = torch.tensor([-9.0, 5, 9])
    assert_same(clip(x), [-9, 5, 7])
    assert_same(clip(x, 3.0), [-9, 3, 3])
    assert_same(clip(limit=np.float32(4), x=x), [-9, 4, 4])
    assert_same(clip(x, 2), [-9, 2, 2])
    assert_same(clip(x, math.inf), x)
    assert_same(clip(x, math.nan), [math.nan] * 3)
    assert len(programs) == 1
    assert_same(clip(x, lower=True), [-7, 5, 9])


def test_a_number_that_python_needs_is_specialised_on(programs):
    def fn(x, a, terms):
        for _ in range(terms if isinstance(a, float) else 0):
            x = x * (float(a) if a > 0 else 1 / a if a else np.cos(a))
        return x

    op, x = torchops.elementwise(fn), torch.randn(9)
    for a, terms in ((4.0, 1), (-2.0, 1), (9.0, 1), (-4.0, 1), (0.0, 1), (4.0, 2), (4.0, 1)):
        assert_same(op(x, a, terms), fn(x, a, terms))
    assert len(programs) == 4  # the cosine is a run-time value, as the reciprocal is


def test_numbers_that_pytorch_computes_with_are_not_stale():
    def fn(x, a):
        return F.celu(x, a) + F.leaky_relu(x * 2, a, inplace=True) + (x > 0) * torch.tensor(a)

    op, (x,) = torchops.elementwise(fn), samples([(50,)])
    for a in (0.5, 2.0):
        check_formula(fn, x, op=op, a=a)


def test_an_error_that_the_formula_catches_holds_for_that_number_alone():
    def fn(x, a):
        try:
            return x * (1 / a)
        except ZeroDivisionError:
            return x * -1.0

    x = torch.ones(2)
    for order in ((0.0, 4.0), (4.0, 0.0)):
        op = torchops.elementwise(fn)
        for a in order:
            assert_same(op(x, a), fn(x, a))


def test_what_takes_only_a_real_number_gets_one():
    def fn(x, a, n):
        return F.hardtanh(x, 2.0, a) * divmod(a, 2)[0] + ~n

    op, x = torchops.elementwise(fn), torch.tensor([1.0, 9])
    for a, n in ((2.0, 1), (5.0, 1), (5.0, 2)):
        assert_same(op(x, a, n), fn(x, a, n))


def test_zero_and_the_largest_number():
    op = torchops.elementwise(lambda x, a, b: x.masked_fill(x > 0, a).clamp(max=b) + 0.0)
    x = torch.tensor([-1.0, 1], dtype=torch.float16)
    assert_same(op(x, 0.0, 65504.0), [-1, 0])
    assert_same(op(x, 5.0, 3.0), [-1, 3])


def test_an_integer_does_not_change_the_dtype():
    def fn(x, n):
        return x * ((x > 0) * n)

    x = torch.randn(9).bfloat16()
    for n in (3, 3.0):
        assert_same(torchops.elementwise(fn)(x, n), fn(x, n))


def test_more_numbers_than_a_kernel_takes():
    def fn(x, a):
        return sum(x * (a + i) for i in range(20))

    op, x = torchops.elementwise(fn), torch.randn(9)
    for a in (0.5, 1.5):
        assert_same(op(x, a), fn(x, a))


def cap(x):
    return x.clamp(max=LIMIT)


def test_globals_and_closures_are_checked_on_each_call(monkeypatch):
    scale = 1.0

    @torchops.elementwise
    def fn(x):
        return sum(cap(x) * scale for _ in range(1))

    x = torch.tensor([1.0, 9])
    assert_same(fn(x), [1, 7])
    monkeypatch.setitem(globals(), "LIMIT", 3.0)
    assert_same(fn(x), [1, 3])
    scale = 2.0
    assert_same(fn(x), [2, 6])
    monkeypatch.setitem(globals(), "cap", functools.partial(torch.clamp, max=3.0))
    assert_same(fn(x), [2, 6])
    assert len(fn._by_snapshot) == 4


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_backward_sees_the_numbers_of_its_forward(monkeypatch, create_graph):
    op = torchops.elementwise(lambda x, a: cap(x) * a)
    x = torch.tensor([5.0, 9], requires_grad=True)
    first = op(x, 2.0)
    monkeypatch.setitem(globals(), "LIMIT", 3.0)
    op(x, 4.0)
    assert_same(torch.autograd.grad(first.sum(), x, create_graph=create_graph)[0], [2, 0])


def sampler_step(x, noise, a):
    scale = math.sqrt(a) * exp(-a) + np.log1p(a) + math.floor(a * 4) + math.atan2(a, 2)
    return x * scale + (noise if math.isfinite(a) else 0) * math.sqrt(1 - a)


def test_functions_of_math_leave_a_number_a_run_time_value(programs, recwarn):
    op, (x, noise) = torchops.elementwise(sampler_step), torch.randn(2, 9)
    for step in range(100):
        torch.testing.assert_close(op(x, noise, step / 100), sampler_step(x, noise, step / 100))
    assert (len(programs), op._traces, len(recwarn)) == (1, 1, 0)
    with pytest.raises(ValueError, match=r"math domain error|nonnegative"):
        op(x, noise, 2.0)


def test_a_number_whose_value_is_needed_brings_an_early_warning():
    op = torchops.elementwise(lambda x, steady, a: x * steady * min(float(a), 1))
    for i in range(5):
        op(torch.ones(2), 1.0, 2.0 + i)
    with pytest.warns(UserWarning, match=r"each value of `a`,.*Pass a 0-d tensor.*\n.*\n.*float"):
        op(torch.ones(2), 1.0, 9.0)


def test_a_constant_that_keeps_changing_brings_a_warning():
    op = torchops.elementwise(lambda x, pair: x * min(pair))
    with pytest.warns(UserWarning, match="traced 64 times"):
        [op(torch.ones(2), (1.0, 2.0 + i)) for i in range(64)]
