"""Refusals that are too rare for the short run of random calls to meet them all."""

import pytest
import torch

import torchops

ops = torch.ops.torchops


def test_a_refused_relu_keeps_its_input_alive(device):
    x = torch.ones(3, device=device)
    with pytest.raises(ValueError, match="keep must be"):
        torchops.relu(x, keep="all")
    assert x._use_count() == 1


F32 = torch.float32
TERMS = (None, False, "hardtanh", [-1, 1])  # dim, gated, act and params


@torchops.elementwise
def product(x, y):
    return x * y


# Each asks `t` for its tensors.
CALLS = {
    "relu": lambda t: torchops.relu(t(), inplace=True),
    "relu of bytes": lambda t: torchops.relu(t(dtype=torch.int8)),
    "add_bias": lambda t: torchops.add_bias(t(dtype=torch.int8), t(dtype=torch.int64)),
    "bias_act": lambda t: ops.bias_act.out(
        t(), t(), "hardtanh", residual=t(), first=t(), second=t(), out=t()
    ),
    "promoted x": lambda t: torchops.bias_act(t(dtype=torch.int8), None, residual=t()),
    "promoted residual": lambda t: torchops.bias_act(t(), None, residual=t(dtype=torch.int8)),
    "gated": lambda t: torchops.gated(t(), t()),
    "binary": lambda t: torchops.binary(t(), t(), "mul", out=t()),
    "binary of a 0-d x": lambda t: torchops.binary(t((), device="cpu"), t(), "mul"),
    "binary of a 0-d y": lambda t: torchops.binary(t(), t((), device="cpu"), "mul"),
    "fill_": lambda t: torchops.fill_(t(), t((), device="cpu")),
    "fill_ with an integer": lambda t: torchops.fill_(t(), t((), dtype=torch.int64)),
    "formula": lambda t: product(t(), t((), device="cpu")),
    "_bias_act": lambda t: ops._bias_act(t(), t(), t(), t(), t(), *TERMS, t(), False),
    "_bias_act_backward": lambda t: ops._bias_act_backward(
        t(), t(), t(), t(), t(), t(), *TERMS, None, [0], [64], *[F32] * 5
    ),
    "_bias_act_backward by a mask": lambda t: ops._bias_act_backward(
        t(), *[None] * 5, *TERMS, t((8,), dtype=torch.uint8), [0], [], F32, *[None] * 4
    ),
    "_binary": lambda t: ops._binary(t(), t(), 0, "mul", t()),
    "_binary_backward": lambda t: ops._binary_backward(
        t(), t(), t(), 0, "mul", [64], [64], F32, F32
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_each_tensor_with_a_storage_that_is_one_byte_short(device, name):
    def call(short):
        made = []

        def make(shape=(64,), **options):
            x = torch.ones(shape, **{"device": device, **options})
            if len(made) == short:
                x.untyped_storage().resize_(x.nbytes - 1)
            made.append(x)
            return x

        CALLS[name](make)
        return len(made)

    for short in range(call(None)):
        with pytest.raises(RuntimeError, match="too little memory behind it"):
            call(short)


def test_a_freed_value_of_fill_is_named(device):
    x, value = torch.ones(3, device=device), torch.ones((), device=device)
    value.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"fill_: value of shape \[\] has no memory"):
        torchops.fill_(x, value)


def test_a_wrapper_whose_dispatch_is_turned_off(device):
    class Hollow(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *_):
            raise AssertionError

    x = torch.Tensor._make_wrapper_subclass(Hollow, (64,), device=device)
    with torch._C._DisableTorchDispatch(), pytest.raises(RuntimeError, match="no memory behind"):
        ops._binary(x, None, 2, "mul", None)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: torchops.relu(x, inplace=True),
        lambda x: torchops.activation(x.clone(), "abs", out=x),
        lambda x: torchops.binary(x.clone(), 2, "mul", out=x),
        lambda x: torchops.fill_(x, 2),
    ],
)
def test_the_reference_path_does_not_write_to_an_inference_tensor(device, write):
    with torch.inference_mode():
        x = torch.full((3,), -1.0, device=device)
    with (
        torchops.force("reference"),
        pytest.raises(RuntimeError, match=r"torchops\.\w+: .* inference tensor"),
    ):
        write(x)
    assert x.tolist() == [-1, -1, -1]


def test_the_gradient_beside_a_number_has_the_shape_of_x(device):
    x, grad = torch.ones(1, 3, device=device), torch.ones(2, 3, device=device)
    with pytest.raises(RuntimeError, match=r"cannot have a grad of shape \[2, 3\]"):
        ops._binary_backward(grad, x, None, 3.0, "mul", [1, 3], [], x.dtype, None)
