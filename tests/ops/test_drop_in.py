"""The functions and modules that stand in for those of torch.nn.functional and torch.nn."""

import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F

import torchops
from tests.support.bounds import assert_same
from tests.support.catalogue import each_inplace
from tests.support.drop_ins import MODULES, each_module


def function_name(name):
    return "leaky_relu" if name == "LeakyReLU" else name.lower()


def call(library, name, x, weight_dtype):
    function = getattr(library, function_name(name))
    if name == "GELU":
        return function(x, approximate="tanh")
    weight = torch.full((3,), 0.25, device=x.device, dtype=weight_dtype)
    return function(x, *((weight,) if name == "PReLU" else MODULES[name]))


def outcome(function):
    try:
        return function()
    except (RuntimeError, TypeError, ValueError) as error:
        return type(error)


def test_every_elementwise_activation_is_there():
    not_elementwise = {"GLU", "MultiheadAttention", "Softmin", "Softmax", "Softmax2d", "LogSoftmax"}
    assert set(MODULES) == set(torch.nn.modules.activation.__all__) - not_elementwise - {"RReLU"}


@each_module
@each_inplace
@pytest.mark.parametrize("defaults", [False, True])
def test_a_module_matches_torchs(device, name, inplace, defaults):
    own, stock = getattr(torchops.nn, name), getattr(torch.nn, name)
    assert issubclass(own, stock)
    assert inspect.signature(own) == inspect.signature(stock)
    options = {"inplace": inplace} if "inplace" in inspect.signature(stock).parameters else {}
    args = () if defaults and name != "Threshold" else MODULES[name]
    ours, theirs = (kind(*args, **options).to(device) for kind in (own, stock))
    assert repr(ours) == repr(theirs)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert vars(ours).keys() == vars(theirs).keys()

    leaf = (torch.randn(4, 3, 50, device=device) * 4).requires_grad_()
    grad, results = torch.randn_like(leaf), []
    for module in (pickle.loads(pickle.dumps(ours)), theirs):
        x = leaf * 1
        out = module(x)
        gradients = torch.autograd.grad(out, [leaf, *module.parameters()], grad)
        results.append([out, x, gradients, out is x, x._version > 0])
    torch.testing.assert_close(*results)
    assert "reference" not in str(torchops.explain(ours, leaf * 1))


@pytest.mark.parametrize(
    "name", [n for n in MODULES if "inplace" in inspect.signature(getattr(torch.nn, n)).parameters]
)
def test_in_place_on_a_view_of_a_linears_result(device, name):
    """In torch 2.11, a Linear itself returns such a view for an input of three axes."""
    linear, x = torch.nn.Linear(5, 7, device=device), torch.randn(6, 5, device=device)

    def gradients(library):
        out = getattr(library, name)(*MODULES[name], inplace=True)(linear(x).view(2, 3, 7))
        assert out._is_view()
        return torch.autograd.grad(out.square().sum(), [*linear.parameters()])

    torch.testing.assert_close(gradients(torchops.nn), gradients(torch.nn))


@each_module
def test_a_function_has_torchs_signature(name):
    ours, theirs = getattr(torchops, function_name(name)), getattr(F, function_name(name))
    own = [p for p in inspect.signature(ours).parameters.values() if p.kind != p.KEYWORD_ONLY]
    if inspect.isbuiltin(theirs):  # which has its signature in its docstring
        text = theirs.__doc__.strip().split(" ->")[0].replace(" ", "").replace("'", "")
        shown = (p.name if p.default is p.empty else f"{p.name}={p.default}" for p in own)
        assert f"{ours.__name__}({','.join(shown)})".replace(".0", "") == text
    else:
        stock = inspect.signature(theirs).parameters.values()
        assert [(p.name, p.default) for p in own] == [(p.name, p.default) for p in stock]


@each_module
@pytest.mark.parametrize("dtype", [torch.int8, torch.int64, torch.bool, torch.complex64], ids=str)
def test_other_dtypes_are_treated_as_pytorch_treats_them(name, dtype):
    x = torch.tensor([[-3, 0, 5]]).to(dtype)
    ours, theirs = (outcome(lambda m=m: call(m, name, x, dtype)) for m in (torchops, F))
    if isinstance(theirs, type):
        assert ours is theirs
    else:
        assert_same(ours, theirs)


@each_module
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_autocast_gives_pytorchs_dtype(device, name, dtype):
    x = torch.randn(2, 3, device=device).to(dtype)
    with torch.autocast(device, torch.bfloat16):
        ours, theirs = (call(m, name, x, torch.float32) for m in (torchops, F))
    assert ours.dtype == theirs.dtype


def test_prelu_under_autocast_keeps_a_float32_weight(device):
    module = torchops.nn.PReLU(device=device)
    with torch.autocast(device, torch.bfloat16):
        out = module(torch.tensor([[-2, 2]], dtype=torch.bfloat16, device=device))
    out.sum().backward()
    assert_same(out.detach(), torch.tensor([[-0.5, 2]], dtype=torch.bfloat16))
    assert_same(module.weight.grad, torch.tensor([-2.0]))


@pytest.mark.parametrize("shape", [(), (3,), (2, 3), (2, 3, 3), (0, 3), (2, 1)], ids=str)
@pytest.mark.parametrize("weight_shape", [(), (1,), (3,), (2,), (3, 1)], ids=str)
def test_prelu_takes_the_weights_that_pytorch_takes(device, shape, weight_shape):
    x, weight = (torch.randn(s, device=device, requires_grad=True) for s in (shape, weight_shape))

    def results(prelu):
        out = prelu(x, weight)
        return out, torch.autograd.grad(out.sum(), (x, weight))

    ours, theirs = (outcome(lambda f=f: results(f)) for f in (torchops.prelu, F.prelu))
    if isinstance(theirs, type):
        assert ours is theirs
    else:
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("gelu", {"approximate": "fast"}),
        ("hardtanh", {"min_val": 2}),
        ("celu", {"alpha": 0}),
        ("softshrink", {"lambd": -1}),
    ],
)
def test_bad_numbers_are_refused_as_pytorch_refuses_them(name, bad):
    ours, theirs = (
        outcome(lambda m=m: getattr(m, name)(torch.ones(2), **bad)) for m in (torchops, F)
    )
    assert isinstance(ours, type)
    assert ours is theirs


def test_attributes_that_change_later_are_followed():
    module, x = torchops.nn.ReLU6(), torch.tensor([9.0])
    module.max_val = 4.0
    assert module(x) == 4


def test_prelu_from_the_meta_device(device):
    module = torchops.nn.PReLU(3, device="meta").to_empty(device=device)
    module.reset_parameters()
    assert_same(module.weight.detach(), [0.25] * 3)
