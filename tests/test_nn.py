import copy

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_same
from table import each_inplace

import torchops


@each_inplace
def test_relu_stands_in_for_torchs(device, inplace):
    ours, theirs = torchops.nn.ReLU(inplace), torch.nn.ReLU(inplace)
    assert isinstance(ours, torch.nn.ReLU)
    assert (repr(ours), ours.state_dict()) == (repr(theirs), theirs.state_dict())
    x = torch.randn(5, 3, device=device)
    expected = theirs(x.clone())
    assert (ours(x) is x) == inplace
    assert_same(ours(x), expected)


def test_modules_own_a_bias_that_starts_at_zero(device):
    for module in (
        torchops.nn.AddBias(3, 1, device=device, dtype=torch.float64),
        torchops.nn.BiasAct(3, 1, device=device, dtype=torch.float64),
    ):
        assert (
            list(module.state_dict()) == [name for name, _ in module.named_parameters()] == ["bias"]
        )
        assert module.bias.device.type == device
        assert_same(module.bias.detach(), torch.zeros(3, dtype=torch.float64))


def test_modules_compute_their_formulas(device):
    x, residual = torch.randn(2, 2, 3, 3, device=device)
    bias = torch.randn(3, device=device)
    add = torchops.nn.AddBias(3, 1, device=device)
    act = torchops.nn.BiasAct(3, -1, "leaky_relu", 0.25, device=device)
    for module in (add, act):
        module.load_state_dict({"bias": bias})
    assert_same(add(x).detach(), x + bias[:, None])
    assert_same(copy.deepcopy(act)(x, residual).detach(), F.leaky_relu(x + bias + residual, 0.25))
    assert repr(act) == "BiasAct(3, dim=-1, act='leaky_relu', params=(0.25,))"


@pytest.mark.parametrize("kind", [torchops.nn.AddBias, torchops.nn.BiasAct])
def test_meta_initialisation(device, kind):
    module = kind(3, 1, device="meta").to_empty(device=device)
    torch.nn.init.constant_(module.bias, torch.nan)
    module.reset_parameters()
    assert_same(module.bias.detach(), [0, 0, 0])


@pytest.mark.parametrize(
    ("args", "kind", "message"),
    [
        ((3,), TypeError, "'dim'"),
        ((3, None), TypeError, "BiasAct: dim must be an integer, but is None"),
        ((-3, 1), ValueError, "BiasAct: channels must not be negative, but is -3"),
        ((3, 1, "geul"), ValueError, "did you mean 'gelu'"),
        ((3, 1, "relu", 0.1), TypeError, "params has 1 value, but relu takes 0"),
    ],
)
def test_bad_constructor_arguments(args, kind, message):
    with pytest.raises(kind, match=message):
        torchops.nn.BiasAct(*args)
