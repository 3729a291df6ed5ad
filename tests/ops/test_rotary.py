"""rotary: faults of other libraries, autograd and errors."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import torchops
from tests.support.bounds import assert_same


@pytest.mark.parametrize(
    ("turned", "interleaved", "expected"),
    [(4, False, [-3, -4, 1, 2]), (4, True, [-2, 1, -4, 3]), (2, False, [-2, 1, 3, 4])],
)
def test_a_quarter_turn(device, turned, interleaved, expected):
    x, sin = torch.arange(1.0, 5.0, device=device), torch.ones(turned, device=device)
    assert_same(torchops.rotary(x, 0 * sin, sin, interleaved=interleaved), expected)


def test_a_table_for_each_sample(device):
    x = torch.tensor([[1.0, 0.0]] * 2, device=device)
    cos = torch.tensor([[1.0, 1.0], [0.0, 0.0]], device=device)
    assert_same(torchops.rotary(x, cos, 1 - cos), [[1, 0], [0, 1]])


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("turned", [6, 4])
def test_first_and_second_derivatives(device, interleaved, turned):
    inputs = [
        torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
        for shape in ((2, 3, 6), (3, turned), (2, 1, turned))
    ]

    def function(*inputs):
        return torchops.rotary(*inputs, interleaved=interleaved)

    assert gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True)
    assert gradgradcheck(function, [inputs[0], inputs[1].detach(), inputs[2].detach()])


def test_opcheck(device):
    x = torch.randn(2, 5, 3, 8, device=device).transpose(1, 2).requires_grad_()
    torch.library.opcheck(
        torch.ops.torchops.rotary.default, (x, *torch.randn(2, 5, 4, device=device))
    )


def test_it_saves_only_the_tables_and_keeps_the_dtype(device):
    x = torch.randn(4, 3, 8, device=device).bfloat16().requires_grad_()
    (cos, sin), saved = torch.randn(2, 3, 8, device=device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.shape), id):
        assert torchops.rotary(x, cos, sin).dtype == torch.bfloat16
    assert saved == [(3, 8)] * 2


@pytest.mark.parametrize(
    ("cos", "sin", "message"),
    [
        ((3,), (3,), r"must be even and at most that of x, but cos has shape \[3\]"),
        ((10,), (10,), "must be even and at most that of x"),
        ((8,), (4,), "must have the same last axis"),
        ((5, 8), (8,), r"cos of shape \[5, 8\] does not broadcast to x of shape \[2, 3, 8\]"),
        ((8,), (), "sin must have an axis"),
    ],
)
def test_errors(device, cos, sin, message):
    with pytest.raises(RuntimeError, match=message):
        torchops.rotary(*(torch.ones(shape, device=device) for shape in ((2, 3, 8), cos, sin)))


VIEWS = {
    "expanded": lambda x: x[:1, :, :8].expand(3, 5, 8),
    "overlapping": lambda x: x[:, 0].unfold(1, 8, 4),
    "of a packed projection": lambda x: x[..., 8:16],
    "transposed heads": lambda x: x.view(5, 3, 24)[..., :8].transpose(0, 1),
}


@pytest.mark.parametrize("turned", [8, 4])
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_gives_the_same_result_and_layout_when_compiled(device, view, turned):
    x = torch.randn(3, 5, 24, device=device, requires_grad=True)
    cos, sin = (torch.randn(3, 5, turned, device=device, requires_grad=True) for _ in "cs")

    def function(x):
        return torchops.rotary(VIEWS[view](x), cos, sin)

    torch.compiler.reset()
    eager, compiled = function(x), torch.compile(function, backend="aot_eager", fullgraph=True)(x)
    torch.testing.assert_close(compiled, eager, check_stride=True)
    gradients = [torch.autograd.grad(y.sum(), (x, cos, sin)) for y in (compiled, eager)]
    torch.testing.assert_close(*gradients)
