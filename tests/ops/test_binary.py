"""binary and fill_."""

import itertools
import math

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import torchops
from tests.support.bounds import assert_same
from tests.support.catalogue import DTYPES, each_dtype
from tests.support.checks import check_binary
from tests.support.layouts import strided_like
from tests.support.observing import saved_by

pytestmark = pytest.mark.kernels

NAMES = ["add", "sub", "mul", "div", "maximum", "minimum", "pow"]
each_op = pytest.mark.parametrize("op", NAMES)
SHAPES = [
    ((37, 131), (37, 131)),
    ((67, 40), (40,)),
    ((3, 1), (2, 3, 1500)),
    ((33, 1), (1, 600)),
    ((2, 1, 70), (1, 9, 1)),
    ((1, 50), (50,)),
    ((), (5, 3)),
    ((), ()),
    ((0, 4), (4,)),
]


def operand(shape, device, dtype):
    return (torch.rand(shape) * 2 + 0.25).to(device, dtype)


@each_op
@each_dtype
def test_broadcast_on_either_side(device, op, dtype):
    for shapes in SHAPES:
        x, y = (operand(shape, device, dtype) for shape in shapes)
        check_binary(op, x, y)
        check_binary(op, y, x)


@pytest.mark.parametrize("shapes", [SHAPES[0], SHAPES[1], SHAPES[6]], ids=str)
def test_dtypes_promote(device, shapes):
    for dtypes in itertools.product(DTYPES, repeat=2):
        check_binary("div", *(operand(s, device, d) for s, d in zip(shapes, dtypes, strict=True)))


def test_the_first_full_size_operand_decides_the_layout(device):
    values = operand((2, 3, 4, 5), device, torch.float32)
    last = strided_like(values, device, permutation=[0, 2, 3, 1], steps=[1, 2, 1, 1], offset=1)
    channels = values[0, :, :1, :1]
    for x, y, strides in [
        (last, values, (60, 1, 15, 3)),
        (channels, last, (60, 1, 15, 3)),
        (values, last, (60, 20, 5, 1)),
    ]:
        assert torchops.binary(x, y, "mul").stride() == strides
        check_binary("mul", x, y)


@each_op
@pytest.mark.parametrize("number", [2, 0.3, True])
def test_y_may_be_a_number(device, op, number):
    x = operand((9, 7), device, torch.float64).requires_grad_()
    results = torchops.binary(x, number, op), getattr(torch, op)(x, x.new_tensor(number))
    torch.testing.assert_close(*((r, torch.autograd.grad(r.sum(), x)) for r in results))
    assert torchops.binary(x.half(), number, op).dtype == torch.float16


@each_op
def test_a_0d_operand_does_not_widen_a_single_element(device, op):
    x, y = operand((40,), device, torch.float32), operand((), device, torch.float64) + 1e-8
    for function in (lambda x: torchops.binary(x, y, op), lambda x: torchops.binary(y, x, op)):
        assert_same(torch.cat([function(one) for one in x.split(1)]), function(x))


@each_op
@pytest.mark.parametrize("kernel", [None, "reference"])
def test_a_number_or_a_0d_operand_is_not_rounded_to_16_bits(device, op, kernel):
    x = torch.tensor([1000, 2.3], dtype=torch.bfloat16, device=device)
    y = torch.tensor(2.3, device=device)
    with torchops.force(kernel):
        found = torchops.binary(x, 2.3, op), torchops.binary(x, y, op), torchops.binary(y, x, op)
    for actual, pair in zip(found, ((x.float(), y), (x.float(), y), (y, x.float())), strict=True):
        assert_same(actual, getattr(torch, op)(*pair).bfloat16())


def test_a_0d_cpu_tensor_goes_with_any_device(device):
    x, y = torch.ones(3, device=device), torch.tensor(2.0, requires_grad=True)
    (torchops.binary(x, y, "mul") + torchops.binary(y, x, "sub")).sum().backward()
    assert y.grad == 6


@each_op
def test_special_values_are_pytorchs(device, op):
    values = torch.tensor([-math.inf, -2, -0.5, 0, 1, 3, math.inf, math.nan])
    pairs = torch.cartesian_prod(values, values)
    results = []
    for function, place in (
        (lambda x, y: torchops.binary(x, y, op), device),
        (getattr(torch, op), "cpu"),
    ):
        leaves = [t.to(place).requires_grad_() for t in pairs.t().clone()]
        out = function(*leaves)
        results.append(
            torch.stack([out.detach(), *torch.autograd.grad(out.sum(), leaves)], 1).cpu()
        )
    # At an infinity, pow's derivatives are their limits, where PyTorch has 0 * inf.
    known = ~(pairs.isinf().any(1, keepdim=True) & (op == "pow")).repeat(1, 3)
    known[:, 0] = True
    torch.testing.assert_close(results[0][known], results[1][known], equal_nan=True)


@each_op
@pytest.mark.parametrize("shapes", [((2, 3), (2, 3)), ((2, 1), (3,)), ((2, 3), ())], ids=str)
@pytest.mark.parametrize("needed", ["x", "y", "xy"])
def test_gradcheck(device, op, shapes, needed):
    inputs = [
        operand(shape, device, torch.float64).requires_grad_(name in needed)
        for name, shape in zip("xy", shapes, strict=True)
    ]

    def function(x, y):
        return torchops.binary(x, y, op)

    assert gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True)


def test_only_what_is_needed_is_saved_or_computed(device):
    x, y = (operand((4, 5), device, torch.float32) for _ in "xy")
    x.requires_grad_()
    for op, expected in [("add", []), ("sub", []), ("mul", [y]), ("div", [y]), ("pow", [x, y])]:
        out, saved = saved_by(lambda op=op: torchops.binary(x, y, op))
        assert [t.data_ptr() for t in saved] == [t.data_ptr() for t in expected]
        assert len(torchops.explain(torch.autograd.grad, out, x, y)) == bool(expected)


@each_dtype
@pytest.mark.parametrize("value", [1.3, -0.0, 7, math.inf, math.nan])
@pytest.mark.parametrize("layout", [{}, {"offset": 1, "pads": [0, 3]}, {"steps": [1, 2]}], ids=str)
def test_fill_writes_its_view_and_nothing_else(device, dtype, value, layout):
    ours, theirs = (strided_like(torch.ones(5, 1301, dtype=dtype), device, **layout) for _ in "ot")
    version = ours._version
    assert torchops.fill_(ours, value) is ours
    assert ours._version == version + 1
    theirs.fill_(value)
    assert_same(*(t.new_empty(0).set_(t.untyped_storage()) for t in (ours, theirs)))
    assert_same(ours.nan_to_num().signbit(), theirs.nan_to_num().signbit())


def test_fill_with_a_tensor_of_integers_or_under_a_transform(device):
    x = torch.ones(2, 3, device=device)
    assert_same(torchops.fill_(x.clone(), torch.tensor(7)), x * 7)
    found = torch.vmap(torch.func.grad(lambda row: torchops.fill_(row * 1, row[1]).sum()))(x)
    assert_same(found, [[0, 3, 0]] * 2)


@pytest.mark.parametrize("fill", [torchops.fill_, torch.ops.torchops.fill_], ids=["python", "op"])
def test_fill_is_differentiable(device, fill):
    def function(x, value):
        x = x * 1
        fill(x[0], 3.0)
        column = fill(x[:, 1], value)
        fill(x[2, 1:], x[2, 2])
        return x * column[:, None]

    inputs = [operand(shape, device, torch.float64).requires_grad_() for shape in ((4, 3), ())]
    assert gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, inputs)
