"""The sites at convolutions and Linears: their biases, odd widths, and packed results."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torchops
from tests.support.observing import ops_seen
from tests.support.small_modules import assert_same, launched, module_of, patterns
from torchops._fuse import products, report, sizes
from torchops._fuse.products import adds_bias_apart

pytestmark = pytest.mark.usefixtures("every_site_runs")
ROWS = sizes.FORMULA.cpu // 8


def twins(stock, device, dtype=torch.float64):
    model = copy.deepcopy(stock.to(device, dtype))
    return model, stock, torchops.fuse(model)


def randn(*shape, device):
    return torch.randn(*shape, dtype=torch.float64, device=device)


def ran(found):
    return [site.pattern for site in found.sites if site.runs]


def adds_in_place(self, x):
    y = self.conv(x)
    y += x
    return y.relu_()


def adds_to_the_input(self, x):
    x += self.conv(x.clone())
    return x


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda self, x: self.conv(x), ["bias"]),
        (lambda self, x: F.silu(self.conv(x)), ["bias + silu"]),
        (lambda self, x: self.conv(x).tanh(), ["bias"]),
        (lambda self, x: x + self.conv(x), ["bias + residual"]),
        (adds_in_place, ["bias + residual + relu"]),
        (adds_to_the_input, ["bias"]),
        (lambda self, x: (x + self.conv(x)) / 2, ["formula of 3 ops"]),
        (lambda self, x: F.conv2d(x, self.conv.weight, bias=self.conv.bias), ["bias"]),
    ],
)
def test_a_convolution_leaves_its_bias_to_what_follows(device, layout, forward, expected):
    model, stock, found = twins(module_of(forward, conv=nn.Conv2d(8, 8, 1)), device)
    x = randn(4, 8, 32, 32, device=device).contiguous(memory_format=layout)
    assert_same(model, stock, x)
    # In float64 a GPU's convolution is contiguous, and a residual in another layout is added apart.
    if stock.conv(x).stride() == x.stride():
        assert ran(found) == expected
    assert model(x.clone()).stride() == stock(x.clone()).stride()


def test_a_convolution_without_a_batch_axis(device):
    model, stock, found = twins(nn.Sequential(nn.Conv2d(3, 5, 1), nn.ReLU()), device)
    assert_same(model, stock, randn(3, 5, 5, device=device))
    assert ran(found) == ["bias + relu"]


@pytest.mark.parametrize("bias", [torch.ones(1), torch.ones(3), torch.ones(4).double()])
@pytest.mark.parametrize("layer", [nn.Conv1d(8, 4, 1), nn.Linear(8, 4)], ids=["conv", "linear"])
def test_an_unusual_bias_is_left_to_its_layer(layer, bias):
    def outcome(module):
        module[0].bias = nn.Parameter(bias)
        try:
            return module(x).sum().item()
        except RuntimeError as error:
            return str(error)

    model, stock, _ = twins(nn.Sequential(copy.deepcopy(layer), nn.SiLU()), "cpu", torch.float32)
    x = torch.randn(ROWS, 8, 8)
    assert outcome(model) == outcome(stock)


def test_the_size_of_a_result_counts_strides_and_groups():
    x, weight, bias = torch.empty(1, 8, 16, 16), torch.empty(8, 2, 3, 3), torch.empty(8)
    options = {"stride": (2, 2), "groups": 4}
    reasons = [products.obstacle(x, weight, bias, sizes.Least(n, n), options) for n in (512, 513)]
    assert reasons == ["", report.TOO_SMALL]


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_depthwise_bias_is_a_site_only_where_it_is_a_pass(layout, monkeypatch):
    monkeypatch.setattr(products, "adds_bias_apart", adds_bias_apart)
    model, stock, _ = twins(nn.Sequential(nn.Conv2d(8, 8, 3, groups=8)), "cuda", torch.float32)
    x = torch.randn(2, 8, 9, 9, device="cuda").contiguous(memory_format=layout)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        stock(x)
    is_a_pass = any(event.name == "aten::add_" for event in profile.events())
    assert launched(model, x) == ["add_bias"] * is_a_pass


@pytest.mark.parametrize("act", [nn.GELU(), nn.SiLU(inplace=True), nn.ReLU(inplace=True)], ids=str)
def test_an_activation_takes_over_the_bias_of_a_linear(device, act):
    layers = (
        nn.Linear(8, 8),
        act,
        nn.Linear(8, 8),
        nn.Softmax(-1),
        nn.Linear(8, 8, False),
        nn.ReLU(),
    )
    model, stock, found = twins(nn.Sequential(*layers), device)
    x = randn(2, ROWS // 2, 8, device=device)
    name = type(act).__name__.lower()
    assert launched(model, x) == [f"bias_act({name})"]
    assert ran(found) == [f"bias + {name}"]
    assert_same(model, stock, x)


def reads_it_again(self, x):
    y = self.a(x)
    return F.relu(y), y


@pytest.mark.parametrize(
    "forward", [reads_it_again, lambda self, x: F.silu(self.a(x)) * self.a(x)], ids=["read", "gate"]
)
def test_a_linear_keeps_a_bias_that_would_be_a_pass_of_its_own(forward):
    _, _, found = twins(module_of(forward, a=nn.Linear(8, 8)), "cpu")
    assert not any("bias" in pattern for pattern in patterns(found.fused))


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Intercepted(nn.Linear):
    def _call_impl(self, x):
        return 2 * super()._call_impl(x)


@pytest.mark.parametrize(
    "change",
    [
        lambda model, patch: model[0].register_forward_hook(lambda module, args, y: y * 2),
        lambda model, patch: setattr(model[0], "bias", None),
        lambda model, patch: setattr(model[0], "__class__", Doubled),
        lambda model, patch: setattr(model[0], "__class__", Intercepted),
        lambda model, patch: setattr(model[0], "forward", torch.sin),
        lambda model, patch: nn.utils.parametrizations.weight_norm(model[0]),
        lambda model, patch: model.__setitem__(1, nn.Softmax(-1)),
        lambda model, patch: patch.setattr(F, "linear", lambda x, w, b=None: x @ w.T - b),
        lambda model, patch: patch.setattr(nn.Linear, "forward", lambda m, x: x * m.bias),
    ],
)
def test_a_linear_may_change_after_fuse(change, monkeypatch):
    model, stock, _ = twins(nn.Sequential(nn.Linear(8, 8), nn.GELU()), "cpu")
    x = randn(ROWS, 8, device="cpu")
    assert launched(model, x) == launched(model, x) == ["bias_act(gelu)"]
    for each in (model, stock):
        change(each, monkeypatch)
    assert_same(model, stock, x)


def test_a_bias_may_be_written_before_the_backward(device):
    model, stock, _ = twins(nn.Sequential(nn.Linear(8, 8), nn.GELU()), device)
    x, gradients = randn(ROWS, 8, device=device), []
    for each in (model, stock):
        loss = each(x).sum()
        each[0].bias.detach().add_(1)
        gradients.append(torch.autograd.grad(loss, [*each.parameters()]))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    "layers",
    [
        nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True)),
        module_of(lambda self, x: (self.conv(x) + x).relu_(), conv=nn.Conv1d(8, 8, 1)),
    ],
    ids=["linear", "conv"],
)
def test_a_product_that_selective_checkpointing_keeps_is_not_written(device, layers):
    def checkpointed(module):
        kept = [torch.ops.aten.mm.default, torch.ops.aten.convolution.default]
        contexts = functools.partial(create_selective_checkpoint_contexts, kept)
        return lambda_of(
            module, lambda x: checkpoint(module, x, use_reentrant=False, context_fn=contexts)
        )

    model, stock, found = twins(copy.deepcopy(layers), device)
    assert_same(model, stock, x := randn(ROWS // 8, 8, 8, device=device))
    assert ran(found)
    assert_same(checkpointed(model), checkpointed(stock), x)


def test_an_add_that_broadcasts(device):
    def forward(self, x):
        return (x + self.a(x.mean((2, 3)))[:, :, None, None]).flip(0)

    model, stock, found = twins(module_of(forward, a=nn.Linear(8, 8)), device)
    assert_same(model, stock, randn(4, 8, 32, 32, device=device))
    assert ran(found) == ["add that broadcasts"]


@pytest.fixture
def every_width_is_slow(monkeypatch):
    monkeypatch.setattr(products, "obstacle_on_device", lambda x, weight: "")


@pytest.mark.usefixtures("every_width_is_slow")
@pytest.mark.parametrize("has_bias", [True, False])
def test_a_padded_linear_gives_the_stock_result(device, has_bias):
    model, stock, found = twins(nn.Sequential(nn.Linear(256, 1027, has_bias)), device)
    x = randn(2, 128, 256, device=device)
    assert_same(model, stock, x)
    assert ran(found) == [products.PADDED]
    assert model(x).is_contiguous()
    assert model(x).mul_(2).untyped_storage().nbytes() == stock(x).nbytes
    assert_same(lambda_of(model, lambda x: checkpoint(model, x, use_reentrant=False)), stock, x)

    def curvature(module):
        (slope,) = torch.autograd.grad(module(x).sin().sum(), module[0].weight, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [*module.parameters()])

    torch.testing.assert_close(curvature(model), curvature(stock))
    model(x[:1])
    assert found.sites[0].reason == report.TOO_SMALL


def lambda_of(model, forward):
    return module_of(lambda self, x: forward(x), model=model)


def test_a_site_that_another_layout_or_dtype_would_run_is_tried_again():
    model, _, found = twins(nn.Sequential(nn.Conv2d(8, 8, 3, groups=8)), "cpu")
    x = randn(2, 8, 5, 5, device="cpu")
    assert (launched(model, x), found.sites[0].reason) == ([], report.DEPTHWISE)
    assert launched(model, x.contiguous(memory_format=torch.channels_last)) == ["add_bias"]


def test_a_cpu_does_not_pad():
    model, _, found = twins(nn.Sequential(nn.Linear(256, 1027)), "cpu", torch.bfloat16)
    assert not launched(model, torch.randn(256, 256).bfloat16())
    assert found.skipped[0].reason == report.NOT_ON_GPU


@pytest.mark.gpu
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
def test_a_padded_linear_under_autocast(half):
    def results(module, is_mixed=True):
        with torch.autocast("cuda", half, is_mixed):
            y = module(x)
        return y, *torch.autograd.grad(y.float().sin().sum(), [x, *module.parameters()])

    model, stock, found = twins(nn.Sequential(nn.Linear(256, 1027)), "cuda", torch.float32)
    x = torch.randn(512, 256, device="cuda", requires_grad=True)
    for ours, eager, exact in zip(
        results(model), results(stock), results(stock, False), strict=True
    ):
        assert (ours.dtype, ours.stride()) == (eager.dtype, eager.stride())
        assert (ours - exact).norm() <= 1.5 * (eager - exact).norm()
    assert ran(found) == [products.PADDED]


def attends(self, x):
    q, k, v = self.qkv(x).reshape(*x.shape[:2], 3, 2, 4).permute(2, 0, 3, 1, 4).unbind(0)
    self.seen = [(each.shape, each.stride(), each.storage_offset()) for each in (q, k, v)]
    return F.scaled_dot_product_attention(q, k, v)


def test_packed_heads_get_their_gradient_in_one_copy(device):
    model, stock, found = twins(module_of(attends, qkv=nn.Linear(8, 24)), device)
    x = randn(ROWS // 16, 16, 8, device=device)
    assert_same(model, stock, x)
    assert (ran(found), model.seen) == ([products.UNBIND], stock.seen)
    ours, theirs = (ops_seen(each(x).sum().backward).count("clone") for each in (model, stock))
    assert ours == theirs - 1


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.a(x).transpose(0, 2).unbind()[3],
        lambda self, x: self.a(x).permute(1, 2, 0).unbind(dim=-1)[1],
        lambda self, x: self.a(x)[:, ::2].transpose(0, 1).unbind(2)[0],
        lambda self, x: self.a(x).transpose(1, 1).unbind(0)[0],
    ],
)
def test_other_ways_to_unbind(device, forward):
    model, stock, found = twins(module_of(forward, a=nn.Linear(8, 8)), device)
    assert patterns(found.fused) == [products.UNBIND]
    x = randn(2, ROWS, 8, device=device)
    assert_same(model, stock, x)
    assert model(x).stride() == stock(x).stride()
