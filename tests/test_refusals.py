"""Refusals that are too rare for the short run of random calls to meet them all."""

import pytest
import torch

import torchops


def test_a_refused_relu_keeps_its_input_alive(device):
    x = torch.ones(3, device=device)
    with pytest.raises(ValueError, match="keep must be"):
        torchops.relu(x, keep="all")
    assert x._use_count() == 1


@pytest.mark.parametrize(
    "call",
    [
        lambda short, x: torchops.relu(short, inplace=True),
        lambda short, x: torchops.add_bias(x.char(), short),
        lambda short, x: torchops.bias_act(x, None, residual=short),
        lambda short, x: torchops.binary(x, 2, "mul", out=short),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8], ids=str)
def test_a_storage_that_is_one_byte_short(device, dtype, call):
    short, x = torch.ones(64, dtype=dtype, device=device), torch.ones(64, device=device)
    short.untyped_storage().resize_(short.nbytes - 1)
    with pytest.raises(RuntimeError, match="too little memory behind it"):
        call(short, x)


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
        torch.ops.torchops._binary_backward(grad, x, None, 3.0, "mul", [1, 3], [], x.dtype, None)
