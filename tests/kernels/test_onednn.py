"""The check that oneDNN (MKL-DNN) makes of its own relu, and agreement with oneDNN itself."""

import pytest
import torch
import torch.nn.functional as F

import torchops
from tests.support.catalogue import each_keep

pytestmark = pytest.mark.kernels
needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture
def x():
    return torch.rand(64, 100, 1) - 0.5


def same_bits(a, b):
    return torch.equal(a.detach().cpu().view(torch.int32), b.detach().cpu().view(torch.int32))


@each_keep
def test_relu_equals_a_plain_loop_and_its_backward_returns_its_output(device, x, keep):
    loop = torch.tensor([v if v > 0 else 0.0 for v in x.flatten().tolist()]).view(x.shape)
    x = x.to(device).requires_grad_()
    out = torchops.relu(x, keep=keep)
    out.backward(out.detach())
    assert same_bits(out, loop)
    assert same_bits(x.grad, out)


@needs_onednn
@each_keep
def test_relu_agrees_with_onednn(device, x, keep):
    theirs, ours = x.clone().requires_grad_(), x.to(device).requires_grad_()
    expected, out = torch.relu(theirs.to_mkldnn()).to_dense(), torchops.relu(ours, keep=keep)
    grad = torch.rand_like(x) - 0.5
    expected.backward(grad)
    out.backward(grad.to(device))
    # oneDNN multiplies by zero, which can leave -0.0; adding zero makes that 0.0.
    assert same_bits(out, expected + 0.0)
    assert same_bits(ours.grad, theirs.grad + 0.0)


@needs_onednn
@pytest.mark.parametrize("slope", [0.01, 0.25, -0.3])
def test_leaky_relu_agrees_with_onednn_prelu(device, x, slope):
    expected = F.prelu(x.to_mkldnn(), torch.tensor([slope]).to_mkldnn()).to_dense()
    assert same_bits(torchops.bias_act(x.to(device), None, "leaky_relu", slope), expected)
