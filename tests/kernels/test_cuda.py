"""Streams, graphs, devices and sizes that only a GPU has."""

import ctypes
import threading

import pytest
import torch

import torchops
from tests.support.bounds import assert_same
from tests.support.catalogue import GELU, RELU
from tests.support.checks import check_call
from torchops._kernels import gpu, nvrtc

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


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("rows", [1, 300, 9000])
def test_a_kernel_that_starts_early_waits_for_the_one_before(rows, captured):
    """Each launch reads what the last one wrote, and writes over what that one read."""

    def count():
        for _ in range(50):
            torchops.add_bias(a, columns, out=b)
            torchops.activation(b, "relu", out=a)
            torchops.add_bias(a, planes, dim=0, out=b)
            torchops.binary(b.t(), 1, "add", out=a.view(2048, rows))

    a, b = torch.zeros(2, rows, 2048, device="cuda")
    columns, planes = torch.ones(2048, device="cuda"), torch.ones(rows, device="cuda")
    if captured:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            count()
        graph.replay()
    else:
        torch.cuda._sleep(20_000_000)  # so that the launches queue up
        count()
    assert a.unique().tolist() == [150]


def launch_early(kernel, *tensors):
    """On one thread, as a library that uses programmatic dependent launch would."""

    class Config(ctypes.Structure):
        _fields_ = (
            ("sizes", ctypes.c_uint * 7),
            ("stream", ctypes.c_void_p),
            ("attributes", ctypes.c_void_p),
            ("count", ctypes.c_uint),
        )

    early = (ctypes.c_int64 * 9)(6, 1)
    stream = torch.cuda.current_stream().cuda_stream
    config = Config((1, 1, 1, 1, 1, 1, 0), stream, ctypes.addressof(early), 1)
    pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors]
    args = (ctypes.c_void_p * len(pointers))(*map(ctypes.addressof, pointers))
    gpu._call("cuLaunchKernelEx", ctypes.byref(config), ctypes.c_void_p(kernel), args, None)


@pytest.mark.parametrize("loop", ["flat", "rows", "planes", "strided"])
def test_another_librarys_kernel_that_never_waits_sees_the_result(loop):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("kernels start early from Hopper on")
    text = "__global__ void peek(volatile float* from, float* to) { *to = *from; }"
    peek = gpu._compiled(text, "peek", nvrtc.target(torch.cuda.get_device_capability()))
    x, seen = torch.zeros(4096, 4096, device="cuda"), torch.zeros(200, device="cuda")
    last, places = x[-1, -1], seen.unbind()
    with torchops.force(loop):
        torchops.binary(x, 0, "add", out=x)
        torch.cuda._sleep(50_000_000)  # so that the launches queue up
        for place in places:
            torchops.binary(x, 1, "add", out=x)
            launch_early(peek, last, place)
    assert seen.tolist() == list(range(1, 201))


def test_a_new_thread_launches_before_it_has_a_context():
    x, out = torch.tensor([[-1.0, 2], [0, 0]], device="cuda")
    for act in ("relu", "relu", "abs"):  # found, remembered, and compiled
        thread = threading.Thread(target=torchops.activation, args=(x, act), kwargs={"out": out})
        thread.start()
        thread.join()
        assert_same(out, getattr(torch, act)(x))
        out.zero_()


def test_a_kernel_is_compiled_during_a_capture():
    x = torch.zeros(3, 512, device="cuda", dtype=torch.float64)
    half = x.half()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = torchops.gated(x, half, "logical_not")
    half.fill_(3)
    graph.replay()
    assert out.unique().tolist() == [3]


@pytest.mark.parametrize("dtypes", [(torch.float64,) * 2, (torch.bfloat16, torch.float32)], ids=str)
def test_float64_and_mixed_dtypes_have_vector_kernels(dtypes):
    x, residual = (torch.ones(64, 1024, device="cuda", dtype=dtype) for dtype in dtypes)
    (launch,) = torchops.explain(torchops.bias_act, x, x[0], "erf", residual=residual)
    assert (launch.kernel, launch.vector_width) == ("rows", 16 // residual.itemsize)


@pytest.mark.parametrize("propagate_nan", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_relu_agrees_with_cudnn(dtype, propagate_nan, monkeypatch, pytestconfig):
    monkeypatch.syspath_prepend(pytestconfig.rootpath)
    from bench import cudnn

    special = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, 0.0, -0.0])
    x = torch.cat([special, torch.randn(994)]).to("cuda", dtype).view(10, 100).requires_grad_()
    grad = torch.rand_like(x) + 1
    ours = torchops.relu(x, propagate_nan=propagate_nan)
    theirs = cudnn.activation(x, "relu", propagate_nan=propagate_nan)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=propagate_nan)
    # Where a NaN is propagated, its gradient follows PyTorch.
    compared = ~ours.isnan()
    ours, theirs = (torch.autograd.grad(out, x, grad)[0][compared] for out in (ours, theirs))
    assert torch.equal(ours, theirs)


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
