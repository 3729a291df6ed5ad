"""Code that looks at a module's class gets the stock answers, or the module is not fused."""

import functools
import gc
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchops
from tests.support.small_modules import assert_same, gate, residual, with_linears

pytestmark = pytest.mark.usefixtures("every_site_runs")


class Shifted(nn.Module):
    """A site, and then what a subclass's `shift` makes of its class."""

    def __init__(self):
        super().__init__()
        self.a, self.kind = nn.Linear(8, 8), type(self)

    def forward(self, x):
        y = F.relu(self.a(x) + x)
        return y.clone().add_(self.shift())


class InTable(Shifted):
    def shift(self):
        return SHIFTS.get(type(self), 0)


class InTuple(Shifted):
    def shift(self):
        return int(self.__class__ in (self.kind,))


class InSettings(Shifted):
    def __init__(self):
        super().__init__()
        self.settings = types.SimpleNamespace(shifts={InSettings: 1})

    def shift(self):
        return self.settings.shifts.get(type(self), 0)


class InCallee(Shifted):
    def _find(self, kind):
        return SHIFTS.get(kind, 0)

    def shift(self):
        return self._find(type(self))


class HasForward(Shifted):
    def shift(self):
        return int(type(self).forward is Shifted.forward)


class HasName(Shifted):
    def shift(self):
        return int(type(self).__name__ == "HasName")


class CallsSuper(HasName):
    def forward(self, x):
        return super().forward(x[0] if type(x) is tuple else x)


def is_helped(module):
    return type(module) is InHelper


def exact(method):
    @functools.wraps(method)
    def wrapper(self):
        return method(self) + (type(self) is InWrapper)

    return wrapper


class InHelper(Shifted):
    def shift(self):
        return int(is_helped(self))


class InWrapper(Shifted):
    shift = exact(lambda self: 0)


class InStaticMethod(Shifted):
    _is_own = staticmethod(lambda module: type(module) is InStaticMethod)

    def shift(self):
        return int(self._is_own(self))


class IsAttribute(Shifted):
    def shift(self):
        return int(type(self) is self.kind)


class ReadsDict(Shifted):
    def shift(self):
        return int("shift" in type(self).__dict__)


class WritesClass(Shifted):
    last = None

    def shift(self):
        kind = type(self)
        kind.last = mark = object()
        return len(kind.__name__) * (WritesClass.last == mark)


FUSED = [HasName, CallsSuper]
SKIPPED = [InHelper, InWrapper, InStaticMethod, IsAttribute, ReadsDict, HasForward, WritesClass]
SKIPPED += [InTable, InTuple, InSettings, InCallee]


@pytest.mark.parametrize("kind", FUSED + SKIPPED)
def test_a_module_that_looks_at_its_own_class(kind):
    model, x = kind(), torch.randn(3, 8)
    wanted = model(x)
    report = torchops.fuse(model)
    torch.testing.assert_close(model(x), wanted)
    site = next(site for site in report.sites if "relu" in site.pattern)
    assert site.runs if kind in FUSED else "class" in site.reason


class Layer(transformers.GradientCheckpointingLayer):
    def forward(self, x):
        return F.relu(x + x.sin())


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_layer_of_transformers_is_still_checkpointed(is_compiled):
    def marked(function, x):
        return checkpoint(function, x, use_reentrant=False) + 1

    model, x = Layer(), torch.randn(3, 8, requires_grad=True)
    model.gradient_checkpointing, model._gradient_checkpointing_func = True, marked
    report = torchops.fuse(model)
    y = (torch.compile(model, fullgraph=True, backend="eager") if is_compiled else model)(x)
    torch.testing.assert_close(y, F.relu(x + x.sin()) + 1)
    assert report.sites[0].runs == (not is_compiled)


def test_compile_finds_the_next_class_for_super():
    class Twice(Shifted):
        def forward(self, x):
            return F.relu(super().forward(x) + x)

        def shift(self):
            return 1

    model, x = Twice(), torch.randn(3, 8)
    wanted = model(x)
    assert torchops.fuse(model).fused
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="eager")(x), wanted)


def by_identity(self, x):
    return self.body(x) + 1 if type(self.body) is nn.Sequential else x


def by_table(self, x):
    return self.body(x) + SHIFTS[self.body.__class__]


def by_search(self, x):
    return next(child for child in self.children() if type(child) is nn.Sequential)(x)


SHIFTS = {nn.Sequential: 1, InTable: 1, InCallee: 1}


@pytest.mark.parametrize("forward", [by_identity, by_table, by_search])
def test_a_child_keeps_the_class_that_its_parent_asks_for(forward):
    body = nn.Sequential(nn.Conv1d(3, 3, 1), nn.ReLU())
    stock, model, report = with_linears(forward, body=body)
    assert "exact class" in report.skipped[0].reason
    assert_same(model, stock, torch.randn(3, 8))


def test_a_class_that_a_method_imports_is_kept():
    class Parent(nn.Module):
        def has_stock_body(self):
            from torch.nn import Sequential

            return type(self.body) is Sequential

    model = Parent()
    model.body = nn.Sequential(nn.Conv1d(3, 3, 1), nn.ReLU())
    assert "exact class" in torchops.fuse(model).sites[0].reason
    assert model.has_stock_body()


def test_super_of_its_own_class():
    class Block(nn.Module):
        forward = residual

        def train(self, mode=True):
            return super(type(self), self).train(mode)

    model = Block()
    model.a, model.act = nn.Linear(2, 2), nn.ReLU()
    assert "super" in torchops.fuse(model).skipped[0].reason
    assert not model.eval().training


def test_neither_a_model_nor_its_class_is_kept():
    stock, model, _ = with_linears(gate, act=nn.SiLU())
    model(torch.randn(3, 8))
    kind, weight = weakref.ref(type(stock)), weakref.ref(model.a.weight)
    del stock, model
    gc.collect()
    gc.collect()
    assert (kind(), weight()) == (None, None)


def test_a_counter_on_the_class():
    def forward(self, x):
        type(self).calls += 1
        return F.relu(self.a(x) + x)

    stock, model, _ = with_linears(forward)
    type(stock).calls = 0
    torchops.fuse(model)
    model(torch.randn(3, 8))
    assert stock.calls == 1


def test_a_class_method_and_a_property_get_the_stock_class():
    class Block(nn.Module):
        scale, forward = 1, residual

        @classmethod
        def set_scale(cls, scale):
            cls.scale = scale

    class Looks(Block):
        kind = property(lambda self: {Looks: "known"}[type(self)])

    class Pickles(Block):
        def __reduce__(self):
            return type(self), ()

    class Calls(Block):
        def eval(self):
            kind = type(self)
            return super(kind, self).eval()

    model = nn.ModuleList(kind() for kind in (Block, Looks, Pickles, Calls))
    for block in model:
        block.a, block.act = nn.Linear(2, 2), nn.ReLU()
    assert [site.module for site in torchops.fuse(model).fused] == ["0"]
    model[0].set_scale(3)
    assert (Block.scale, model[1].kind) == (3, "known")
