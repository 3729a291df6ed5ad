"""Whatever a model does between its steps, or around them, it sees what it would without `fuse`."""

import contextlib
import functools
import itertools
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from torch.utils.flop_counter import FlopCounterMode

import torchops
from tests.support.small_modules import (
    assert_same,
    gate,
    launched,
    module_of,
    residual,
    with_linears,
)

pytestmark = pytest.mark.usefixtures("every_site_runs")


@pytest.mark.parametrize(
    "forward",
    [
        lambda s, x: (-1) ** torch.arange(8.0, device=x.device) * x,
        lambda s, x: torch.where(x.bfloat16() <= -0.3, 0.0, x * 2),
        lambda s, x: x * torch.sigmoid(x) + torch.exp(-(((x - 0.5) / 0.3) ** 2)),
        lambda s, x: F.leaky_relu(x, s.k) * 2**0.5,
        lambda s, x: x.clamp(0, s.k) / s.k,
        lambda s, x: torch.add(x, x, alpha=s.k) * x,
        lambda s, x: F.relu(x, inplace=1) * 2,
        lambda s, x: (x > 0) * x.shape[0] * x,
        lambda s, x: torch.mul(x.detach() * 2, 3, out=torch.empty_like(x)) * x,
    ],
)
def test_odd_arithmetic(device, forward):
    stock, model, _ = with_linears(forward, device, k=torch.tensor(0.2))
    assert_same(model, stock, torch.randn(3, 8, device=device))


def test_a_child_sets_what_its_parent_reads_next(device):
    def results(is_fused):
        def fill(self, x):
            model.loss = x.square().mean()
            return x * 1

        torch.manual_seed(0)
        model = module_of(lambda s, x: F.relu(s.child(x) + x) + s.loss, child=module_of(fill))
        model.loss = 0
        assert not is_fused or torchops.fuse(model).fused
        return model(torch.randn(3, device=device))

    torch.testing.assert_close(results(True), results(False))


def test_a_hook_sets_the_next_activations_bound(device):
    def results(is_fused):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv1d(3, 3, 1), nn.Hardtanh(0.0, 6.0)).to(device)
        model[0].register_forward_hook(lambda _, x, y: setattr(model[1], "max_val", 0.1))
        assert not is_fused or torchops.fuse(model).sites
        return model(torch.randn(3, 9, device=device))

    torch.testing.assert_close(results(True), results(False))


@pytest.mark.parametrize("reach", [lambda y: y, lambda y: y[1:], lambda y: y.detach(), weakref.ref])
@pytest.mark.parametrize("shape", [(3, 8), (2, 3, 8)])
def test_a_gate_does_not_wait_for_a_layer_that_can_reach_its_input(device, reach, shape):
    stock, model, _ = with_linears(gate, device, act=nn.Sigmoid())
    x, kept = torch.randn(shape, device=device), []

    def write(module, args):
        y = kept.pop()
        if (y := y() if isinstance(y, weakref.ref) else y) is not None:
            y.detach().zero_()

    assert launched(model, x) == ["gated(sigmoid)"]
    for each in (stock, model):
        each.a.register_forward_hook(lambda module, args, y: kept.append(reach(y)))
        each.b.register_forward_pre_hook(write)
    assert not launched(model, x)
    assert_same(model, stock, x)


def test_a_sum_in_place_reaches_whoever_kept_the_tensor(device):
    stock, model, report = with_linears(residual, device, act=nn.ReLU())
    x, kept = torch.randn(3, 8, device=device), []
    for each in (stock, model):
        each.a.register_forward_hook(lambda module, args, y: kept.append(y))
        each(x)
    assert torch.equal(*kept)
    assert "other code can see" in report.skipped[0].reason


def test_a_fused_activation_whose_input_is_then_written(device):
    def forward(self, x):
        y = self.a(x)
        y += self.act(y)
        return self.b(y)

    act = module_of(lambda s, x: 1.7159 * torch.tanh(x * (2 / 3)))
    stock, model, _ = with_linears(forward, device, act=act)
    assert_same(model, stock, torch.randn(3, 8, device=device))


class Soften(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return F.softplus(args[0]) if function is F.relu else function(*args, **kwargs or {})


def test_a_function_mode_sees_the_stock_ops_but_a_default_device_is_no_obstacle(device):
    stock, model, _ = with_linears(residual, device, act=nn.ReLU())
    x = torch.randn(3, 8, device=device)
    with Soften():
        assert torch.equal(model(x), stock(x))
    with torch.device(device):
        assert launched(model, x) == ["bias_act(relu)"]


WATCHERS = {
    "nothing": lambda model: contextlib.nullcontext(),
    "hook": lambda model: model.act.register_forward_hook(lambda *_: None),
    "keeper": lambda model: model.a.register_forward_hook(lambda a, x, y: setattr(a, "y", y)),
    "counter": lambda model: FlopCounterMode(display=False),
    "mode": lambda model: torch.overrides.BaseTorchFunctionMode(),
}


@pytest.mark.parametrize(("first", "second"), list(itertools.product(WATCHERS, repeat=2)))
def test_a_checkpoint_runs_again_as_it_ran_first(device, first, second):
    def gradients(model):
        with WATCHERS[first](model):
            loss = checkpoint(lambda x: model(model(x)), x, use_reentrant=False).sum()
        with WATCHERS[second](model):
            loss.backward(retain_graph=True)
        loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    stock, model, report = with_linears(gate, device, act=nn.SiLU())
    x = torch.randn(3, 8, device=device)
    torch.testing.assert_close(gradients(model), gradients(stock))
    assert bool(report.sites[0].runs) == (first == "nothing")


def test_recompute_stands_down_for_a_linear_with_code_of_its_own():
    class Quantised(nn.Linear):
        def forward(self, x):
            x.data.round_()
            return super().forward(x)

    stock, model, _ = with_linears(
        lambda s, x: s.c(F.gelu(s.a(x))), recompute=True, c=Quantised(8, 8)
    )
    assert_same(model, stock, torch.randn(3, 8))


@pytest.mark.parametrize(
    "forward",
    [lambda s, x: s.b(F.relu(s.a(x) + x).sigmoid() * x), lambda s, x: s.b(F.relu(s.conv(x)))],
)
def test_selective_checkpointing_that_saves_every_op(device, forward):
    def gradients(model):
        policy = lambda *args, **kwargs: CheckpointPolicy.MUST_SAVE  # noqa: E731
        contexts = functools.partial(create_selective_checkpoint_contexts, policy)
        loss = checkpoint(model, x, use_reentrant=False, context_fn=contexts).sin().sum()
        return torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)

    stock, model, report = with_linears(forward, device, conv=nn.Conv1d(3, 3, 1))
    x = torch.randn(3, 8, device=device)
    torch.testing.assert_close(gradients(model), gradients(stock))
    assert all(site.runs for site in report.fused)


@pytest.mark.parametrize("has_autocast", [False, True])
def test_a_parametrized_weight_is_computed_once(device, has_autocast):
    _, model, _ = with_linears(lambda s, x: s.b(F.silu(s.a(x)) * x), device, recompute=True)
    calls = []
    nn.utils.parametrize.register_parametrization(model.b, "weight", nn.Identity())
    model.b.parametrizations.weight[0].register_forward_hook(lambda *_: calls.append(1))
    with torch.autocast(device, enabled=has_autocast):
        assert launched(model, torch.randn(3, 8, device=device))
    assert len(calls) == 1


def test_a_buffer_is_read_after_the_write_to_it(device):
    def forward(self, x):
        y = self.state.detach()
        y += x.detach()
        return F.relu(y) * self.state.sigmoid() * x

    stock, model, _ = with_linears(forward, device, state=nn.Buffer(torch.zeros(3, 8)))
    assert_same(model, stock, torch.randn(3, 8, device=device))


def test_one_channel_is_not_taken_to_come_last(device):
    stock, model, _ = with_linears(lambda s, x: F.relu(x + x.flip(0)), device)
    x = torch.randn(2, 4, 4, 1, device=device).permute(0, 3, 1, 2)
    assert model(x).stride() == stock(x).stride()


def test_a_layer_that_a_gate_waits_for_leaves_gradients_off(device):
    def forward(self, x):
        gate, up = F.silu(self.a(x)), self.b(x)
        torch.set_grad_enabled(True)
        return gate * up

    stock, model, _ = with_linears(forward, device)
    for each in (stock, model):
        each.b.register_forward_hook(lambda *_: torch.set_grad_enabled(False) and None)
    assert_same(model, stock, torch.randn(3, 8, device=device))


def test_a_loop_does_not_keep_the_tensors_of_every_turn():
    def forward(self, x):
        total = x
        for layer in self.layers:
            total = total + (x @ layer.weight) * 0.5
        return total

    x = torch.randn(2**12, 8)
    stock, model, _ = with_linears(forward, layers=nn.ModuleList(nn.Linear(8, 8) for _ in range(5)))
    assert launched(model, x) == ["elementwise(formula)"] * 5
    torch.testing.assert_close(model(x), stock(x))
