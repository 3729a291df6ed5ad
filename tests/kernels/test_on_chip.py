"""The norms where a cluster of a GPU holds a whole set, and takes both passes in one launch."""

import math

import pytest
import torch

import torchops
from tests.support.bounds import assert_same
from tests.support.catalogue import FIRST, each_dtype
from tests.support.checks import check_norm
from tests.support.layouts import strided_like
from tests.support.observing import has_clusters, launches

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not has_clusters(), reason="needs clusters")]

# name: shape, groups, and how x lies in memory
SHAPES = {
    "one packet": ((1, 3, 8), None, {}),
    "part of a warp": ((3, 5, 24), None, {}),
    "a short last step": ((37, 6, 12, 14), None, {}),
    "a full cluster": ((22, 3, 40, 36), None, {}),
    "idle warps": ((11, 2, 32, 8), None, {}),
    "channels between two axes": ((3, 4, 5, 16), None, {"permutation": [0, 2, 1, 3]}),
    "channels first of all": ((5, 4, 3, 40), None, {"permutation": [1, 0, 2, 3]}),
    "misaligned": ((9, 4, 20, 20), None, {"offset": 1}),
    "groups": ((3, 12, 20, 22), 3, {}),
    "groups that span blocks": ((2, 22, 24, 24), 2, {}),
    "groups of one sample": ((1, 12, 20, 22), 4, {}),
    "one group": ((1, 5, 4, 4, 33), 1, {}),
    "instances": ((3, 4, 48, 50), 4, {}),
    "instances of one sample": ((1, 4, 48, 50), 4, {}),
}
each_shape = pytest.mark.parametrize("name", SHAPES)


def operand(name, dtype, values=torch.randn):
    shape, _, layout = SHAPES[name]
    return strided_like(values(shape).to(dtype), "cuda", **layout)


def kernels(*args, **kwargs):
    """Checks a call against float64. Returns the kernel of each of its four passes."""
    return [launch.kernel for launch in torchops.explain(check_norm, *args, **kwargs)]


@each_shape
@each_dtype
def test_awkward_sets(name, dtype):
    x, groups = operand(name, dtype), SHAPES[name][1]
    assert kernels(x, groups, FIRST["silu"]) == ["on_chip"] * 4
    assert kernels(x, groups, FIRST["relu"], affine=False) == ["on_chip"] * 4


def sorted_values(shape, center=3e4):
    return torch.randn(math.prod(shape)).exp().sort().values.view(shape) + center


@each_shape
def test_awkward_data_far_from_zero(name):
    assert kernels(operand(name, torch.float32, sorted_values), SHAPES[name][1]) == ["on_chip"] * 4


@pytest.mark.parametrize(
    ("dtype", "length", "passes"),
    [(torch.float32, 32768, 2), (torch.bfloat16, 114688, 2), (torch.bfloat16, 57344, 4)],
    ids=str,
)
def test_awkward_sets_of_the_largest_size(dtype, length, passes):
    """The first is as long as a sum may be, and the others fill an H100's shared memory."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the sizes are for Hopper")
    x = sorted_values((4, 2, length), center=30).to("cuda", dtype)
    assert kernels(x).count("on_chip") == passes


@pytest.mark.parametrize(
    ("shape", "groups"), [((64, 140, 16, 16), None), ((12, 96, 48, 48), 12)], ids=str
)
def test_more_clusters_than_run_at_once(shape, groups):
    x = torch.randn(shape, device="cuda")
    assert kernels(x, groups, FIRST["relu"]) == ["on_chip"] * 4


def test_a_narrower_result():
    x = operand("groups", torch.float32)
    assert kernels(x, 3, FIRST["silu"], dtype=torch.bfloat16)[0] == "on_chip"


@pytest.mark.parametrize(
    ("shape", "groups", "layout"),
    [
        ((4, 6, 7, 7), None, {}),
        ((4, 6, 8, 8), None, {"pads": [0, 1, 0, 0]}),
        ((4, 6, 8, 8), 2, {"permutation": [0, 2, 3, 1]}),
        ((4, 6, 8, 8), 2, {"permutation": [0, 2, 1, 3]}),
        ((2, 1024, 8), 2, {}),
        ((2, 2, 700, 512), None, {}),
    ],
    ids=[
        "odd planes",
        "gaps",
        "channels last",
        "split groups",
        "many channels in a group",
        "too large",
    ],
)
def test_what_does_not_fit_takes_two_passes(shape, groups, layout):
    assert "on_chip" not in kernels(strided_like(torch.randn(shape), "cuda", **layout), groups)


def test_a_backward_takes_two_passes_if_a_channel_lies_in_pieces():
    x = strided_like(torch.randn(4, 3, 5, 16), "cuda", permutation=[0, 2, 1, 3])
    assert kernels(x, 1)[-1] != "on_chip"


@pytest.mark.parametrize(
    ("groups", "expected"), [(None, ["on_chip"] * 2), (3, ["on_chip", "on_chip", "finish"])]
)
def test_only_a_group_norms_parameters_need_another_launch(groups, expected):
    x = operand("groups", torch.float32).requires_grad_()
    weight, grad = torch.ones(12, device="cuda", requires_grad=True), torch.randn_like(x)

    def step():
        if groups:
            out = torchops.group_norm(x, groups, weight)
        else:
            out = torchops.batch_norm(x, None, None, weight, training=True)
        torch.autograd.grad(out, (x, weight), grad)

    assert launches(step) == (expected, set())


@pytest.mark.parametrize("groups", [None, 2])
def test_bits_do_not_depend_on_alignment_on_capture_or_on_whether_x_needs_a_gradient(groups):
    values, grad = torch.randn(2, 9, 22, 24, 24, device="cuda")
    weight = torch.randn(22, device="cuda")

    def step(x, wants_x=True):
        x, scale = x.detach().requires_grad_(wants_x), weight.detach().requires_grad_()
        for _ in range(3):  # each launch reads what the one before it has just written
            if groups:
                x = torchops.group_norm(x, groups, scale, act="silu")
            else:
                x = torchops.batch_norm(x, None, None, scale, training=True, act="silu")
        return x.detach(), *torch.autograd.grad(x, scale, grad)

    expected = step(values)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step(values)
    graph.replay()
    for found in (captured, step(strided_like(values, "cuda", offset=1)), step(values, False)):
        for actual, wanted in zip(found, expected, strict=True):
            assert_same(actual, wanted)
