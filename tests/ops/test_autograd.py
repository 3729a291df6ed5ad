"""Gradients of every order, what is saved for them, and writes in place."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.flop_counter import FlopCounterMode

import torchops
from tests.support.bounds import assert_same
from tests.support.catalogue import each_function, each_inplace, each_keep, each_kind, each_row
from tests.support.observing import launches, saved_by


def leaves(device, *shapes):
    return [torch.randn(s, dtype=torch.float64, device=device, requires_grad=True) for s in shapes]


def check_all_orders(function, inputs):
    assert gradcheck(
        function,
        inputs,
        check_forward_ad=True,
        check_batched_grad=True,
        check_batched_forward_grad=True,
    )
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, check_batched_grad=True)


@each_keep
@each_inplace
@pytest.mark.parametrize("propagate_nan", [True, False])
def test_gradcheck_relu(device, keep, inplace, propagate_nan):
    def function(x):
        return torchops.relu(x.t() * 1, inplace, keep=keep, propagate_nan=propagate_nan)

    check_all_orders(function, leaves(device, (3, 4)))


@each_inplace
@pytest.mark.parametrize(
    ("shape", "dim"),
    [((2,), None), ((3, 1), None), ((), 0), ((3,), 1), ((1, 3, 1, 1), -2)],
    ids=str,
)
def test_gradcheck_add_bias(device, inplace, shape, dim):
    def function(x, bias):
        return torchops.add_bias(x * 1, bias, dim, inplace=inplace)

    check_all_orders(function, leaves(device, (2, 3, 2), shape))


@each_kind
@each_inplace
@pytest.mark.parametrize("keep", ["mask", "output"])
def test_gradcheck_bias_act(device, row, inplace, keep):
    def function(x, bias=None, residual=None):
        return torchops.bias_act(
            x * 1, bias, row.act, row.params, 0, residual=residual, keep=keep, inplace=inplace
        )

    inputs = leaves(device, (2, 3), (2,), (2, 3))
    check_all_orders(function, inputs if keep == "mask" else inputs[:1])


def row_leaves(row, device, broadcast_shape):
    """x, a small bias and the parameters, all within the function's domain."""
    options = {"device": device, "dtype": torch.float64}
    x, bias = row.sample(2, 3, **options), torch.rand(broadcast_shape, **options) / 10
    params = (p + torch.rand(broadcast_shape, **options) / 10 for p in row.params)
    return [t.requires_grad_() for t in (x, bias, *params)]


@each_row
def test_gradcheck_with_numbers_for_parameters(device, row):
    def function(x, bias):
        return torchops.bias_act(x, bias, row.act, row.params)

    inputs = row_leaves(row, device, 3)[:2]
    assert gradcheck(function, inputs)
    assert gradgradcheck(function, inputs)


@each_function
@each_inplace
def test_gradcheck_in_input_bias_and_parameters(device, row, inplace):
    def function(x, bias, *params):
        return torchops.bias_act(x * 1, bias, row.act, params, 0, inplace=inplace)

    check_all_orders(function, row_leaves(row, device, 2))


@each_function
@pytest.mark.parametrize("packed", [False, True])
def test_gradcheck_gated(device, row, packed):
    def function(up, gate, *params):
        halves = (torch.cat([gate, up], 1), None) if packed else (gate, up)
        return torchops.gated(*halves, row.act, params)

    x, _, *params = row_leaves(row, device, 3)
    inputs = [*leaves(device, x.shape), x, *params]
    assert gradcheck(function, inputs, check_forward_ad=packed, check_batched_grad=packed)
    assert gradgradcheck(function, inputs)


@each_row
@pytest.mark.parametrize("as_tensors", [False, True])
def test_the_reference_path_and_a_differentiable_backward_agree_with_the_kernels(
    device, row, as_tensors
):
    """gradgradcheck would not notice if both were wrong alike."""
    x, bias, *params = inputs = row_leaves(row, device, 3)
    if not as_tensors:
        params, inputs = row.params, inputs[:2]
    grad = torch.randn_like(x)

    def results(create_graph=False):
        out = torchops.bias_act(x, bias, row.act, params)
        return out, torch.autograd.grad(out, inputs, grad, create_graph=create_graph)

    expected = results()
    torch.testing.assert_close(results(create_graph=True), expected)
    with torchops.force("reference"):
        torch.testing.assert_close(results(), expected)


@each_kind
@each_keep
def test_gradcheck_in_place_on_a_view(device, row, keep):
    def function(x, bias):
        base = x * 1
        left, right = base[:, :2], base[:, 2:]
        torchops.bias_act(left, bias, row.act, row.params, residual=right, keep=keep, inplace=True)
        return torch.cat([left, right, base], 1)

    check_all_orders(function, leaves(device, (2, 4), (2,)))


@each_kind
def test_gradcheck_in_place_with_x_as_its_own_residual(device, row):
    def function(x):
        x = x * 1
        return torchops.bias_act(x, x, row.act, row.params, residual=x, inplace=True)

    check_all_orders(function, leaves(device, (2, 3)))


@each_kind
@each_inplace
@each_keep
def test_third_derivative_matches_pytorch(device, row, inplace, keep):
    """Also where it is zero: the input must stay in the graph, as it does with stock ops."""

    def derivatives(function):
        out, found = function(x * 1), []
        for _ in range(3):
            (out,) = torch.autograd.grad((out * out).sum(), x, create_graph=True)
            found.append(out)
        if row.act not in ("identity", "linear", "hardsigmoid"):  # whose stock slopes have no graph
            (slope,) = torch.autograd.grad(function(x * 1).sum(), x, create_graph=True)
            found += torch.autograd.grad(slope.sum(), x)
        return found

    (x,) = leaves(device, (7,))
    torch.testing.assert_close(
        derivatives(
            lambda x: torchops.bias_act(x, None, row.act, row.params, keep=keep, inplace=inplace)
        ),
        derivatives(row.stock),
    )


@each_kind
@each_inplace
@pytest.mark.parametrize("needed", range(3))
def test_each_gradient_alone(device, row, inplace, needed):
    inputs = [
        t.requires_grad_(i == needed) for i, t in enumerate(leaves(device, (5, 3), 3, (5, 3)))
    ]
    x, bias, residual = inputs
    out = torchops.bias_act(x * 1, bias, row.act, row.params, residual=residual, inplace=inplace)
    torch.testing.assert_close(
        torch.autograd.grad(out.sum(), inputs[needed]),
        torch.autograd.grad(row.stock(x + bias + residual).sum(), inputs[needed]),
    )


@each_kind
def test_differentiable_backward_keeps_mixed_dtypes(device, row):
    x = torch.randn(300, 4).to(device, torch.bfloat16).requires_grad_()
    bias = torch.randn(4, device=device, requires_grad=True)
    out = torchops.bias_act(x, bias, row.act, row.params)
    grad = torch.rand_like(out)
    derived = torch.autograd.grad(out, (x, bias), grad, create_graph=True)
    fused = torch.autograd.grad(out, (x, bias), grad)
    torch.testing.assert_close(derived[0], fused[0])
    torch.testing.assert_close(derived[1], fused[1], rtol=1e-4, atol=1e-4)


def test_a_gradient_that_nobody_needs_is_not_computed(device):
    x, bias = (torch.randn(s, device=device, requires_grad=True) for s in ((5000, 512), 512))
    grad = torch.randn_like(x)

    def loops(out, inputs):
        return launches(lambda: torch.autograd.grad(out, inputs, grad, retain_graph=True))[0]

    out = torchops.bias_act(x, bias)
    assert "sum" in loops(out, [x, bias])
    assert "sum" not in loops(out, [x])
    assert loops(torchops.add_bias(x, bias), [x]) == []


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x, y: torchops.relu(x), id="relu"),
        pytest.param(torchops.add_bias, id="add_bias"),
        pytest.param(lambda x, y: torchops.bias_act(x, y, "gelu"), id="bias_act"),
        pytest.param(lambda x, y: torchops.gated(x), id="gated"),
        pytest.param(lambda x, y: torchops.binary(x, y, "mul"), id="binary"),
        pytest.param(lambda x, y: torchops.binary(x, 2, "add"), id="binary with a number"),
        pytest.param(lambda x, y: torchops.fill_(x * 1, y[0]), id="fill_"),
        pytest.param(torchops.elementwise(lambda x, y: x * y), id="formula"),
    ],
)
def test_a_backward_that_stops_at_the_output(function, create_graph):
    """The engine runs the output's node, and wants nothing of it."""
    x, y = leaves("cpu", (3, 4), 4)
    out = function(x, y)
    loss = (3 * out).sum()
    loops, _ = launches(lambda: loss.backward(inputs=[out], create_graph=create_graph))
    assert loops == []
    assert (out.grad == 3).all()
    assert x.grad is None
    assert y.grad is None


@each_inplace
def test_what_is_saved(device, inplace):
    def saved(function, *args, **kwargs):
        x = torch.randn(9, 7, device=device, requires_grad=True) * 1
        out, tensors = saved_by(lambda: function(x, *args, inplace=inplace, **kwargs))
        names = {bias.data_ptr(): "bias", x.data_ptr(): "x", out.data_ptr(): "output"}
        return [names.get(t.data_ptr(), f"{t.nbytes} bytes") for t in tensors]

    bias = torch.randn(7, device=device, requires_grad=True)
    assert saved(torchops.add_bias, bias) == []
    assert saved(torchops.relu) == ["8 bytes"]
    assert saved(torchops.relu, keep="output") == ["output"]
    assert saved(torchops.bias_act, bias, "leaky_relu", keep="output") == ["output"]
    assert saved(torchops.bias_act, bias, "leaky_relu", -1, keep="output") == ["8 bytes"]
    assert saved(torchops.bias_act, bias, "gelu") == ["252 bytes" if inplace else "x", "bias"]
    for act in ("neg", "floor", "sign"):
        assert saved(torchops.activation, act) == []
    for act in ("relu6", "hardtanh", "hardshrink"):
        assert saved(torchops.activation, act) == ["8 bytes"]
        assert saved(torchops.activation, act, keep="output") == ["output"]
    assert saved(torchops.activation, "clamp", (0, 1), keep="output") == ["8 bytes"]
    assert saved(torchops.activation, "threshold", (0, 1), keep="output") == ["8 bytes"]
    assert saved(torchops.activation, "leaky_relu", bias) == [
        "252 bytes" if inplace else "x",
        "bias",
    ]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_an_output_that_is_rounded_onto_a_kink_is_not_saved(device, dtype):
    x = torch.tensor([6, 0.25], dtype=dtype, device=device, requires_grad=True)
    bias = torch.tensor(-1e-5, device=device)
    torchops.bias_act(x, bias, "relu6", keep="output").sum().backward()
    assert_same(x.grad, [1, 1])
    out = torchops.activation(x, "hardtanh", (0.3, 0.6), keep="output")
    assert_same(torch.autograd.grad(out.sum(), x)[0], [0, 0])


@each_kind
@each_keep
def test_backward_leaves_what_is_saved_alone(device, row, keep):
    x, bias = leaves(device, (9, 7), 7)
    out, saved = saved_by(lambda: torchops.bias_act(x, bias, row.act, row.params, keep=keep))
    before = [tensor.clone() for tensor in saved]
    first, second = (torch.autograd.grad(out.sum(), (x, bias), retain_graph=True) for _ in range(2))
    torch.testing.assert_close([*saved, *second], [*before, *first], rtol=0, atol=0)


@each_keep
def test_two_calls_and_two_backwards_share_no_buffer(device, keep):
    x = torch.tensor([-1.0, 2], device=device, requires_grad=True)
    bias = torch.tensor([0.5, 0.5], device=device, requires_grad=True)
    loss = (torchops.bias_act(x, bias, keep=keep) + torchops.bias_act(x, bias, keep=keep)).sum()
    for expected in ([0, 2], [0, 4]):
        loss.backward(retain_graph=True)
        assert_same(x.grad, expected)
        assert_same(bias.grad, expected)


@pytest.mark.parametrize("grad_mode", [True, False])
def test_a_write_in_place_is_seen_by_earlier_ops(device, grad_mode):
    y = torch.tanh(*leaves(device, 4))
    with torch.set_grad_enabled(grad_mode):
        assert torchops.relu(y, inplace=True) is y
    assert y._version == 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@each_inplace
def test_a_later_write_is_seen_unless_a_mask_was_saved(device, inplace):
    (x,) = leaves(device, 4)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torchops.relu(x * 1, inplace, keep="output").neg_().sum().backward()
    torchops.relu(x * 1, inplace).neg_().sum().backward()
    assert_same(x.grad, -(x > 0).double())


@each_kind
@each_inplace
def test_a_node_called_outside_the_engine(device, row, inplace):
    x, grad = leaves(device, 4, 4)
    out = torchops.bias_act(x * 1, None, row.act, row.params, inplace=inplace)
    torch.testing.assert_close(out.grad_fn(grad), torch.autograd.grad(row.stock(x), x, grad)[0])


@each_kind
def test_gradcheck_in_place_under_a_dispatch_mode(device, row):
    def function(x, bias):
        base = x * 1
        left, right = base[:, :2], base[:, 2:]
        with FlopCounterMode(display=False):
            torchops.bias_act(left, bias, row.act, row.params, residual=right, inplace=True)
        return torch.cat([left, right, base], 1)

    inputs = leaves(device, (2, 4), (2,))
    assert gradcheck(function, inputs)
    assert gradgradcheck(function, inputs)


def test_hooks_run_once_in_a_differentiable_backward(device):
    (x,) = leaves(device, 4)
    calls = []
    x.register_hook(calls.append)
    torch.autograd.grad(torchops.bias_act(x, None, "gelu").sum(), x, create_graph=True)
    assert len(calls) == 1
