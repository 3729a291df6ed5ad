"""Each function's value and derivative, over all of its domain."""

import math

import pytest
import torch

import torchops
from tests.support.accuracy import finite_inputs, results_and_bounds, value_and_derivative
from tests.support.bounds import assert_same, assert_within, tolerance
from tests.support.catalogue import (
    FUNCTIONS,
    ROWS,
    celu,
    each_dtype,
    each_keep,
    each_kind,
    each_row,
)
from tests.support.layouts import strided_like

pytestmark = pytest.mark.kernels


def as_tensors(row, device, dtype):
    compute = torch.promote_types(dtype, torch.float32)
    return tuple(torch.tensor(p, dtype=compute, device=device) for p in row.params)


def test_the_table_has_every_function():
    assert [row.act for row in FUNCTIONS] == list(torchops.functions())


@each_row
@each_dtype
def test_error_bound(device, row, dtype):
    for params in {row.params: 0, as_tensors(row, device, dtype): 0}:
        results = results_and_bounds(row, dtype, device, params)
        for name, (actual, exact, bound) in zip(("value", "derivative"), results, strict=True):
            assert_within(actual, exact, 0 if row.exact else bound, name)


@each_row
@each_dtype
def test_a_residual_or_a_gate_that_does_nothing_changes_no_result(device, row, dtype):
    """Each has kernels of its own, to which this carries the error bound."""
    x = finite_inputs(dtype).to(device, copy=True).requires_grad_()
    value, derivative = value_and_derivative(row, x)
    nothing, ones = torch.full_like(x, -0.0), torch.ones_like(x)
    outputs = [torchops.bias_act(x, None, row.act, row.params, residual=nothing)]
    if not row.from_output:
        outputs.append(torchops.gated(x, ones, row.act, row.params))
    for out in outputs:
        assert_same(out.detach(), value)
        assert_same(torch.autograd.grad(out, x, ones)[0], derivative)


@pytest.mark.parametrize("row", [row for row in ROWS if row.from_output], ids=repr)
@each_dtype
def test_a_gate_has_the_exact_derivative(device, row, dtype):
    for actual, exact, bound in results_and_bounds(row, dtype, device, gate=True):
        assert_within(actual, exact, bound, "gate")


@each_dtype
def test_celu_with_a_negative_alpha_has_its_own_bound(device, dtype):
    row = celu(-0.75)
    x = finite_inputs(dtype).double()
    info = torch.finfo(torch.promote_types(dtype, torch.float32))
    overflows = x / -0.75 > math.log(info.max)
    for actual, exact, bound in results_and_bounds(row, dtype, device):
        bound = bound + (info.eps * x / 0.75 * exact).abs()
        assert_within(actual, torch.where(overflows, exact * math.inf, exact), bound, "celu")


def ways(row, device, dtype):
    """Each kernel that a function's derivative can come from."""
    yield {"keep": "mask"}
    yield {"keep": "output"}
    if row.params:
        yield {"params": as_tensors(row, device, dtype)}


def assert_like(actual, expected, what):
    """Exactly, if it is zero or not finite."""
    expected = torch.as_tensor(expected, dtype=torch.float64).expand(actual.shape)
    bound = tolerance(expected, actual.dtype, 0 * expected) * (expected != 0)
    assert_within(actual, expected, bound, what)


@each_row
@each_dtype
def test_infinities_give_the_limits(device, row, dtype):
    x = torch.tensor([-math.inf, math.inf], dtype=dtype, device=device)
    for way in ways(row, device, dtype):
        results = torch.stack(value_and_derivative(row, x, **way), 1).flatten()
        for place, (actual, limit) in enumerate(zip(results, row.limits, strict=True)):
            if limit is not None:
                assert_like(actual, limit, f"limit {place} with {way}")


def by_pytorch(row, x):
    """At NaN its vector code and its scalar code disagree. If either gives NaN, that counts."""
    many = torch.full((65,), x, dtype=torch.float64, requires_grad=True)
    out = row.stock(many)
    derivatives = torch.autograd.grad(out.sum(), many)[0]
    return out[-1].item(), math.nan if derivatives.isnan().any() else derivatives[-1].item()


@each_row
@each_dtype
def test_nan_is_treated_as_pytorch_treats_it_in_body_and_tail(device, row, dtype):
    value, derivative = by_pytorch(row, math.nan)
    if row.act in ("relu6", "hardtanh", "hardshrink", "softshrink"):
        derivative = 1.0  # as in the scalar code of torch 2.11. In 2.16 it is 0.
    for count in (33, 65):  # one past a step of AVX2, and of AVX-512
        x = torch.full((count,), math.nan, dtype=dtype, device=device)
        for way in ways(row, device, dtype):
            actual = value_and_derivative(row, x, **way)
            assert_like(actual[0], value, f"value with {way}")
            assert_like(actual[1], derivative, f"derivative with {way}")


@pytest.mark.parametrize("row", [row for row in ROWS if row.kinks], ids=repr)
@each_dtype
def test_derivatives_at_kinks_are_pytorchs(device, row, dtype):
    x = torch.tensor(row.kinks, dtype=dtype, device=device)
    expected = [by_pytorch(row, kink)[1] for kink in x.tolist()]
    for way in ways(row, device, dtype):
        assert_like(value_and_derivative(row, x, **way)[1], expected, way)
        if dtype == torch.float64:
            with torchops.force("reference"):
                assert_like(value_and_derivative(row, x, **way)[1], expected, f"reference, {way}")


@each_dtype
@each_keep
@pytest.mark.parametrize("propagate_nan", [True, False])
def test_relu_backward_selects(device, dtype, keep, propagate_nan):
    nan, inf = math.nan, math.inf
    x = torch.tensor([nan, -1, 0, -2, 2, 3], dtype=dtype, device=device, requires_grad=True)
    out = torchops.relu(x, propagate_nan=propagate_nan, keep=keep)
    out.backward(torch.tensor([5, nan, nan, inf, nan, inf]).to(out))
    assert_same(out.detach(), [nan if propagate_nan else 0, 0, 0, 0, 2, 3])
    assert_same(x.grad, [5 if propagate_nan else 0, 0, 0, 0, nan, inf])


@each_kind
@each_dtype
def test_a_result_does_not_depend_on_position_or_layout(device, row, dtype):
    x = (torch.randn(24, 3, 1100) * 3).to(device, dtype)
    bias = torch.full((1,), 0.3, device=device)
    expected = value_and_derivative(row, x, bias=bias)
    for view, dim in [
        (x, 1),
        (x, 2),
        (strided_like(x, device, offset=1), 1),
        (strided_like(x, device, permutation=[0, 2, 1]), 1),
        (strided_like(x, device, steps=[1, 1, 2]), 0),
        (strided_like(x, device, pads=[0, 0, 3]), 2),
        (x[:1, :1, :5], 2),
    ]:
        corner = tuple(slice(size) for size in view.shape)
        actual = value_and_derivative(row, view, bias=bias.repeat(view.size(dim)), dim=dim)
        assert_same(actual[0], expected[0][corner])
        assert_same(actual[1], expected[1][corner])


@pytest.mark.parametrize("act", ["relu2", "hardswish", "relu6", "hardsigmoid"])
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_flat_part_stops_an_infinite_gradient(device, act, create_graph):
    x = torch.tensor([-5.0], device=device, requires_grad=True)
    root = torchops.activation(x, act).sqrt()
    assert torch.autograd.grad(root, x, create_graph=create_graph)[0] == 0


def test_softplus_with_a_high_threshold_does_not_overflow_on_the_reference_path(device):
    x = torch.tensor(100.0, device=device)
    assert torch.func.grad_and_value(torchops.softplus)(x, 1, 200) == (1, 100)


def test_hardswish_keeps_float64_on_the_reference_path(device):
    x = torch.tensor([-3, 1.5, 3], dtype=torch.float64, device=device)
    out, slopes = torch.func.jvp(torchops.hardswish, (x,), (torch.ones_like(x),))
    assert_same(torch.stack([out, slopes]), [[0, 1.125, 3], [0, 1, 1]])


def test_16_bit_types_are_rounded_once(device):
    # 1 + 2^-11 is a tie that rounds to 1 in float16, and would do so twice.
    one, half_ulp = (torch.full((9,), v, dtype=torch.float16, device=device) for v in (1, 2**-11))
    assert_same(torchops.bias_act(one, half_ulp, "identity", residual=half_ulp), [1 + 2**-10] * 9)


@pytest.mark.parametrize(("dtype", "tie"), [(torch.bfloat16, 0x8000), (torch.float16, 0x1000)])
def test_the_cpu_rounds_to_16_bits_as_a_cast_does(dtype, tie):
    # Every upper half of a float32, NaNs and overflows included, at and around each kind of tie.
    lower = torch.tensor([0, 1, tie - 1, tie, tie + 1, 3 * tie & 0xFFFF, 0xFFFF])
    bias = (torch.arange(2**16)[:, None] << 16 | lower).flatten().int().view(torch.float32)
    assert_same(torchops.add_bias(torch.zeros_like(bias, dtype=dtype), bias), bias.to(dtype))


@each_keep
def test_a_positive_sum_that_rounds_to_zero_keeps_its_gradient(device, keep):
    x = torch.zeros(3, dtype=torch.float16, device=device, requires_grad=True)
    out = torchops.bias_act(x, torch.tensor([1e-9, 0, -1e-9], device=device), keep=keep)
    out.sum().backward()
    assert_same(out.detach(), [0, 0, 0])
    assert_same(x.grad, [1, 0, 0])


@pytest.mark.parametrize(
    ("act", "params", "dtype", "x", "value", "derivative"),
    [
        ("gelu", (), torch.float32, -2.75, -0.00819435, -0.02202753),
        ("gelu_tanh", (), torch.float32, -2.75, -0.00772314, -0.02194892),
        ("gelu_tanh", (), torch.bfloat16, 12, 12, 1),
        ("gelu_tanh", (), torch.bfloat16, -14, 0, 0),
        ("silu", (), torch.float32, -1e4, 0, 0),
        ("sigmoid", (), torch.float32, -1e4, 0, 0),
        ("logsigmoid", (), torch.float32, -1e4, -1e4, 1),
        ("leaky_relu", (), torch.float32, -2, -0.02, 0.01),
        ("softplus", (1, 200), torch.float32, 100, 100, 1),
        ("softplus", (10, 1), torch.float32, 0.25, 0.25, 1),
        ("elu", (), torch.float32, -1e-8, -1e-8, 1),
        ("hardswish", (), torch.float32, -3, 0, 0),
        ("hardswish", (), torch.float32, 3, 3, 1),
        ("relu6", (), torch.float32, 6, 6, 0),
        ("clamp", (0, 6), torch.float32, 0, 0, 1),
        ("clamp", (0, 6), torch.float32, 6, 6, 1),
        ("clamp", (2, 1), torch.float32, 0, 1, 0),
        ("snake", 0, torch.float32, 2, 2, 1),
        ("snake", 0, torch.float32, math.inf, math.inf, 1),
    ],
)
def test_known_values(device, act, params, dtype, x, value, derivative):
    x = torch.tensor([x], dtype=dtype, device=device, requires_grad=True)
    out = torchops.activation(x, act, params)
    out.backward()
    assert out.item() == pytest.approx(value, rel=1e-5, abs=0)
    assert x.grad.item() == pytest.approx(derivative, rel=1e-5, abs=0)


@pytest.mark.parametrize("row", FUNCTIONS, ids=repr)
def test_default_parameters(row):
    x = row.sample(50)
    if row.act in ("clamp", "linear", "pow", "threshold"):
        with pytest.raises(TypeError, match=f"{row.act} needs its parameter"):
            torchops.activation(x, row.act)
    else:
        assert_same(torchops.activation(x, row.act), torchops.activation(x, row.act, row.params))
