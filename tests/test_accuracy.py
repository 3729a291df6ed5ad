"""Each function's value and derivative, over all of its domain."""

import math

import mpmath
import pytest
import torch
from oracle import assert_same, assert_within, strided_like, tolerance
from table import MPMATH, TORCH, each_dtype, each_keep, each_row

import torchops

pytestmark = pytest.mark.kernels


def value_and_derivative(row, x, keep="mask", bias=None, dim=None):
    x = x.detach().requires_grad_()
    out = torchops.bias_act(x, bias, row.act, row.params, dim, keep=keep)
    return out.detach(), torch.autograd.grad(out, x, torch.ones_like(out))[0]


def finite_inputs(dtype, count):
    """All of a 16-bit type. Otherwise where the curves bend, every magnitude, and the extremes."""
    info = torch.finfo(dtype)
    if info.bits == 16:
        x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
        return x[x.isfinite()]
    top = math.log2(info.max)
    sizes = torch.cat(
        [
            torch.rand(count, dtype=torch.float64) * 7,
            torch.rand(count // 4, dtype=torch.float64) * 120,
            torch.exp2((torch.rand(count // 4, dtype=torch.float64) * 2 - 1) * (top - 1)),
            torch.tensor(
                [0, info.tiny * info.eps, info.tiny, 709, 746, 1e3, info.max], dtype=dtype
            ),
        ]
    ).to(dtype)
    return torch.cat([sizes, -sizes])


@each_row
@each_dtype
def test_error_bound(device, row, dtype):
    x = finite_inputs(dtype, 400 if dtype == torch.float64 else 200_000)
    value, derivative = value_and_derivative(row, x.to(device))
    x = x.double()
    if dtype == torch.float64:
        with mpmath.workprec(120):
            # mpmath's erfc refuses the largest inputs. Each function is a straight line out there.
            near = [mpmath.mpf(v) for v in x.clamp(-1e6, 1e6).tolist()]
            exact = [
                torch.tensor([float(formula(MPMATH, v)) for v in near], dtype=dtype)
                for formula in (row.value, row.derivative)
            ]
        exact[0] = torch.where(x.abs() > 1e6, x * exact[1], exact[0])
    else:
        exact = row.value(TORCH, x), row.derivative(TORCH, x)

    scales = x.abs().clamp(max=1), torch.ones_like(x)
    for name, *check in zip(
        ("value", "derivative"), (value, derivative), exact, scales, strict=True
    ):
        actual, wanted, scale = check
        assert_within(actual, wanted, 0 if row.exact else tolerance(wanted, dtype, scale), name)


@each_row
@each_dtype
@each_keep
def test_infinities_give_the_limits(device, row, dtype, keep):
    x = torch.tensor([-math.inf, math.inf], dtype=dtype, device=device)
    value, derivative = value_and_derivative(row, x, keep)
    assert_same(value, [row.limits[0], math.inf])
    assert_same(derivative, [row.limits[1], 1])


@each_row
@each_dtype
@each_keep
@pytest.mark.parametrize("count", [33, 65])  # one past a step of AVX2, and of AVX-512
def test_nan_is_treated_as_pytorch_treats_it_in_body_and_tail(device, row, dtype, keep, count):
    one = torch.tensor([math.nan], dtype=torch.float64, requires_grad=True)
    row.stock(one).backward()
    value, derivative = value_and_derivative(row, one.to(device, dtype).repeat(count), keep)
    assert value.isnan().all()
    assert_same(derivative, one.grad.to(dtype).repeat(count))


@each_row
@each_dtype
@each_keep
def test_derivative_at_zero_is_pytorchs(device, row, dtype, keep):
    x = torch.tensor([0.0, -0.0], dtype=torch.float64, requires_grad=True)
    row.stock(x).sum().backward()
    assert_same(value_and_derivative(row, x.to(device, dtype), keep)[1], x.grad.to(dtype))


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


@each_row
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
    ("act", "dtype", "x", "value", "derivative"),
    [
        ("gelu", torch.float32, -2.75, -0.00819435, -0.02202753),
        ("gelu_tanh", torch.float32, -2.75, -0.00772314, -0.02194892),
        ("gelu_tanh", torch.bfloat16, 12, 12, 1),
        ("gelu_tanh", torch.bfloat16, -14, 0, 0),
        ("silu", torch.float32, -1e4, 0, 0),
        ("leaky_relu", torch.float32, -2, -0.02, 0.01),
    ],
)
def test_known_values(device, act, dtype, x, value, derivative):
    x = torch.tensor([x], dtype=dtype, device=device, requires_grad=True)
    out = torchops.bias_act(x, None, act)
    out.backward()
    assert out.item() == pytest.approx(value, rel=1e-5, abs=0)
    assert x.grad.item() == pytest.approx(derivative, rel=1e-5, abs=0)
