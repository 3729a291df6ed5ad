"""Tools that know a module by its exact class take a drop-in for the stock one."""

import abc
import copy
import pickle

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx

import torchops
from tests.support.drop_ins import MODULES, each_module

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


@each_module
def test_a_table_of_classes_finds_it(name):
    stock, own = getattr(nn, name), getattr(torchops.nn, name)
    module = own(*MODULES[name])
    assert {stock: "rule"}[type(module)] == "rule"
    assert type(module) in [stock]
    assert not stock != own  # noqa: SIM202
    assert [n for n in MODULES if getattr(nn, n) == own] == [name]
    assert not isinstance(stock(*MODULES[name]), own)
    assert not issubclass(stock, own)
    assert type(copy.deepcopy(module)) is type(pickle.loads(pickle.dumps(module))) is own


def test_a_subclass_is_not_the_stock_class():
    class Shifted(torchops.nn.ReLU, abc.ABC):
        def forward(self, x):
            return super().forward(x) + 1

    assert Shifted not in {nn.ReLU, torchops.nn.ReLU}
    assert Shifted not in [nn.ReLU, torchops.nn.ReLU]
    assert isinstance(Shifted(), torchops.nn.ReLU)
    assert torch.fx.symbolic_trace(nn.Sequential(Shifted()))(torch.tensor(-2.0)) == 1


def network(library):
    torch.manual_seed(0)
    return nn.Sequential(
        quantization.QuantStub(),
        nn.Conv2d(2, 4, 1),
        library.ReLU(),
        nn.Conv2d(4, 4, 1),
        *(library.ReLU(inplace=True), library.Hardtanh(), library.LeakyReLU(), library.ReLU6()),
        *(library.Hardswish(), library.ELU(), library.Tanh(), library.Hardsigmoid()),
        library.Sigmoid(),
        quantization.DeQuantStub(),
    ).eval()


def quantise_modules(model, x):
    model.qconfig = quantization.get_default_qconfig()
    model = quantization.prepare(quantization.fuse_modules(model, [["1", "2"]]))
    model(x)
    return quantization.convert(model)


def quantise_graph(model, x):
    model = quantize_fx.prepare_fx(model[1:-1], quantization.get_default_qconfig_mapping(), (x,))
    model(x)
    return quantize_fx.convert_fx(model)


@pytest.mark.parametrize("quantise", [quantise_modules, quantise_graph])
def test_static_quantisation(quantise):
    x = torch.randn(8, 2, 5, 5)
    ours, stock = (quantise(network(library), x) for library in (torchops.nn, nn))
    assert [type(m) for m in ours.children()] == [type(m) for m in stock.children()]
    assert "QuantizedConvReLU2d" in repr(ours)
    torch.testing.assert_close(ours(x), stock(x))


def test_fx_keeps_a_drop_in_whole_and_runs_a_hook_once():
    model, x = nn.Sequential(torchops.nn.PReLU(), torchops.nn.Tanh()), torch.randn(3)
    model[1].register_forward_hook(lambda module, args, out: out * 2)
    model.append(wrapped := torchops.nn.Softsign())
    wrapped.forward = lambda x, forward=wrapped.forward: forward(x) * 2
    traced = torch.fx.symbolic_trace(model)
    assert [node.target for node in traced.graph.nodes if node.op == "call_module"] == ["0"]
    torch.testing.assert_close(traced(x), model(x))
    torch.testing.assert_close(torch.fx.symbolic_trace(model[0])(x), model[0](x))
