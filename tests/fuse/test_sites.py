"""What `fuse` recognises in modules that it has never seen, and what it leaves alone."""

import copy
import functools
import math
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchops
from torchops._fuse import classes
from torchops._fuse.sites import convolution as kernels


def module_of(forward, **attributes):
    module = type("Custom", (nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def assert_same(model, stock, x):
    def results(module):
        torch.manual_seed(1)
        random.seed(1)
        leaf = x.clone().requires_grad_()
        y = module(leaf.clone())
        return y, torch.autograd.grad(
            y.sin().sum(), [leaf, *module.parameters()], allow_unused=True
        )

    torch.testing.assert_close(results(model), results(stock))


def patterns(sites):
    return [site.pattern for site in sites]


def cdf(x):
    return 0.5 * (1 + torch.erf(x / math.sqrt(2)))


@pytest.mark.parametrize(
    ("name", "forward"),
    [
        ("gelu", lambda self, x: x * cdf(x)),
        ("gelu_tanh", lambda self, x: x * torch.sigmoid(1.5957691216 * (x + 0.044715 * x**3))),
        ("quick_gelu", lambda self, x: x / (1 + (-1.702 * x).exp())),
        ("silu", lambda self, x: x.sigmoid() * x),
        ("mish", lambda self, x: x * F.softplus(x).tanh()),
        ("relu2", lambda self, x: F.relu(x).square()),
    ],
)
def test_a_builtin_is_known_however_it_is_written(device, name, forward):
    stock, model = module_of(forward), module_of(forward)
    assert patterns(torchops.fuse(model).fused) == [name]
    x = torch.randn(4, 9, device=device) * 3
    assert [launch.op for launch in torchops.explain(model, x)] == [f"activation({name})"]
    assert_same(model, stock, x)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x * torch.sigmoid(1.7021 * x),
        lambda self, x: (x * cdf(x)).clamp(max=1e7),
        lambda self, x: torch.where((x - 0.5).abs() < 1e-4, x, x * x.sigmoid()),
    ],
)
def test_a_near_miss_is_not_taken_for_a_builtin(forward):
    (site,) = torchops.fuse(module_of(forward)).fused
    assert site.pattern.startswith("formula")


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x * x.sigmoid().detach(),
        lambda self, x: (x > 0) * 2,
        lambda self, x: x * 2 > 1,
        lambda self, x: x * torch.rsqrt(x.square().mean(-1, keepdim=True)),
        lambda self, x: x.mul_(2).add(1),
        lambda self, x: F.relu(x + 1),  # the stock ops save only the result
        lambda self, x: F.gelu(x),
    ],
)
def test_what_is_not_a_formula_or_gains_nothing_keeps_its_class(forward):
    model = module_of(forward)
    kind = type(model)
    assert not torchops.fuse(model).fused
    assert type(model) is kind


def test_each_op_of_a_formula_is_one_that_elementwise_takes():
    from torchops._elementwise.trace import Input, trace

    binary = {"add", "sub", "mul", "div", "truediv", "pow", "maximum", "minimum"}
    numbers = {"clamp", "clip", "clamp_min", "clamp_max"}
    for target, name in formulas._POINTWISE.items():
        if name in (*formulas._COMPARISONS, "where"):
            continue

        def formula(x, target=target, name=name):
            return target(x, *[x] * (name in binary), *[0.5] * (name in numbers))

        def call(tensors, scalars, formula=formula):
            return formula(*tensors)

        assert trace(name, formula, call, [Input(torch.float32, 1, True)], [], torch.device("cpu"))


def test_integers_take_the_stock_formula():
    model = module_of(lambda self, x: x * x + 1)
    assert torchops.fuse(model).fused
    assert torch.equal(model(torch.arange(3)), torch.tensor([1, 2, 5]))


SCALE = 1.0
CALLS = []


def logged(x):
    CALLS.append(x.shape)
    return x


def gate(self, x):
    return F.silu(self.a(x)) * self.b(x)


def gated_module(forward, device):
    stock = module_of(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 8)).to(device)
    model = copy.deepcopy(stock)
    return stock, model, torchops.fuse(model)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: gate(self, x) if x.sum() > 0 else -x,
        lambda self, x: gate(self, x) * (2 if torch.rand(()) > 0.5 else 3),
        lambda self, x: gate(self, x) * (2 if x.shape[0] > 3 else 3 if x.ndim == 2 else 4),
        lambda self, x: gate(self, x) * (2 if torch.is_grad_enabled() else 3),
        lambda self, x: gate(self, x)[1:, ::2] + torch.cat([x, x], dim=-1)[1:, :4],
    ],
)
def test_what_is_known_only_at_run_time_is_decided_then(device, forward):
    stock, model, report = gated_module(forward, device)
    assert patterns(report.fused) == ["gate with silu"]
    for rows, shift in ((2, 1), (2, -1), (5, 1), (5, -1)):
        x = torch.randn(rows, 8, device=device) + shift
        assert_same(model, stock, x)
        found = []
        for module in (model, stock):
            torch.manual_seed(rows + shift)
            with torch.no_grad():
                found.append(module(x))
        torch.testing.assert_close(*found)


def test_globals_are_read_and_helpers_run_at_each_call(monkeypatch):
    CALLS.clear()
    stock, model, report = gated_module(lambda self, x: logged(gate(self, x)) * SCALE, "cpu")
    assert report.fused
    assert not CALLS
    x = torch.randn(3, 8)
    assert_same(model, stock, x)
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    assert_same(model, stock, x)
    assert len(CALLS) == 4


def with_a_context(self, x):
    with torch.no_grad():
        return gate(self, x)


def with_a_write(self, x):
    self.last = x
    return gate(self, x)


def with_an_optional_result(self, x):
    y = self.a(x)
    return x if y is None else gate(self, y)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (with_a_context, "`with` block"),
        (with_a_write, "sets the attribute last"),
        (with_an_optional_result, "asks `is`"),
        (lambda self, x: gate(self, x) * random.random(), "calls the method random"),
    ],
)
def test_a_forward_that_cannot_be_followed_is_reported(forward, reason):
    model = module_of(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 8), act=nn.SiLU())
    state = random.getstate()
    report = torchops.fuse(model)
    assert not report.fused
    assert reason in report.skipped[0].reason
    assert reason in str(report)
    assert random.getstate() == state


def tapped(self, x):
    return F.relu(self.a(x) + x), self.tap


def tapped_into_a_list(self, x):
    return F.relu(self.a(x) + x) + self.taps[-1]


@pytest.mark.parametrize("forward", [tapped, tapped_into_a_list])
def test_what_a_hook_stores_during_the_forward_is_read_fresh(forward):
    def results(fuse):
        torch.manual_seed(0)
        model = module_of(forward, a=nn.Linear(8, 8), tap=None, taps=[torch.zeros(8)])
        if fuse:
            torchops.fuse(model)

        def store(module, args, output):
            model.tap = output.sum().item()
            model.taps.append(output)

        model.a.register_forward_hook(store)
        return [model(torch.randn(2, 8)) for _ in range(3)]

    torch.testing.assert_close(results(True), results(False))


def test_what_an_inner_layer_stores_is_read_fresh():
    def inner(self, x):
        self.aux = x.sum().item()
        return x * 2

    def outer(self, x):
        return F.relu(self.layers(x) + x) + sum(layer.aux for layer in self.layers)

    def read_by_index(self, x):
        first = self.layers[0]
        return F.relu(self.layers(x) + x) + first.aux

    for forward in (outer, read_by_index):
        stock = module_of(forward, layers=nn.Sequential(module_of(inner, aux=0.0)))
        model = copy.deepcopy(stock)
        assert torchops.fuse(model).skipped
        assert_same(model, stock, torch.randn(2, 8))


def test_a_cached_property_is_not_evaluated():
    model = module_of(lambda self, x: x * self.noise + 1)
    type(model).noise = functools.cached_property(lambda self: torch.randn(3))
    type(model).noise.__set_name__(type(model), "noise")
    assert not torchops.fuse(model).fused
    assert "noise" not in vars(model)


def test_checks_at_the_start_of_a_forward_still_raise():
    def forward(self, x):
        if x.shape[-1] != 8:
            raise ValueError(f"the width is {x.shape[-1]}")
        return gate(self, x)

    stock, model, report = gated_module(forward, "cpu")
    assert patterns(report.fused) == ["gate with silu"]
    assert_same(model, stock, torch.randn(2, 8))
    assert torchops.explain(model, torch.randn(2, 8))
    with pytest.raises(ValueError, match="the width is 5"):
        model(torch.randn(2, 5))


@pytest.mark.parametrize("act", [nn.LeakyReLU(0.2), nn.ReLU6(), nn.ReLU6(True), nn.Hardtanh()])
def test_an_output_that_the_stock_op_does_not_hold_may_be_written(device, act, monkeypatch):
    monkeypatch.setattr(kernels, "adds_bias_apart", lambda x: True)
    layers = nn.Conv2d(4, 4, 3), nn.Identity(), act, nn.Dropout(0.2, inplace=True)
    stock = nn.Sequential(*layers).to(device, torch.float64)
    model = copy.deepcopy(stock)
    assert torchops.fuse(model).fused
    assert_same(model, stock, torch.randn(2, 4, 5, 5, device=device, dtype=torch.float64))


def adds_by_a_method(self, x):
    y = self.a(x)
    y.add_(x)
    return F.relu(y, inplace=True)


@pytest.mark.parametrize("forward", [adds_by_a_method, lambda s, x: F.relu(x + 0.1 * s.a(x))])
def test_other_ways_to_write_a_residual(device, forward):
    stock, model, report = gated_module(forward, device)
    assert patterns(report.fused) == ["residual + relu"]
    assert_same(model, stock, torch.randn(3, 8, device=device))


def test_a_frozen_gate_holds_one_tensor():
    _, model, _ = gated_module(gate, "cpu")
    model.a.requires_grad_(False)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape), lambda x: x):
        model(torch.randn(3, 8))
    assert len(saved) == 2  # b's input, and the activated gate


@pytest.mark.parametrize(("p", "is_fused"), [(0.0, True), (0.5, False)])
def test_recompute_through_a_functional_dropout(p, is_fused):
    def forward(self, x):
        return self.b(F.dropout(F.gelu(self.a(x)), p, self.training))

    _, model, _ = gated_module(forward, "cpu")
    assert bool(torchops.fuse(model, recompute=True).fused) == is_fused


def test_a_graph_module_can_still_be_recompiled():
    stock, _, _ = gated_module(gate, "cpu")
    model = torch.fx.symbolic_trace(copy.deepcopy(stock))
    assert not torchops.fuse(model).fused
    model.recompile()
    assert_same(model, stock, torch.randn(3, 8))


def test_a_gate_that_broadcasts_gives_the_stock_result(device):
    stock, model, report = gated_module(lambda s, x: F.silu(s.a(x[:1])) * s.b(x), device)
    assert report.fused
    assert_same(model, stock, torch.randn(3, 8, device=device))


def test_a_sum_left_in_the_callers_tensor_stays_there():
    def forward(self, x, y):
        out = self.inner(x)
        out += y
        return F.relu(out)

    model = module_of(forward, inner=nn.Dropout(0.0))
    assert torchops.fuse(model).fused
    x = torch.zeros(4)
    assert torch.equal(model(x, -torch.ones(4)), torch.zeros(4))
    assert torch.equal(x, -torch.ones(4))


def test_a_number_that_keeps_changing_warns_and_stays_right():
    stock, model = (module.double() for module in gated_module(gate, "cpu")[:2])
    stock, model = (
        module_of(lambda s, x: gate(s, x) * s.k, a=m.a, b=m.b, k=0) for m in (stock, model)
    )
    torchops.fuse(model)

    def run():
        for stock.k in range(20):
            model.k = stock.k
            assert_same(model, stock, torch.randn(2, 8, dtype=torch.float64))

    with pytest.warns(UserWarning, match="runs unfused"):
        run()


def test_a_convolution_on_a_cpu_keeps_its_own_bias():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU())
    torchops.fuse(model)
    x = torch.randn(1, 3, 4, 4)
    assert not kernels.adds_bias_apart(x)
    assert not torchops.explain(model, x)


def test_a_failure_leaves_the_model_as_it_was(monkeypatch):
    model = nn.ModuleList(nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU()) for _ in range(3))
    become = classes.become

    def interrupted(module, kind):
        if module is model[2] and kind is not nn.Sequential:
            raise KeyboardInterrupt
        become(module, kind)

    monkeypatch.setattr(classes, "become", interrupted)
    with pytest.raises(KeyboardInterrupt):
        torchops.fuse(model)
    assert [type(block) for block in model] == [nn.Sequential] * 3


def test_bad_arguments():
    for function in (torchops.fuse, torchops.unfuse):
        with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module, but is a str"):
            function("model")
    with pytest.raises(TypeError, match="recompute must be True or False"):
        torchops.fuse(nn.ReLU(), recompute="yes")


def test_the_stored_form_of_a_fused_class():
    stored = b"ctorchops._fuse.classes\nblank\n(ctorch.nn.modules.container\nSequential\nI01\ntR."
    model = nn.Sequential(nn.Linear(2, 2), nn.GELU(), nn.Linear(2, 2))
    torchops.fuse(model, recompute=True)
    assert type(pickle.loads(stored)) is type(model)
    model(torch.ones(2))
    assert b"Programs" not in pickle.dumps(model)


def test_a_tuple_that_is_made_from_a_generator():
    """Python 3.14 compiles it with an `is`, which a forward may otherwise not have."""

    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.halves = nn.ModuleList([nn.Linear(2, 4), nn.Linear(2, 4)])

        def forward(self, x):
            both = tuple(half(x) for half in self.halves)
            return F.silu(both[0]) * both[1]

    stock, x = Gated(), torch.randn(3, 2)
    model = copy.deepcopy(stock)
    assert len(torchops.fuse(model).fused) == 1
    assert torchops.explain(model, x)
    torch.testing.assert_close(model(x), stock(x))
