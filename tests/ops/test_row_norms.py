"""layer_norm, rms_norm and their forms with an add: faults of other libraries, autograd, errors."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import gradcheck, gradgradcheck

import torchops
from tests.support.bounds import assert_close_in_float32, assert_same


def close(actual, expected):
    expected = torch.tensor(expected).expand(actual.shape)
    torch.testing.assert_close(actual.detach().cpu().float(), expected, rtol=0, atol=1e-4)


def leaves(device, *shapes, dtype=torch.float64):
    return [torch.randn(s, dtype=dtype, device=device, requires_grad=True) for s in shapes]


@pytest.mark.parametrize("width", [2, 96, 4098, 40000])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_variance_does_not_cancel(device, width, is_transposed):
    x = torch.tensor([30000.0, 30002.0], device=device).repeat(3, width // 2)
    x = x.T.contiguous().T if is_transposed else x
    close(torchops.layer_norm(x, [width], eps=0), [-1.0, 1.0] * (width // 2))


def test_padding_lanes_do_not_count(device):
    x = torch.tensor([[1.0, 2.0, 6.0]], device=device)
    close(torchops.layer_norm(x, [3], eps=0), [-0.9258, -0.4629, 1.3887])


@pytest.mark.parametrize("width", [7, 768])
def test_a_constant_row_gives_the_bias(device, width):
    x, bias = torch.full((4, width), 1000.1, device=device), torch.randn(width, device=device)
    assert_same(torchops.layer_norm(x, [width], None, bias), bias.expand_as(x))


def test_where_eps_goes(device):
    x = torch.tensor([0.001, 0.001], device=device)
    close(torchops.rms_norm(x, [2], eps=1e-6), 0.7071)
    close(torchops.rms_norm(x.bfloat16(), [2]), 0.9453)


def test_the_offset_is_added_in_float32(device):
    x, weight = torch.tensor([[1, 7], [0.003, 0.003]], dtype=torch.bfloat16, device=device)
    assert torchops.rms_norm(x, [2], weight, 0.0, offset=1.0)[1] == 1.40625
    assert_same(torchops.rms_norm(x, [2], offset=1.0), torchops.rms_norm(x, [2]))


def test_the_incoming_gradient_is_not_written(device):
    for both in (
        lambda x: torchops.rms_norm(x, [2], eps=0.0) + x,
        lambda x: sum(torchops.add_rms_norm(x, torch.zeros_like(x), [2], eps=0.0)),
    ):
        x = torch.tensor([3.0, 4.0], device=device, requires_grad=True)
        both(x).backward(grad := torch.tensor([1.0, 0.0], device=device))
        close(x.grad, [1.1810, -0.1358])
        assert_same(grad, [1.0, 0.0])


def test_a_nan_stays_in_its_row(device):
    x = torch.randn(5, 24, device=device)
    x[1, 3], x[3, 23] = torch.nan, torch.inf
    assert torchops.layer_norm(x, [24]).isnan().all(1).tolist() == [False, True, False, True, False]
    assert torchops.rms_norm(x, [24]).isnan().any(1).tolist() == [False, True, False, True, False]


@pytest.mark.parametrize("dtype", [None, torch.float32], ids=str)
def test_the_sum_is_normalised_as_it_is_stored(device, dtype):
    x, residual = torch.randn(2, 9, 100, device=device).bfloat16()
    out, total = torchops.add_layer_norm(x, residual, [100], dtype=dtype)
    assert_same(total, x + residual)
    assert_same(out, torchops.layer_norm(total, [100], dtype=dtype))


CALLS = {
    "layer_norm": (lambda x, w, b: torchops.layer_norm(x, [5], w, b), [(2, 3, 5), (5,), (5,)]),
    "over two axes": (
        lambda x, w, b: torchops.layer_norm(x.mT, [5, 3], w, b),
        [(2, 3, 5), (5, 3), (2, 5, 3)],
    ),
    "adaLN": (
        lambda x, w, b: torchops.layer_norm(x, [5], w, b, offset=1.0),
        [(2, 3, 5), (2, 1, 5), (2, 1, 5)],
    ),
    "rms_norm": (lambda x, w: torchops.rms_norm(x, [5], w, offset=1.0), [(2, 3, 5), (5,)]),
    "no parameters": (lambda x: torchops.layer_norm(x, [5]), [(5,)]),
    "add_layer_norm": (
        lambda x, r, w, b: torchops.add_layer_norm(x, r, [5], w, b),
        [(3, 5), (3, 5), (5,), (5,)],
    ),
    "add_rms_norm": (lambda x, r, w: torchops.add_rms_norm(x, r, [5], w), [(3, 5), (3, 5), (5,)]),
    "of one tensor twice": (lambda x: torchops.add_rms_norm(x, x, [5]), [(3, 5)]),
    "with a copy saved": (
        lambda x, r: torch.ops.torchops.add_rms_norm(x, r, [5], saves_copy=True),
        [(3, 5), (3, 5)],
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_first_and_second_derivatives(device, name):
    function, shapes = CALLS[name]
    inputs = leaves(device, *shapes)
    assert gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True)


@pytest.mark.parametrize("name", ["layer_norm", "add_rms_norm"])
def test_opcheck(device, name):
    x, residual, weight = leaves(device, (3, 8), (3, 8), (8,), dtype=torch.float32)
    args = (x, [8], weight) if name == "layer_norm" else (x, residual, [8], weight)
    torch.library.opcheck(getattr(torch.ops.torchops, name).default, args)


def stock_add_rms_norm(x, residual, row, weight):
    return F.rms_norm(total := x + residual, row, weight), total


@pytest.mark.parametrize("way", ["hook", "retain_grad", "grad", "grad of a gradient"])
def test_the_sum_has_its_whole_gradient_for_whoever_looks(device, way):
    inputs, found = leaves(device, (3, 8), (3, 8), (8,)), []
    for add_norm in (torchops.add_rms_norm, stock_add_rms_norm):
        out, total = add_norm(*inputs[:2], [8], inputs[2])
        loss = (out * total.sin()).sum()
        if way == "hook":
            total.register_hook(lambda grad: 2 * grad)
        elif way == "retain_grad":
            total.retain_grad()
        elif way == "grad of a gradient":
            loss = torch.autograd.grad(loss, inputs[0], create_graph=True)[0].square().sum()
        grads = torch.autograd.grad(loss, inputs + [total] * way.startswith("grad"))
        found.append([*grads, total.grad if way == "retain_grad" else None])
    torch.testing.assert_close(*found)


def test_a_backward_of_the_sum_alone_needs_nothing_that_was_saved(device):
    x, residual, weight = leaves(device, (3, 8), (3, 8), (8,))
    out, total = torchops.add_rms_norm(x, residual, [8], weight)
    out.square().sum().backward()
    (grad,) = torch.autograd.grad(total.mul_(2).sum(), x)
    assert_same(grad, torch.full_like(x, 2))


def test_the_drop_ins_take_what_only_pytorch_does():
    nested = torch.nested.nested_tensor([torch.randn(2, 4), torch.randn(3, 4)])
    assert_same(torchops.nn.LayerNorm(4)(nested)[1], nn.LayerNorm(4)(nested)[1])
    x, options = torch.randn(3, 4, dtype=torch.complex64), {"elementwise_affine": False}
    assert_same(torchops.nn.RMSNorm(4, **options)(x), nn.RMSNorm(4, **options)(x))


def test_an_rms_norm_keeps_channels_last_as_pytorchs_does(device):
    x = torch.randn(2, 3, 4, 8, device=device).contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(torchops.rms_norm(x, [8]), F.rms_norm(x, [8]), check_stride=x.is_cpu)


def test_an_add_and_its_norm_take_one_launch_each_way(device):
    x, residual = leaves(device, (3, 8), (3, 8))
    launches = torchops.explain(
        lambda: sum(torchops.add_layer_norm(x, residual, [8])).square().sum().backward()
    )
    assert [launch.op for launch in launches] == ["add_layer_norm", "add_layer_norm backward"]


def test_the_sum_of_constants_is_a_constant(device):
    x, (weight,) = torch.randn(3, 8, device=device).double(), leaves(device, (8,))
    out, total = torchops.add_rms_norm(x, x, [8], weight)
    assert (out.requires_grad, total.requires_grad) == (True, False)


def test_what_a_backward_saves(device):
    x, residual, weight, bias = leaves(device, (6, 8), (6, 8), (8,), (8,))
    saved = {}
    with torch.autograd.graph.saved_tensors_hooks(
        lambda each: saved.setdefault(each.data_ptr(), each.detach()), lambda each: each
    ):
        out, total = torchops.add_layer_norm(x, residual, [8], weight, bias)
    assert [*saved.pop(total.data_ptr()).shape, *saved.pop(weight.data_ptr()).shape] == [6, 8, 8]
    assert [each.shape for each in saved.values()] == [(6, 2)]
    out.add_(1).sum().backward()  # the result is not saved, and so may be written


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_dtypes_and_strides_under_autocast(device, name, dtype):
    x = torch.randn(2, 5, 3, 8, device=device, dtype=dtype).transpose(1, 2)
    weight = torch.randn(8, device=device)
    with torch.autocast(device, torch.bfloat16):
        found, stock = (getattr(kit, name)(x, [8], weight) for kit in (torchops, F))
        with torchops.force(kernel="reference"):
            by_reference = getattr(torchops, name)(x, [8], weight)
    torch.testing.assert_close(found, stock)
    torch.testing.assert_close(by_reference, found, check_stride=True)
    assert found.is_contiguous()


@pytest.mark.parametrize("shape", [(0, 4), (3, 0)], ids=str)
def test_empty(device, shape):
    x, weight, bias = inputs = leaves(device, shape, shape[1:], shape[1:])
    out, _ = torchops.add_layer_norm(x, x, shape[1:], weight, bias)
    for grad, like in zip(torch.autograd.grad(out.sum(), inputs), inputs, strict=True):
        assert_same(grad, torch.zeros_like(like))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: torchops.layer_norm(x, [3]), r"normalized_shape=\[3\].* of size \[3, 4\]"),
        (lambda x: torchops.rms_norm(x, []), "at least 1-dimensional"),
        (lambda x: torchops.rms_norm(x, [4], x[0, :2]), r"weight .* \[4\].* has shape \[2\]"),
        (lambda x: torchops.layer_norm(x, [4], None, x[:2]), r"bias of shape \[2, 4\] does not"),
        (lambda x: torchops.add_rms_norm(x, x[0], [4]), r"residual has shape \[4\]"),
        (lambda x: torchops.layer_norm(x.long(), [4]), "input must be float16.* but is int64"),
        (lambda x: torchops.rms_norm(x, [4], dtype=torch.int8), "dtype must be float16"),
        (lambda x: torchops.rms_norm(x, [4], x[0].to("meta")), "weight is on meta"),
    ],
)
def test_errors(device, call, message):
    with pytest.raises(RuntimeError, match=message):
        call(torch.ones(3, 4, device=device))


class Block(nn.Module):
    """A small transformer's steps, from torchops or from stock ops."""

    def __init__(self, kit):
        super().__init__()
        self.is_ours = kit is torchops.nn
        self.embed, self.mix, self.head = nn.Embedding(50, 32), nn.Linear(32, 32), nn.Linear(32, 50)
        self.first, self.last, self.loss = (
            kit.RMSNorm(32),
            kit.LayerNorm(32),
            kit.CrossEntropyLoss(),
        )
        self.weight = nn.Parameter(torch.ones(32))
        self.register_buffer("angles", torch.outer(torch.arange(12), torch.rand(16)).repeat(1, 2))

    def forward(self, tokens):
        x, cos, sin = self.embed(tokens), self.angles.cos(), self.angles.sin()
        h = self.mix(self.first(x))
        if self.is_ours:
            y, x = torchops.add_rms_norm(
                torchops.rotary(h, cos, sin).cumsum(1), x, [32], self.weight
            )
        else:
            h = h * cos + torch.cat((-h[..., 16:], h[..., :16]), -1) * sin
            y, x = stock_add_rms_norm(h.cumsum(1), x, [32], self.weight)
        return self.loss(
            self.head(self.last(x + y.tanh())).flatten(0, 1), tokens.roll(1, 1).flatten()
        )


def test_training_beside_the_stock_model(device):
    stock = Block(nn).to(device)
    ours = Block(torchops.nn).to(device)
    ours.load_state_dict(copy.deepcopy(stock.state_dict()))
    tokens, curves = torch.randint(50, (8, 12), device=device), []
    for model in (ours, stock):
        optimizer, curve = torch.optim.SGD(model.parameters(), 0.5), []
        for _ in range(40):
            optimizer.zero_grad()
            (loss := model(tokens)).backward()
            optimizer.step()
            curve.append(loss.detach())
        curves.append(torch.stack(curve))
    assert curves[0][-1] < curves[0][0] / 4
    assert_close_in_float32(*curves, steps=40)
