"""What `fuse` recognises in modules that it has never seen, and what it leaves alone."""

import copy
import functools
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchops
from tests.support.observing import ops_seen
from tests.support.small_modules import assert_same, launched, module_of, patterns, with_linears
from torchops._elementwise.trace import Input, trace
from torchops._fuse import classes, ops, sizes
from torchops._fuse.products import adds_bias_apart

pytestmark = pytest.mark.usefixtures("every_site_runs")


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
        lambda self, x: F.relu(x + 1),  # the stock ops save only the result
        lambda self, x: F.silu(x),
    ],
)
def test_what_is_not_a_formula_or_gains_nothing_keeps_its_class(forward):
    model = module_of(forward)
    kind = type(model)
    assert not torchops.fuse(model).fused
    assert type(model) is kind


POINTWISE = {
    (op.name, op.method or op.function.__module__): op
    for op in (*ops.FUNCTIONS.values(), *ops.METHODS.values(), *ops.OPERATORS.values())
    if op.name not in (*ops.SPLITS, *ops.RESHAPES, *ops.NOT_ELEMENTWISE, "dropout")
}


@pytest.mark.parametrize("op", POINTWISE.values(), ids=map(str, POINTWISE))
def test_each_op_of_a_site_is_one_that_elementwise_takes(op):
    def formula(x, y):
        others = {"masked_fill": (y > 0, 0.5), "to": (torch.float16,), "type_as": (y,)}
        others |= dict.fromkeys(("addcmul", "lerp"), (y, y))
        others |= dict.fromkeys(("clamp", "clip", "clamp_min", "clamp_max"), (0.5,))
        binary = ("add", "sub", "mul", "div", "pow", "maximum", "minimum", "lt", "le", "gt", "ge")
        others |= dict.fromkeys(binary, (y,))
        if op.name == "where":
            return op((x, x > 0, y) if op.method else (x > 0, x, y), ())
        return op((x * 2, *others.get(op.name, ())), ())

    def call(tensors, scalars):
        return formula(*tensors)

    inputs = [Input(torch.float32, 1, True)] * 2
    assert trace(op.name, formula, call, inputs, [], torch.device("cpu"))


def test_a_small_convolution_does_not_hide_a_large_one_of_the_same_input(monkeypatch):
    def forward(self, x):
        results = []
        for branch in self.branches:
            results.append(F.relu(branch(x)))
        return torch.cat(results, 1)

    monkeypatch.setattr(sizes, "BUILT_IN", sizes.Least(1024, 1024))
    branches = nn.ModuleList(nn.Conv2d(2, channels, 1) for channels in (2, 32, 2))
    stock, model, _ = with_linears(forward, branches=branches)
    x = torch.randn(1, 2, 8, 8)
    assert [launched(model, x) for _ in range(3)] == [["bias_act(relu)"]] * 3
    assert_same(model, stock, x)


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
    stock, model, report = with_linears(forward, device)
    assert len(report.fused) == 1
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
    stock, model, report = with_linears(lambda self, x: logged(gate(self, x)) * SCALE, "cpu")
    assert report.fused
    assert not CALLS
    x = torch.randn(3, 8)
    assert_same(model, stock, x)
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    assert_same(model, stock, x)
    assert len(CALLS) == 4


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
        assert torchops.fuse(model).fused
        assert_same(model, stock, torch.randn(2, 8))


def test_a_cached_property_is_not_evaluated():
    model = module_of(lambda self, x: x * self.noise + 1)
    type(model).noise = functools.cached_property(lambda self: torch.randn(3))
    type(model).noise.__set_name__(type(model), "noise")
    assert torchops.fuse(model).fused
    assert "noise" not in vars(model)


def test_checks_at_the_start_of_a_forward_still_raise():
    def forward(self, x):
        if x.shape[-1] != 8:
            raise ValueError(f"the width is {x.shape[-1]}")
        return gate(self, x)

    stock, model, report = with_linears(forward, "cpu")
    assert patterns(report.fused) == ["gate with silu"]
    assert_same(model, stock, torch.randn(2, 8))
    assert torchops.explain(model, torch.randn(2, 8))
    with pytest.raises(ValueError, match="the width is 5"):
        model(torch.randn(2, 5))


@pytest.mark.parametrize("act", [nn.LeakyReLU(0.2), nn.ReLU6(), nn.ReLU6(True), nn.Hardtanh()])
def test_an_output_that_the_stock_op_does_not_hold_may_be_written(device, act):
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
    stock, model, report = with_linears(forward, device)
    assert patterns(report.fused) == ["residual + relu"]
    assert_same(model, stock, torch.randn(3, 8, device=device))


def test_a_frozen_gate_holds_one_tensor():
    _, model, _ = with_linears(gate, "cpu")
    model.a.requires_grad_(False)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape), lambda x: x):
        model(torch.randn(3, 8))
    assert len(saved) == 2  # b's input, and the activated gate


@pytest.mark.parametrize(("p", "is_fused"), [(0.0, True), (0.5, False)])
def test_recompute_through_a_functional_dropout(p, is_fused):
    def forward(self, x):
        return self.b(F.dropout(F.silu(self.a(x)), p, self.training))

    _, model, _ = with_linears(forward, "cpu")
    assert ("silu, recomputed" in patterns(torchops.fuse(model, recompute=True).fused)) == is_fused


def test_a_graph_module_can_still_be_recompiled():
    stock, _, _ = with_linears(gate, "cpu")
    model = torch.fx.symbolic_trace(copy.deepcopy(stock))
    assert not torchops.fuse(model).fused
    model.recompile()
    assert_same(model, stock, torch.randn(3, 8))


def test_a_gate_that_broadcasts(device):
    stock, model, report = with_linears(lambda s, x: F.silu(s.a(x[:1])) * s.b(x), device)
    x = torch.randn(3, 8, device=device)
    assert launched(model, x) == ["elementwise(formula)"]
    assert patterns(report.fused) == ["gate with silu"]
    assert_same(model, stock, x)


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


def test_a_number_may_change_at_every_call():
    model = module_of(lambda s, x: x * torch.sigmoid(s.k * x), k=0.0)
    torchops.fuse(model)
    x = torch.randn(2, 8)
    for model.k in (*(i / 7 for i in range(40)), 1.702, 2.5):
        assert len(launched(model, x)) == 1
        torch.testing.assert_close(model(x), x * torch.sigmoid(model.k * x))


def test_a_convolution_on_a_cpu_keeps_its_own_bias(monkeypatch):
    monkeypatch.setattr("torchops._fuse.products.adds_bias_apart", adds_bias_apart)
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU())
    report = torchops.fuse(model)
    assert not launched(model, torch.randn(1, 3, 4, 4))
    assert not report.fused
    assert "adds its own bias" in report.skipped[0].reason


def test_a_failure_leaves_the_model_as_it_was(monkeypatch):
    model = nn.ModuleList(nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU()) for _ in range(3))
    change = classes.change

    def interrupted(module, kind, twins):
        if module is model[2] and kind is not nn.Sequential:
            raise KeyboardInterrupt
        return change(module, kind, twins)

    monkeypatch.setattr(classes, "change", interrupted)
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
    assert b"Twin" not in pickle.dumps(model)


def test_a_tuple_that_is_made_from_a_generator():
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


def halves(self, x):
    gate, up = self.wide(x).chunk(2, dim=-1)
    return F.silu(gate) * up


def halves_swapped(self, x):
    up, gate = torch.chunk(self.wide(x), 2, -1)
    return up * F.gelu(gate)


def halves_by_split(self, x):
    gate, up = self.wide(x).split([8, 8], dim=-1)
    return up * F.silu(gate)


def halves_by_slices(self, x):
    both = self.wide(x)
    width = both.shape[-1] // 2
    return F.silu(both[..., :width]) * both[..., width:]


def halves_of_rows(self, x):
    gate, up = self.wide(x).chunk(2, 0)
    return gate.sigmoid() * up


def interleaved(self, x):
    both = self.wide(x)
    gate, up = both[..., ::2], both[..., 1::2]
    return F.silu(gate) * up


@pytest.mark.parametrize(
    ("forward", "op"),
    [
        *((f, "gated(silu)") for f in (halves, halves_by_split, halves_by_slices)),
        *((f, "elementwise(formula)") for f in (halves_swapped, halves_of_rows, interleaved)),
    ],
)
def test_a_gate_on_two_halves_has_one_packed_gradient(device, forward, op):
    stock, model, report = with_linears(forward, device, wide=nn.Linear(8, 16))
    x = torch.randn(6, 8, device=device)
    assert launched(model, x) == [op]
    assert [site.pattern[:9] for site in report.fused] == ["gate with"]
    assert not {"cat", "slice_backward"} & {*ops_seen(model(x).sum().backward)}
    assert_same(model, stock, x)


def test_a_half_that_is_read_again_gets_its_own_gradient(device):
    def forward(self, x):
        gate, up = self.wide(x).chunk(2, -1)
        y = F.silu(gate) * up
        up.register_hook(lambda grad: grad * 3)
        return y

    stock, model, _ = with_linears(forward, device, wide=nn.Linear(8, 16))
    x = torch.randn(6, 8, device=device)
    assert launched(model, x) == ["gated(silu)"]
    assert_same(model, stock, x)
