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


def need_45_gib():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 45 * 2**30:
        pytest.skip("needs 45 GiB of GPU memory")


@pytest.mark.parametrize(
    ("shape", "dim", "step"),
    [
        ((262145, 16384), None, 1),
        ((262145, 16384), 1, 1),
        ((262145, 16384), 0, 1),
        ((262145, 16384), 1, 2),
    ],
    ids=["flat", "rows", "planes", "strided"],
)
def test_more_than_2_to_the_32_elements(shape, dim, step):
    need_45_gib()
    x = torch.zeros(*shape, step, dtype=torch.float16, device="cuda")[..., 0]
    x[-1] = 1
    bias = torch.zeros(1 if dim is None else shape[dim], device="cuda", requires_grad=True)
    out = torchops.bias_act(x.requires_grad_(), bias, dim=dim)
    grad_x, grad_bias = torch.autograd.grad(
        out, (x, bias), out.detach() if step == 1 else x.detach()
    )
    for result in (out, grad_x):
        assert (result[-1] == 1).all()
        assert result[:-1].amin() == result[:-1].amax() == 0
    assert grad_bias.sum() == 16384
    assert grad_bias[-1] == (1 if dim == 1 else 16384)


def test_a_packed_gate_of_more_than_2_to_the_32_elements():
    need_45_gib()
    x = torch.zeros(262145, 16384, dtype=torch.float16, device="cuda")
    x[-1] = 1
    out = torchops.gated(x.requires_grad_())
    (grad,) = torch.autograd.grad(out, x, out.detach())
    for result, last in ((out, 0.7311), (grad[:, :8192], 0.6782), (grad[:, 8192:], 0.5344)):
        assert (result[-1] - last).abs().max() < 1e-3
        assert result[:-1].amin() == result[:-1].amax() == 0
