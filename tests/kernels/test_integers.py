"""int8 and uint8: computed in float32, rounded half to even, and saturated."""

import math

import pytest
import torch

import torchops
from tests.support.bounds import assert_same
from tests.support.catalogue import each_function
from tests.support.layouts import strided_like

pytestmark = pytest.mark.kernels
each_byte = pytest.mark.parametrize("dtype", [torch.int8, torch.uint8], ids=str)
each_path = pytest.mark.parametrize("kernel", [None, "reference"])


def every_value(dtype, device):
    return torch.arange(256, device=device).to(dtype)


def saturated(values, dtype):
    limits = torch.iinfo(dtype)
    clamped = (
        0 if math.isnan(v) else min(max(v, limits.min), limits.max)
        for v in values.flatten().tolist()
    )
    return torch.tensor([round(v) for v in clamped], dtype=dtype).view(values.shape)


@each_function
@each_byte
def test_every_function_at_every_value(device, row, dtype):
    x = every_value(dtype, device)
    expected = saturated(torchops.activation(x.float(), row.act, row.params), dtype)
    assert_same(torchops.activation(x, row.act, row.params), expected)


@each_path
def test_ties_saturation_and_nan(device, kernel):
    bias = torch.tensor([0.5, 1.5, -1.5, -2.5, 126.5, 1e30, -math.inf, math.nan], device=device)
    x = torch.ones(8, dtype=torch.int8, device=device)
    with torchops.force(kernel):
        assert_same(torchops.add_bias(x, bias), [2, 2, 0, -2, 127, 127, -128, 0])
        assert_same(torchops.add_bias(x.byte(), bias), [2, 2, 0, 0, 128, 255, 0, 0])
        assert_same(torchops.activation(x - 3, "sqrt"), [0] * 8)


@each_byte
@pytest.mark.parametrize(
    "bias_dtype",
    ["int8", "uint8", "int16", "int32", "int64", "bool", "float16", "float64", "float8_e5m2"],
)
def test_broadcast_operands_of_any_real_dtype(device, dtype, bias_dtype):
    x = every_value(dtype, device).view(64, 4)
    bias = torch.tensor([-100, 3, 0, 120], device=device).to(getattr(torch, bias_dtype))
    slope = torch.tensor([2, 0, 1, 3], device=device).to(bias.dtype)
    total = x.float() + bias.float()
    expected = saturated(torch.where(total > 0, total, total * slope.float()), dtype)
    assert_same(torchops.bias_act(x, bias, "leaky_relu", slope), expected)


@each_byte
@pytest.mark.parametrize("dim", [1, 2])
@pytest.mark.parametrize(
    "layout", [{}, {"permutation": [2, 0, 1]}, {"steps": [1, 1, 2], "offset": 1}], ids=str
)
def test_layouts_residuals_and_destinations(device, dtype, dim, layout):
    shape = (3, 5, 701)
    x, residual, out = (
        strided_like(torch.randint(256, shape).to(dtype), device, **layout) for _ in range(3)
    )
    bias = torch.randn(shape[dim], device=device) * 40
    total = torchops.bias_act(x.float(), bias, "relu", dim=dim, residual=residual.float())

    def call(**to):
        return torchops.bias_act(x, bias, "relu", dim=dim, residual=residual, **to)

    assert_same(call(), saturated(total, dtype))
    expected = saturated(total + out, dtype)
    assert_same(call(out=out, accumulate=True), expected)
    assert call(inplace=True) is x
    assert_same(x, saturated(total, dtype))


@each_byte
@pytest.mark.parametrize("offset", [0, 1, 2])
@pytest.mark.parametrize("shape", [(70, 3, 1), (2, 5, 701), (40, 3, 64)], ids=str)
@pytest.mark.parametrize("kernel", ["flat", "rows", "planes", "strided"])
def test_each_loop_at_any_alignment(device, dtype, offset, shape, kernel):
    x = strided_like(torch.randint(256, shape).to(dtype), device, offset=offset)
    bias = torch.randn(1 if kernel == "flat" else shape[1], device=device) * 40
    room = torch.full((x.numel() + 8,), 7, dtype=dtype, device=device)
    out = room[4 - offset :][: x.numel()].view(shape)
    if kernel == "planes" and shape[2] == 1:
        bias = bias[:1]
    with torchops.force(kernel):
        torchops.add_bias(x, bias, 1, out=out)
    assert_same(out, saturated(x + bias[:, None], dtype))
    assert (room[: 4 - offset] == 7).all()
    assert (room[-4 - offset :] == 7).all()


def test_one_fused_pass_and_no_gradient(device):
    x, module = every_value(torch.int8, device), torchops.nn.BiasAct(256, 0, device=device)
    assert not module(x).requires_grad
    assert [launch.kernel != "reference" for launch in torchops.explain(module, x)] == [True]


def test_a_float_operand_promotes_an_8_bit_one(device):
    whole, real = every_value(torch.int8, device), torch.randn(256, device=device).requires_grad_()
    for x, residual in ((whole, real), (real, whole)):
        out = torchops.bias_act(x, None, residual=residual)
        assert_same(out.detach(), (whole + real.detach()).relu())
        assert_same(torch.autograd.grad(out.sum(), real)[0], (out > 0).float())
    for residual, inplace in ((real, True), (whole.byte(), False)):
        with pytest.raises(RuntimeError, match="an 8-bit result needs both in its own dtype"):
            torchops.bias_act(whole, None, residual=residual, inplace=inplace)
