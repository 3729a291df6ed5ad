"""A step that comes again takes a fast path, and must notice whatever has changed."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

import torchops
from tests.support.small_modules import assert_same, launched, module_of
from torchops._fuse import plans, sizes
from torchops._fuse.guards import Guard
from torchops._fuse.queue import Queue

pytestmark = pytest.mark.usefixtures("every_site_runs")


def twins(stock):
    model = copy.deepcopy(stock)
    torchops.fuse(model)
    return model, stock


def test_a_second_call_is_neither_looked_over_nor_described(monkeypatch):
    model, _ = twins(nn.Sequential(nn.BatchNorm1d(4), nn.ReLU(inplace=True)))
    x = torch.randn(3, 4)
    expected = launched(model, x)
    monkeypatch.delattr(Queue, "apply")
    monkeypatch.delattr(plans, "describe")
    assert launched(model, x) == expected == ["batch_norm(relu)"] * 2


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.double(),
        lambda x: x.requires_grad_(),
        lambda x: nn.Parameter(x, requires_grad=False),
        lambda x: x.transpose(0, 2).contiguous().transpose(0, 2),
        lambda x: x.as_strided(x.shape, (3, 1, 1)),  # along an axis of one element
        lambda x: x[:1],
        lambda x: x.to_sparse(),
        lambda x: x[:, 0].to_sparse_csr(),
        lambda x: torch.nested.nested_tensor([*x]),
        lambda x: x.to("meta"),
        lambda x: 1.0,
    ],
)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested", "ignore:Sparse")
def test_tensors_are_told_apart(change):
    x, y = torch.ones(2, 2, 1, 3).unbind()
    (guard := Guard()).require_tensors_like({"x": x, "y": y})
    test = guard.function("x, y", f"return {guard.holds}")
    assert test(y, x)
    assert not test(x, x)
    assert not test(x, change(y.clone()))


def test_one_tensor_in_two_places_and_then_two():
    model, stock = twins(module_of(lambda self, x, y: x * torch.sigmoid(y)))
    x, y = torch.randn(2, 5).unbind()
    for args in [(x, x), (x, x), (x, y), (x, y), (y, y)]:
        torch.testing.assert_close(model(*args), stock(*args))
        assert launched(model, *args) == [
            "activation(silu)" if args[0] is args[1] else "gated(sigmoid)"
        ]


def test_a_number_that_comes_to_be_a_known_one():
    model, stock = twins(module_of(lambda self, x: x * torch.sigmoid(self.k * x), k=0.5))
    x = torch.randn(4, 4)
    for k in (0.5, 0.6, 1.702, 0.7, True, 1, 1.702):
        model.k = stock.k = k
        assert_same(model, stock, x)
        assert (launched(model, x) == ["activation(quick_gelu)"]) == (k == 1.702)


def sometimes_read_again(self, x):
    y = self.norm(x)
    kept = y if self.keeps else x
    return F.relu(y, self.inplace) + kept


def test_a_write_or_a_reader_that_comes_later():
    model, stock = twins(
        module_of(sometimes_read_again, norm=nn.BatchNorm1d(4), keeps=False, inplace=False)
    )
    x = torch.randn(6, 4)
    for keeps, inplace in [
        (False, False),
        (False, True),
        (True, True),
        (True, False),
        (True, 1),
    ] * 2:
        for each in (model, stock):
            each.keeps, each.inplace = keeps, inplace
        assert_same(model, stock, x)
        assert_same(model, stock, x)


def test_a_mode_that_comes_later_sees_the_stock_ops():
    class Log(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    model, _ = twins(nn.Sequential(nn.BatchNorm1d(4), nn.ReLU()))
    seen, x = [], torch.randn(3, 4)
    model(model(x))
    with Log():
        model(x)
    assert [each for each in seen if each in (F.batch_norm, F.relu)] == [F.batch_norm, F.relu]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_tensors_with_no_strides_take_the_stock_ops():
    model, stock = twins(module_of(lambda self, x, y: F.relu(x + y)))
    x = torch.randn(3, 4)
    assert launched(model, x, -2 * x) == launched(model, x, -2 * x) == ["bias_act(relu)"]
    for make in (torch.Tensor.to_sparse, lambda x: torch.nested.nested_tensor([x[:1], x[1:]])):
        found, expected = (each(make(x), make(-2 * x)) for each in (model, stock))
        torch.testing.assert_close(found.values(), expected.values())


def test_smaller_calls_run_the_stock_forward_and_a_larger_one_does_not(monkeypatch):
    model, _ = twins(module_of(lambda self, x, *, more: (x * 0.5 + more["y"]).flip(0)))
    x = torch.randn(sizes.FORMULA.cpu)
    model(x[1:], more={"y": x[1:]})
    with monkeypatch.context() as patch:
        patch.delattr(Queue, "apply")
        for size in (len(x) - 1, 5, 700):
            model(x[:size], more={"y": x[:size]})
    assert launched(lambda: model(x.clone(), more={"y": x})) == ["elementwise(formula)"]
