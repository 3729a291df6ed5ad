import copy

import pytest
import torch
import torch.nn.functional as F

import torchops
from tests.support.bounds import assert_same
from tests.support.catalogue import each_with_params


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
    assert repr(act) == "BiasAct(3, dim=-1, act='leaky_relu', slope=0.25)"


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
        ((3, 1, "gelu_"), ValueError, "did you mean 'gelu'"),
        ((3, 1, "relu", 0.1), TypeError, "params has 1 value, but relu takes 0"),
    ],
)
def test_bad_constructor_arguments(args, kind, message):
    with pytest.raises(kind, match=message):
        torchops.nn.BiasAct(*args)


@each_with_params
@pytest.mark.parametrize("learnable", [False, True])
def test_an_activation_with_parameters_per_channel(device, row, learnable):
    module = torchops.nn.Activation(
        row.act, row.params, 3, 1, learnable, device="meta", dtype=torch.float64
    )
    module.to_empty(device=device).reset_parameters()
    owned = dict(module.named_parameters() if learnable else module.named_buffers())
    assert list(module.state_dict()) == list(owned)
    assert [t.tolist() for t in owned.values()] == [[p] * 3 for p in row.params]
    x = row.sample(2, 3, 3, device=device, dtype=torch.float64)
    torch.testing.assert_close(module(x), row.stock(x))
    assert module(x).requires_grad == learnable


def test_what_an_activation_stores():
    def state(*args, **kwargs):
        return {
            k: v.tolist() for k, v in torchops.nn.Activation(*args, **kwargs).state_dict().items()
        }

    assert state("softplus") == state("gelu", channels=2, dim=1, learnable=True) == {}
    assert state("softplus", 2, learnable=True) == {"beta": 2, "threshold": 20}
    assert state("snake", torch.tensor([[1.0], [2]]), 2, 1) == {"a": [1, 2]}
    assert state("clamp", (torch.tensor(0.0), 6), 2, -1) == {"low": [0, 0], "high": [6, 6]}
    assert state("leaky_relu", torch.tensor([[0.5], [1]])) == {"slope": [[0.5], [1]]}
    with pytest.raises(RuntimeError, match=r"slope has 3 elements.* of 2 channels"):
        state("leaky_relu", torch.ones(3), 2, 1)
    with pytest.raises(TypeError, match="Activation: dim must be an integer, but is None"):
        state("leaky_relu", channels=2)


def test_learnt_parameters_follow_the_optimizer_and_a_reset(device):
    start = torch.tensor([0.5, 2])
    module = torchops.nn.Activation("linear", (start, 0), 2, 0, learnable=True, device=device)
    module(torch.ones(2, 3, device=device)).sum().backward()
    torch.optim.SGD(module.parameters(), lr=1).step()
    assert_same(module(torch.ones(2, 1, device=device)).detach(), [[-5.5], [-4]])
    assert_same(start, [0.5, 2])
    module.reset_parameters()
    assert_same(torch.stack(module.params).detach(), [[0.5, 2], [0, 0]])


def test_gated_and_bias_act_own_their_tensor_parameters(device):
    a, x = torch.nn.Parameter(torch.rand(3, device=device)), torch.randn(2, 6, device=device)
    gated = torchops.nn.Gated("swish", a)
    assert gated.a is a
    assert_same(gated(x).detach(), torchops.gated(x, None, "swish", a).detach())
    assert_same(torchops.nn.Gated()(x, x), torchops.gated(x, x, "silu"))
    layer = torchops.nn.BiasAct(3, 1, "elu", a.detach(), device=device).double()
    assert list(layer.state_dict()) == ["bias", "alpha"]
    assert layer.alpha.dtype == torch.float64
