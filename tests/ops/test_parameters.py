"""Parameters that are tensors, and their gradients."""

import math

import pytest
import torch
import torch.nn.functional as F

import torchops
from tests.support.bounds import assert_same
from tests.support.catalogue import FIRST, each_dtype, each_inplace, each_with_params
from tests.support.checks import check_call

pytestmark = pytest.mark.kernels


def near(row, shape, device, dtype=torch.float32):
    """The row's parameters, a little different in each place."""
    return tuple((p * (1 + 0.2 * torch.rand(shape))).to(device, dtype) for p in row.params)


@each_with_params
@each_dtype
@pytest.mark.parametrize("shape", [(67, 40), (2, 3, 1500)], ids=["rows", "planes"])
def test_per_channel(device, row, dtype, shape):
    x = row.sample(shape, device=device, dtype=dtype)
    bias, params = torch.rand(shape[1], device=device), near(row, shape[1], device)
    check_call(row, x, None, 1, params=params)
    check_call(row, x, bias, 1, torch.rand_like(x), params=params, inplace=True)


@pytest.mark.parametrize("act", ["leaky_relu", "selu"])
@pytest.mark.parametrize(
    ("shape", "shapes"),
    [
        ((3, 2, 9, 9, 16), [(1, 2, 1, 1, 16)] * 3),  # channels in blocks of 16
        ((6, 5, 700), [(700,), (5, 1), (6, 1, 1)]),
        ((40, 700), [(), (40, 700), (1,)]),
        ((0, 4), [(4,)] * 3),
    ],
    ids=str,
)
def test_each_broadcast_operand_broadcasts_in_its_own_way(device, act, shape, shapes):
    row = FIRST[act]
    params = [near(row, own, device)[i] for i, own in enumerate(shapes[: len(row.params)])]
    x, bias = torch.randn(shape, device=device), torch.randn(shapes[2], device=device)
    check_call(row, x, bias, params=params)


@each_dtype
def test_a_number_beside_a_tensor_of_any_float_dtype(device, dtype):
    row, x = FIRST["selu"], torch.randn(30, 8, device=device).bfloat16()
    alpha, scale = near(row, 8, device, dtype)
    check_call(row, x, params=(alpha, 0.75))
    check_call(row, x, params=(1.5, scale))
    assert_same(
        torchops.activation(x, "selu", alpha),
        torchops.activation(x, "selu", (alpha, row.params[1])),
    )


@each_with_params
@pytest.mark.parametrize("kernel", [None, "reference"])
def test_x_decides_the_layout_whatever_a_parameters_is(device, row, kernel):
    x = row.sample(2, 4, 3, 5, device=device).contiguous(memory_format=torch.channels_last)
    with torchops.force(kernel):
        assert torchops.activation(x, row.act, near(row, (4, 3, 5), device)).stride() == x.stride()


def test_an_interleaved_buffer(device):
    x = torch.randn(4, 3, 5, device=device)
    buffer = torch.randn(3, 2, device=device, requires_grad=True)
    torchops.activation(x, "linear", buffer.unbind(1), 1).sum().backward()
    torch.testing.assert_close(buffer.grad, torch.stack([x.sum((0, 2)), x.new_full((3,), 20)], 1))


@each_with_params
def test_all_gradients_come_from_one_pass(device, row):
    x, bias = row.sample(300, 64, device=device), torch.rand(64, device=device)
    leaves = [t.requires_grad_() for t in (x, bias, *near(row, 64, device))]
    out = torchops.bias_act(x, bias, row.act, tuple(leaves[2:]))
    (launch,) = torchops.explain(torch.autograd.grad, out, leaves, torch.ones_like(out))
    assert launch.kernel == "rows"


def test_a_power_does_not_depend_on_its_neighbours_exponents(device):
    x = torch.rand(64, 1, device=device).expand(64, 6) + 0.5
    exponents = torch.tensor([1, 2, 3, 2.5, 0, -1], device=device)
    together = torchops.activation(x, "pow", exponents)
    for i, exponent in enumerate(exponents.tolist()):
        assert_same(together[:, i], torchops.activation(x[:, i], "pow", exponent))


@pytest.mark.parametrize("kernel", [None, "reference"])
def test_snake_can_learn_from_zero(device, kernel):
    x = torch.tensor([-2.0, 3], device=device, requires_grad=True)
    a = torch.zeros(2, device=device, requires_grad=True)
    with torchops.force(kernel):
        out = torchops.activation(x, "snake", a)
        out.sum().backward()
    assert_same(torch.stack([out, x.grad, a.grad]).detach(), [[-2, 3], [1, 1], [4, 9]])


@pytest.mark.parametrize("kernel", [None, "reference"])
@pytest.mark.parametrize(
    ("act", "bounds", "gradients"),
    [
        ("clamp", (0, 2), [[0, 1, 1, 1, 0], [1, 0, 0, 0, 0], [0, 0, 0, 0, 1]]),
        ("clamp", (2, 0), [[0] * 5, [0] * 5, [1] * 5]),
        ("hardtanh", (0, 2), [[0, 0, 1, 0, 0], [1, 1, 0, 0, 0], [0, 0, 0, 1, 1]]),
        ("hardtanh", (2, 0), [[0] * 5, [0] * 5, [1] * 5]),
        ("threshold", (0, 2), [[0, 0, 1, 1, 1], [0] * 5, [1, 1, 0, 0, 0]]),
    ],
)
def test_which_operand_gets_the_gradient_at_a_kink(device, kernel, act, bounds, gradients):
    values = torch.tensor([[-1.0, 0, 1, 2, 3], [bounds[0]] * 5, [bounds[1]] * 5], device=device)
    x, *params = values.requires_grad_().unbind()
    with torchops.force(kernel):
        torchops.activation(x, act, params).sum().backward()
    assert_same(values.grad, gradients)


def test_an_element_that_a_parameter_does_not_reach_cannot_spoil_its_gradient(device):
    x, grad = torch.tensor([[math.inf, 1, -2], [1, math.nan, 3]], device=device)
    gradients = []
    for prelu in (torchops.prelu, F.prelu):
        weight = torch.tensor([0.25], device=device, requires_grad=True)
        gradients += torch.autograd.grad(prelu(x, weight), weight, grad)
    assert_same(torch.cat(gradients), [-6, -6])


def test_a_gradient_penalty_on_a_parameter_when_x_needs_no_gradient(device):
    x, gradients = torch.tensor([-1.0, 2, -3], device=device), []
    for prelu in (torchops.prelu, F.prelu):
        weight = torch.tensor([0.25], device=device, requires_grad=True)
        (first,) = torch.autograd.grad(prelu(x, weight).sum(), weight, create_graph=True)
        gradients += [first, *torch.autograd.grad(first.square(), weight, materialize_grads=True)]
    assert_same(torch.cat(gradients).detach(), [-4, 0, -4, 0])


@each_inplace
def test_a_parameter_that_is_x_itself(device, inplace):
    leaf = torch.randn(6, dtype=torch.float64, device=device, requires_grad=True)

    def function(leaf):
        x = leaf * 1
        return torchops.activation(x, "leaky_relu", x, inplace=inplace)

    assert torch.autograd.gradcheck(function, leaf)
    assert torch.autograd.gradgradcheck(function, leaf)
