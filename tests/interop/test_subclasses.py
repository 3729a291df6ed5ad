"""Nested tensors, and tensors that intercept torch functions."""

import pytest
import torch
import torch.nn.functional as F

import torchops
from tests.support.catalogue import each_inplace


def jagged(values):
    offsets = torch.tensor([0, 3, 3, 8], device=values.device)
    return torch.nested.nested_tensor_from_jagged(values, offsets)


CALLS = {
    "relu": lambda x, operand, dim: torchops.relu(x),
    "bias": lambda x, operand, dim: torchops.bias_act(x, operand, "gelu", residual=x * 2),
    "dim": lambda x, operand, dim: torchops.activation(x, "leaky_relu", operand[:2], dim),
    "leading ones": lambda x, operand, dim: torchops.add_bias(x, operand.view(1, *[1] * dim, 4)),
    "packed": lambda x, operand, dim: torchops.gated(x, None, "swish", operand[:2]),
    "binary": lambda x, operand, dim: torchops.binary(x, operand, "maximum"),
    "in place": lambda x, operand, dim: torchops.bias_act(x * 1, operand, "silu", inplace=True),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_jagged_tensor_is_fused_on_its_values(device, name):
    def results(out):
        return out, torch.autograd.grad(out.square().sum(), leaves, materialize_grads=True)

    leaves = [torch.randn(s, device=device, requires_grad=True) for s in ((8, 2, 4), (4,))]
    x, found = jagged(leaves[0]), []
    launches = torchops.explain(lambda: found.append(CALLS[name](x, leaves[1], 2)))
    assert launches[0].kernel != "reference"
    assert found[0].shape[:2] == x.shape[:2]
    torch.testing.assert_close(results(found[0].values()), results(CALLS[name](*leaves, 1)))


def test_a_jagged_input_may_be_written_unless_the_backward_needs_it():
    def gradient(function):
        x = jagged(values) * 2
        x += function(x)
        return torch.autograd.grad(x.values().square().sum(), values)

    values = torch.randn(8, 4, requires_grad=True)
    torch.testing.assert_close(gradient(torchops.relu), gradient(F.relu))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradient(torchops.gelu)


def test_jagged_tensors_of_other_lengths_do_not_mix():
    values = torch.randn(8, 4)
    other = torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 1, 2, 8]))
    with pytest.raises(RuntimeError, match="residual"):
        torchops.bias_act(jagged(values), None, residual=other)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@each_inplace
@pytest.mark.parametrize("name", ["relu", "silu"])
def test_strided_nested_tensors(name, inplace):
    rows = [torch.randn(n, 3) for n in (2, 4)]
    found = getattr(torchops, name)(torch.nested.nested_tensor(rows), inplace)
    torch.testing.assert_close(list(found.unbind()), [getattr(F, name)(row) for row in rows])
    with pytest.raises(RuntimeError, match=r"torchops\.add_bias"):
        torchops.add_bias(found, torch.ones(3))


class Strict(torch.Tensor):
    """Knows no op from outside PyTorch."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if isinstance(func, torch._ops.OpOverload):
            return NotImplemented
        return super().__torch_function__(func, types, args, kwargs)


def test_a_subclass_with_its_own_rules_as_out():
    x, out = torch.randn(3, 4), torch.zeros(3, 4).as_subclass(Strict)
    assert torchops.add_bias(x, x[0], out=out) is out
    assert out.tolist() == (x + x[0]).tolist()


def test_a_subclass_with_its_own_rules_sees_only_stock_functions():
    def function(x):
        return torchops.bias_act(torchops.gelu(torchops.relu(x)), bias, "tanh")

    x, bias = torch.randn(2, 3), torch.randn(3)
    found = function(x.as_subclass(Strict))
    assert type(found) is Strict
    torch.testing.assert_close(found.as_subclass(torch.Tensor), function(x))
    launches = torchops.explain(function, x.as_subclass(Strict))
    assert [launch.kernel for launch in launches] == ["reference"] * 3
    with pytest.raises(RuntimeError, match="does not broadcast"):
        torchops.add_bias(x.as_subclass(Strict), torch.ones(2, 2, 3))


def test_other_subclasses_and_function_modes_stay_fused():
    x = torch.randn(3).as_subclass(type("Tagged", (torch.Tensor,), {}))
    with torch.device("cpu"):
        for given in (x, torch.nn.Parameter(torch.randn(3)), torch.randn(3)):
            assert [launch.kernel for launch in torchops.explain(torchops.gelu, given)] == ["flat"]
    assert type(torchops.gelu(x)) is type(x)
