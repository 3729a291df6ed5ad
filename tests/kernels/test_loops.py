"""Shapes at the edges of each loop. `make sanitize-cuda` runs these under compute-sanitizer."""

import itertools

import pytest
import torch

import torchops
from tests.support.bounds import assert_same
from tests.support.catalogue import (
    FIRST,
    GELU,
    IDENTITY,
    KINDS,
    RELU,
    each_dtype,
    each_inplace,
    each_keep,
    each_kind,
)
from tests.support.checks import check_call
from tests.support.layouts import AWKWARD, each_awkward, operands, strided_like
from tests.support.observing import launches

pytestmark = pytest.mark.kernels


@each_awkward
@each_dtype
def test_awkward_shapes(device, name, dtype):
    x, bias, dim = operands(name, device, dtype)
    grad = torch.randn_like(x)
    check_call(RELU, x, bias, dim, grad=grad)
    check_call(GELU, x, bias, dim, residual=torch.randn_like(x), grad=grad, inplace=True)


@each_awkward
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_awkward_shapes_of_uncommon_functions(device, name, dtype):
    x, bias, dim = operands(name, device, dtype)
    check_call(FIRST["hardtanh"], x, bias, dim, grad=torch.randn_like(x))
    check_call(FIRST["selu"], x, bias, dim, grad=torch.randn_like(x), params=[bias, bias.abs()])


@each_awkward
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_a_mask_serves_a_backward_of_another_layout(device, name, dtype):
    x, bias, dim = operands(name, device, dtype)
    values = torch.randn(x.shape).to(dtype)
    for grad in (
        torch.ones((), dtype=dtype, device=device).expand(x.shape),
        strided_like(values, device, permutation=list(reversed(range(x.dim())))),
        strided_like(values, device, **{**AWKWARD[name][2], "offset": 1}),
    ):
        check_call(RELU, x, bias, dim, grad=grad)


@each_awkward
@pytest.mark.parametrize(
    "dtypes",
    [
        (torch.bfloat16, torch.float32),
        (torch.float64, torch.float16),
        (torch.float32, torch.float64),
    ],
    ids=str,
)
def test_awkward_shapes_of_mixed_dtypes(device, name, dtypes):
    x, bias, dim = operands(name, device, dtypes[0])
    other, _, _ = operands(name, device, dtypes[1])
    check_call(RELU, x, bias, dim, residual=other)
    check_call(GELU, x, up=other)


@each_dtype
@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("size", [7, 1024, 4096 + 260, 70_003])
def test_awkward_sizes_with_no_bias(device, dtype, size, offset):
    x, other = (
        strided_like(each.to(dtype), device, offset=offset) for each in torch.randn(2, size)
    )
    one = torch.ones((), dtype=dtype, device=device).expand(size)
    for row, grad in itertools.product((RELU, GELU, FIRST["hardtanh"], FIRST["elu"]), (other, one)):
        check_call(row, x, grad=grad)
    check_call(RELU, x, residual=other)
    check_call(GELU, x, up=other)


@each_dtype
@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("shape", [(1, 8200), (1, 8203), (3, 4104), (4, 64)], ids=str)
def test_awkward_few_rows_beside_a_bias_of_their_dtype(device, dtype, shape, offset):
    x = torch.randn(shape).to(device, dtype)
    bias = strided_like(torch.randn(shape[1]).to(dtype), device, offset=offset)
    for row in (IDENTITY, RELU, GELU):
        check_call(row, x, bias)
    check_call(FIRST["swish"], x, params=[bias])


@pytest.mark.parametrize(
    "row", [*KINDS, *map(FIRST.get, ["gelu_tanh", "silu", "mish", "neg", "sign"])], ids=repr
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(67, 40), (2, 3, 1500)], ids=["rows", "planes"])
def test_every_compiled_kernel(device, row, dtype, shape):
    x, bias = torch.randn(shape).to(device, dtype), torch.randn(shape[1]).to(device, dtype)
    check_call(row, x, bias, 1, keep="mask")
    check_call(row, x, bias, 1, residual=torch.randn_like(x), keep="output")
    check_call(row, x, up=torch.randn_like(x))


@each_dtype
@pytest.mark.parametrize(
    ("shape", "bias_shape"),
    [
        ((3, 2, 9, 9, 16), (1, 2, 1, 1, 16)),  # channels in blocks of 16
        ((4, 70, 48), (4, 1, 48)),
        ((3, 300, 4100), (3, 1, 4100)),  # blocks of rows that meet inside a mask's bytes
        ((2, 3, 600, 264), (3, 1, 264)),
        ((5, 17, 3), (5, 1, 3)),
        ((3, 2, 24, 24, 16), (1, 2, 1, 1, 16)),  # blocks of folded rows
        ((4, 6, 33, 33), (4, 6, 1, 1)),
        ((3, 4, 5, 6, 7, 8), (3, 1, 5, 1, 7, 1)),
        ((40, 700), (40, 700)),
        ((40, 700), ()),
    ],
    ids=str,
)
def test_broadcast_biases(device, dtype, shape, bias_shape):
    x, bias = torch.randn(shape).to(device, dtype), torch.randn(bias_shape, device=device)
    for row in (IDENTITY, RELU, GELU):
        check_call(row, x, bias)


@pytest.mark.parametrize(
    ("shape", "dim", "layout", "loop"),
    [
        ((64, 1024), None, {}, "flat"),
        ((64, 1024), None, {"permutation": [1, 0]}, "flat"),
        ((1, 4096), 1, {}, "flat"),
        ((64, 1024), 1, {}, "rows"),
        ((256, 1027), 1, {}, "rows"),
        ((64, 1024), 1, {"pads": [0, 1024]}, "rows"),
        ((64, 16, 7, 7), 1, {}, "rows"),
        ((2, 16, 56, 56), 1, {"permutation": [0, 2, 3, 1]}, "rows"),
        ((2, 16, 56, 56), 1, {}, "planes"),
        ((64, 1024), 1, {"steps": [1, 2]}, "strided"),
    ],
    ids=str,
)
def test_selector(device, shape, dim, layout, loop):
    x = strided_like(torch.randn(shape), device, **layout)
    bias = None if dim is None else torch.randn(shape[dim], device=device)
    assert launches(lambda: torchops.bias_act(x, bias, dim=dim))[0] == [loop]


@each_kind
@each_keep
@each_inplace
@pytest.mark.parametrize("residual_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_one_pass_each_way_and_no_stock_op(device, row, keep, inplace, residual_dtype):
    leaf = torch.randn(6, 20, 8).to(device, torch.bfloat16).requires_grad_()
    x = leaf.permute(1, 2, 0) * 1
    bias = torch.randn(8, device=device, requires_grad=True)
    residual = torch.randn(20, 8, 6).to(device, residual_dtype).requires_grad_()
    grad = torch.randn(x.shape).to(device, x.dtype if inplace else residual_dtype)
    inputs = torch.autograd.graph.get_gradient_edge(x), bias, residual

    def step():
        out = torchops.bias_act(
            x, bias, row.act, row.params, 1, residual=residual, keep=keep, inplace=inplace
        )
        torch.autograd.grad(out, inputs, grad)

    loops, stock = launches(step)
    assert len([loop for loop in loops if loop != "sum"]) == 2
    allocation = {"empty", "empty_like", "empty_strided", "empty_permuted", "as_strided"}
    assert {name.removeprefix("aten::") for name in stock} <= allocation


@each_dtype
@pytest.mark.parametrize(("width", "offset"), [(4096, 0), (4096, 1), (4099, 0)])
def test_a_result_that_is_streamed_past_the_cache(dtype, width, offset):
    """It must be of 32 MiB, in memory that has been written before."""
    block, bias = torch.randn(64, width).to(dtype), torch.randn(width)
    x = block.repeat(128 // dtype.itemsize, 1)
    storage = torch.ones(x.numel() + 2, dtype=dtype)
    out = storage[offset:][: x.numel()].view(x.shape)
    for added in (bias, None):
        torchops.bias_act(x, added, "gelu", out=out)
        assert (out.view(-1, *block.shape) == check_call(GELU, block, added)).all()
    assert storage[-1] == storage[0 if offset else -2] == 1


def test_known_layouts(device):
    halves = torch.tensor([[-1.0, 2, 9, 9], [3, -4, 9, 9]], device=device).chunk(2, dim=1)
    assert_same(torchops.relu(halves[0]), [[0, 2], [3, 0]])

    for dim, expected in ((-1, [12, 16]), (1, [6, 22])):
        bias = torch.zeros(2, device=device, requires_grad=True)
        out = torchops.add_bias(torch.zeros(1, 2, 2, 2, device=device), bias, dim)
        out.backward(torch.arange(8.0, device=device).view(1, 2, 2, 2))
        assert_same(bias.grad, expected)


@each_kind
@each_inplace
@pytest.mark.parametrize("shape", [(0, 4), (3, 4, 0), (3, 0)], ids=str)
def test_empty(device, row, inplace, shape):
    x, bias = torch.empty(shape, device=device), torch.randn(shape[1], device=device)
    assert check_call(row, x, bias, 1, inplace=inplace).shape == shape
