"""A site is found in any forward, however it is written, and in the functions that it calls."""

import copy
import functools
import inspect
import linecache
import random
import traceback

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchops
from tests.support import architectures
from tests.support.small_modules import assert_same, launched, module_of, with_linears

pytestmark = pytest.mark.usefixtures("every_site_runs")


def gate(self, x):
    return F.silu(self.a(x)) * self.b(x)


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs).repeat(2, 1)

    return wrapper


def unwrapped(function):
    return lambda self, x: function(self, x).flip(0)


def with_other_arguments(self, x, /, mask=None, *rest, scale=2, **kwargs):
    return gate(self, x).repeat(scale, 1) if mask is None else mask


def with_a_context(self, x):
    with torch.autocast("cpu", enabled=False):
        y = F.silu(self.a(x))
        return y * self.b(x)


def with_a_handler(self, x):
    try:
        return gate(self, x)
    except ValueError:
        return x
    finally:
        self.last = x


def with_a_loop(self, x):
    turns = 0
    while not turns:
        x, turns = gate(self, x), turns + 1
    return x


def with_a_dict(self, x):
    return {"y": gate(self, x), "noise": random.random()}["y"]


def with_a_comprehension(self, x):
    return torch.stack([F.silu(a(x)) * b(x) for a, b in zip([self.a], [self.b], strict=True)])


def with_a_match(self, x):
    match x.dim():
        case 2:
            return gate(self, x)


def with_annotations_and_pairs(self, x):
    gate: torch.Tensor = self.a(x)
    gate, up = F.silu(gate), torch.einsum("bi,oi->bo", x, self.b.weight)
    return gate * up


class Processor:
    def __call__(self, owner, x, **kwargs):
        return gate(owner, x)


@doubled
def decorated_helper(gate, up):
    return F.silu(gate) * up


FORWARDS = {
    "decorator": doubled(doubled(gate)),
    "decorator without wraps": unwrapped(gate),
    "torch's decorator": torch.enable_grad()(gate),
    "decorated helper": lambda self, x: decorated_helper(self.a(x), self.b(x)),
    "processor": lambda self, x: self.processor(self, x, flag=True),
    "partial": lambda self, x: self.partial(self.a(x)) * self.b(x),
    "drop-in": lambda self, x: self.drop_in(self.a(x)) * self.b(x),
    "functional": lambda s, x: F.silu(F.linear(x, s.a.weight)) * F.linear(x, s.b.weight),
    "operators": lambda s, x: F.silu(x @ s.a.weight.T) * torch.cat([x @ s.b.weight.t()]),
    "getattr": lambda s, x: getattr(F, "silu")(s.a(x)) * s.b(x),  # noqa: B009
    "checkpointed method": lambda s, x: checkpoint(s.gate, x, use_reentrant=False),
    **{
        name: f
        for name, f in dict(globals()).items()
        if name.startswith("with_") and f is not with_linears
    },
}


@pytest.mark.parametrize("forward", FORWARDS.values(), ids=FORWARDS)
def test_a_gate_is_found(device, forward):
    members = {"processor": Processor(), "partial": functools.partial(F.silu, inplace=False)}
    stock, model, _ = with_linears(forward, device, drop_in=torchops.nn.SiLU(), **members)
    type(stock).gate = gate
    report, x = torchops.fuse(model), torch.randn(3, 8, device=device)
    assert_same(model, stock, x)
    assert launched(model, x.requires_grad_()) == ["gated(silu)"]
    assert [(site.pattern, site.runs > 0) for site in report.fused] == [("gate with silu", True)]


def test_super_properties_closures_and_private_names(device):
    shift = 1.0

    class Base(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.__reads = nn.Linear(8, 8), nn.Linear(8, 8), 0

        def __init_subclass__(cls):
            subclasses.append(cls)

        @property
        def reads(self):
            self.__reads += 1
            return self.__reads

        def forward(self, x):
            self.__reads += 10
            return F.silu(self.a(x)) * self.b(x)

    subclasses = []

    class Block(Base):
        def forward(self, x):
            return super().forward(x).roll(self.reads).add(shift)

    stock = Block().to(device)
    model, x = copy.deepcopy(stock), torch.randn(3, 8, device=device)
    torchops.fuse(model)
    shift = 2.0
    assert_same(model, stock, x)
    assert (model.reads, subclasses) == (stock.reads, [Block])
    assert launched(model, x) == ["gated(silu)"]


def test_a_loop_over_layers(device):
    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

    layers = nn.ModuleList([nn.Conv1d(3, 3, 1), nn.ReLU(), nn.Conv1d(3, 3, 1), nn.SiLU()])
    stock = module_of(forward, layers=layers).to(device)
    model, x = copy.deepcopy(stock), torch.randn(2, 3, 4, device=device)
    assert len(torchops.fuse(model).fused) == 2
    assert launched(model, x) == ["bias_act(relu)", "bias_act(silu)"]
    assert_same(model, stock, x)


EXPERTS = {
    "mixtral": {"num_local_experts": 2},
    "qwen3_moe": {"num_experts": 2, "moe_intermediate_size": 16},
    "gpt_oss": {"num_local_experts": 2, "head_dim": 8},
}


@pytest.mark.parametrize("way", ["eager", "batched_mm"])
@pytest.mark.parametrize("kind", EXPERTS)
def test_the_gates_of_experts(device, kind, way):
    settings = {"num_experts_per_tok": 2, "experts_implementation": way, **EXPERTS[kind]}
    stock = architectures.decoder(kind, **settings).to(device)
    model, given = (
        copy.deepcopy(stock),
        {"input_ids": architectures.tokens()["input_ids"].to(device)},
    )
    report = torchops.fuse(model)
    found, expected = (architectures.step_on(given, each) for each in (model, stock))
    architectures.assert_same_step(found, expected)
    ran = [site.module for site in report.fused if site.runs and "mlp" in site.module]
    assert ran == ["layers.0.mlp.experts", "layers.1.mlp.experts"], report


def define(text, file, is_cached):
    if is_cached:
        linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    names = {"F": F, "__name__": "defined"}
    exec(compile(text, file, "exec"), names)
    return names["forward"]


def test_a_forward_whose_source_is_missing_or_stale_is_left_and_reported():
    text = (
        "def forward(self, x):\n    assert x.dim(), x\n    return F.silu(self.a(x)) * self.b(x)\n"
    )
    assert with_linears(define(text, "<known>", True))[2].fused
    stale = define(text, "<stale>", False)
    define(text.replace("silu", "gelu"), "<stale>", True)
    for forward in (stale, define(text, "<missing>", False)):
        stock, model, report = with_linears(forward)
        assert type(model) is type(stock)
        assert "source cannot be found" in report.skipped[0].reason


def test_a_forward_that_looks_at_its_variables_is_left():
    def forward(self, x):
        y = F.silu(self.a(x))
        return y * self.b(x) + locals()["y"]

    stock, model, report = with_linears(forward)
    assert "locals()" in report.skipped[0].reason
    assert_same(model, stock, torch.randn(3, 8))


def test_errors_are_the_stock_ones_and_point_at_the_forward():
    def forward(self, x, y):
        return F.silu(self.a(x)) * y

    def failure(model, *args):
        with pytest.raises((RuntimeError, TypeError)) as caught:
            model(*args)
        frames = traceback.extract_tb(caught.tb)
        return str(caught.value), [frame.lineno for frame in frames if frame.name == "forward"]

    stock, model, _ = with_linears(forward)
    x = torch.ones(3, 8)
    for args in ((x, torch.ones(5)), (x, None), (x,), (x, x, x)):
        assert failure(model, *args) == failure(stock, *args)


def test_a_long_sequential_and_many_modules():
    layers = [layer for _ in range(1500) for layer in (nn.Conv1d(1, 1, 1), nn.ReLU())]
    model = nn.Sequential(*layers)
    report = torchops.fuse(model)
    assert len(launched(model, torch.ones(1, 1, 2))) == len(report.fused) == 1500
    assert len(str(report).splitlines()) == 3


def test_a_decorator_sees_the_signature_of_the_function():
    def with_names(function):
        @functools.wraps(function)
        def wrapper(*args):
            seen.append((inspect.getfullargspec(function).args, function.__code__.co_name))
            return function(*args)

        return wrapper

    seen = []
    _, model, _ = with_linears(with_names(gate))
    assert launched(model, torch.randn(3, 8)) == ["gated(silu)"]
    assert seen == [(["self", "x"], "gate")]


@doubled
def recursive(x, depth):
    return recursive(x, depth - 1) if depth else x


def with_a_pattern(self, x):
    y = F.silu(self.a(x)) * self.b(x)
    match x.dtype:
        case y.dtype:
            return recursive(y, x.dim())


def test_a_pattern_and_a_helper_that_calls_itself():
    stock, model, report = with_linears(with_a_pattern)
    assert_same(model, stock, torch.randn(3, 8))
    assert [site.runs for site in report.sites] == [1]


def test_slots_and_a_metaclass_that_registers_its_classes():
    class Registry(type):
        def __init__(cls, name, *args):
            names.append(name)

    names = []

    class Block(nn.Module, metaclass=Registry):
        __slots__ = ("extra",)
        forward = gate

    model = Block()
    model.a, model.b = nn.Linear(8, 8), nn.Linear(8, 8)
    torchops.fuse(model)
    assert launched(model, torch.randn(3, 8)) == ["gated(silu)"]
    assert names == ["Block"]


def test_a_fault_in_the_survey_skips_the_module(monkeypatch):
    monkeypatch.setattr("torchops._fuse.lookup.attribute", None)
    stock, model, report = with_linears(gate)
    assert "could not follow it (TypeError" in report.skipped[0].reason
    assert_same(model, stock, torch.randn(3, 8))


def test_a_lazy_layer_does_not_hide_the_sites_beside_it():
    _, model, report = with_linears(
        lambda s, x: gate(s, F.relu(s.lazy(x))), lazy=nn.LazyConv1d(3, 1)
    )
    assert launched(model, torch.randn(2, 8)) == ["gated(silu)"]
    assert [site.pattern for site in report.skipped] == ["relu"]


def mapped(function):
    return functools.wraps(function)(lambda *args: torch.vmap(function)(*args))


def counted(function):
    @functools.wraps(function)
    def wrapper(*args):
        function.calls = getattr(function, "calls", 0) + 1
        return function(*args)

    return wrapper


@pytest.mark.parametrize(
    "decorator", [mapped, counted, torch.compile(backend="eager", fullgraph=True)]
)
def test_decorators_that_transform_the_function_or_keep_state_on_it(decorator):
    def product(gate, up):
        return F.silu(gate) * up

    helper = decorator(product)
    stock, model, _ = with_linears(lambda s, x: helper(s.a(x), s.b(x)))
    assert_same(model, stock, torch.randn(3, 8))
    assert getattr(product, "calls", 2) == 2


def test_a_decorator_that_is_not_followed_is_reported():
    _, _, report = with_linears(torch.compiler.disable(gate))
    assert ["decorator" in site.reason for site in report.sites] == [True]
    _, _, report = with_linears(lambda s, x: torch.utils.checkpoint.checkpoint(s.a, x))
    assert not report.sites


def test_a_forward_that_its_decorator_does_not_call_is_not_reached():
    @functools.wraps(inner := gate)
    def forward(self, x):
        return inner(self, x) if x.dim() > 2 else x

    _, model, report = with_linears(forward)
    model(torch.randn(3, 8))
    assert "0 ran, 1 not reached" in repr(report)
