"""The bias gradient: accurate at any length, and the same bits every time."""

import math

import pytest
import torch

import torchops
from tests.support.bounds import SUM_ROUNDINGS, assert_same
from tests.support.threads import threads

pytestmark = pytest.mark.kernels

each_shape = pytest.mark.parametrize(
    "shape",
    [(1_000_003, 2), (2500, 520), (1, 2, 1_000_003), (700, 2, 1000), (20_000, 3, 9)],
    ids=str,
)


def bias_gradient(grad, bias_dtype=None, act="identity"):
    bias = torch.zeros(grad.size(1), dtype=bias_dtype or grad.dtype, device=grad.device)
    x = torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
    out = torchops.bias_act(x, bias.requires_grad_(), act, dim=1)
    return torch.autograd.grad(out, bias, grad)[0]


@each_shape
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_equal_terms_whose_roundings_all_go_one_way(device, shape, dtype):
    for term in (0.1, 1 / 3, 0.7):
        grad = torch.full(shape, term, dtype=dtype, device=device)
        exact = grad.flatten()[0].item() * (grad.numel() // shape[1])
        error = (bias_gradient(grad).double() - exact).abs().max()
        assert error <= SUM_ROUNDINGS * torch.finfo(dtype).eps * exact


@each_shape
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_terms_are_summed_in_float32(device, shape, dtype):
    grad = torch.ones(shape, dtype=dtype, device=device)
    assert_same(bias_gradient(grad, torch.float32), [grad.numel() // shape[1]] * shape[1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_infinity_and_nan_reach_their_own_channel_only(device, dtype):
    grad = torch.ones(5001, 3, dtype=dtype, device=device)
    grad[17, 0], grad[4000, 1] = math.inf, math.nan
    assert_same(bias_gradient(grad), [math.inf, math.nan, 5001])


@pytest.mark.parametrize(("shape", "expected"), [((65536, 2), 32768), ((2, 65536), 1)], ids=str)
def test_more_rows_or_channels_than_a_grid_axis_holds(device, shape, expected):
    gradient = bias_gradient(torch.ones(shape, device=device), act="gelu")
    assert_same(gradient, [expected] * shape[1])


@each_shape
def test_same_bits_on_every_run_and_thread_count(device, shape):
    grad = torch.randn(shape, device=device)
    expected = bias_gradient(grad)
    for count in (1, 2, 3, 7):
        with threads(count):
            assert_same(bias_gradient(grad), expected)
