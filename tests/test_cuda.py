"""Streams, graphs, devices and sizes that only a GPU has."""

import pytest
import torch
from oracle import assert_same, check_call
from table import GELU, RELU

import torchops

pytestmark = pytest.mark.gpu


def test_graph_replay_sees_new_input():
    x = torch.zeros(2, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = torchops.relu(x)
    x.copy_(torch.tensor([3.0, -4]))
    graph.replay()
    assert_same(out, [3, 0])


@pytest.mark.parametrize("shape", [(3000, 40), (2, 3, 9001)], ids=str)
def test_a_whole_step_can_be_captured(shape):
    """Capture fails on a synchronisation, and misses a launch on another stream."""

    def step():
        leaves = x.detach().requires_grad_(), bias.detach().requires_grad_()
        out = torchops.bias_act(*leaves, dim=1)
        return out, *torch.autograd.grad(out, leaves, grad)

    x, grad = torch.randn(2, *shape, device="cuda")
    bias = torch.randn(shape[1], device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    for _ in range(2):
        x.normal_()
        graph.replay()
        torch.testing.assert_close(captured, step(), rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one():
    with torch.cuda.device(0):
        x, bias = torch.randn(3000, 40, device="cuda:1"), torch.randn(40, device="cuda:1")
        assert check_call(RELU, x, bias).device == x.device
        assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "shape",
    [(2051, 4099), (1_500_001, 3), (5, 7, 190_001), (9, 290, 56, 56), (1, 1, 6_000_001)],
    ids=str,
)
def test_sizes_at_which_threads_take_many_packets(shape, dtype):
    x, bias = torch.randn(shape, device="cuda").to(dtype), torch.randn(shape[1], device="cuda")
    check_call(RELU, x, bias, 1)
    check_call(GELU, x, bias, 1)
