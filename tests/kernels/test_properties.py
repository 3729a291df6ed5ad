"""Random calls: rank, shape, strides, offset, dim and dtype, each operand's drawn apart."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchops
from tests.support.bounds import assert_same
from tests.support.catalogue import DTYPES, KINDS, RELU
from tests.support.checks import check_binary, check_call
from tests.support.layouts import strided_like

pytestmark = pytest.mark.kernels

SIZES = st.one_of(
    st.integers(1, 9), st.sampled_from([0, 16, 31, 32, 33, 49, 64, 130, 256, 515, 1024, 4099])
)


@st.composite
def shapes(draw):
    shape = []
    for _ in range(draw(st.sampled_from([2, 3, 4, 2, 3, 1, 5, 6, 0]))):
        size = draw(SIZES)
        shape.insert(0, size if math.prod(max(s, 1) for s in shape) * size <= 100_000 else 2)
    return shape


@st.composite
def tensors(draw, shape, dtype, device, like=None, writable=False):
    """Half are laid out as `like`, or densely, since the fast loops take only those."""
    rank = len(shape)
    values = (torch.randn(shape) * 2).to(dtype)
    per_axis = lambda *choices: st.lists(st.sampled_from(choices), min_size=rank, max_size=rank)  # noqa: E731
    order = sorted(range(rank), key=lambda axis: -like.stride(axis)) if like is not None else None
    if order is None or draw(st.integers(0, 3)) == 3:
        order = draw(st.permutations(range(rank)))
    kind = draw(st.sampled_from(["dense"] * 4 + ["offset", "padded", "stepped", "expanded"]))
    view = strided_like(
        values,
        device,
        order,
        steps=draw(per_axis(1, 1, 2)) if kind == "stepped" else None,
        pads=draw(per_axis(0, 0, 1, 8)) if kind in ("padded", "stepped") else None,
        offset=0 if kind == "dense" else draw(st.sampled_from([0, 1, 3, 8])),
    )
    if kind == "expanded" and not writable:
        view = view[tuple(slice(stop) for stop in draw(per_axis(1, None)))].expand(shape)
    return view


@st.composite
def broadcast_operands(draw, shape, dim, device):
    rank = len(shape)
    if dim is None:
        own = [draw(st.sampled_from([size, 1])) for size in shape[draw(st.integers(0, rank)) :]]
    else:
        length = draw(st.sampled_from([shape[dim]] * 5 + [1]))
        own = [1] * draw(st.integers(0, 1)) + [length] + [1] * draw(st.integers(0, 2))
    return draw(tensors(own, draw(st.sampled_from(DTYPES)), device))


@st.composite
def biases(draw, shape, device):
    rank = len(shape)
    dim = draw(st.none() | st.integers(-rank, rank - 1)) if rank else None
    return draw(broadcast_operands(shape, dim, device)), dim


def same_order(out, x):
    """Whether `out` is dense, with its axes in the order of those that `x` really has."""
    axes = sorted((a for a in range(x.dim()) if x.size(a) > 1), key=out.stride)
    dense = all(out.stride(a) == math.prod(x.size(b) for b in axes[:i]) for i, a in enumerate(axes))
    strides = [x.stride(axis) for axis in axes if x.stride(axis)]
    return x.numel() == 0 or (dense and strides == sorted(strides))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@given(data=st.data())
def test_bias_act(device, dtype, data):
    torch.manual_seed(0)
    draw = data.draw
    shape, inplace = draw(shapes()), draw(st.booleans())
    x = draw(tensors(shape, dtype, device, writable=inplace))
    bias, dim = draw(st.one_of(biases(shape, device), biases(shape, device), st.just((None, None))))
    residual, result = None, dtype
    if draw(st.integers(0, 2)) == 2:
        residual = draw(tensors(shape, draw(st.sampled_from([dtype] * 3 + DTYPES)), device, x))
        result = dtype if inplace else torch.promote_types(dtype, residual.dtype)
    grad = draw(tensors(shape, result, device, x))
    row, keep = draw(st.sampled_from([RELU, *KINDS])), draw(st.sampled_from(["mask", "output"]))

    params = None
    if row.act in ("leaky_relu", "elu", "linear") and draw(st.booleans()):
        params = [draw(broadcast_operands(shape, dim, device)) for _ in row.params]

    storage = x.new_empty(0).set_(x.untyped_storage())
    before = storage.clone()
    out = check_call(row, x, bias, dim, residual, grad, keep, inplace, params=params)
    if inplace:
        before.as_strided(x.shape, x.stride(), x.storage_offset()).copy_(out.detach())
    else:
        assert same_order(out, x)
    assert_same(storage, before)


@given(data=st.data())
def test_relu_and_add_bias_are_exact(device, data):
    torch.manual_seed(0)
    draw = data.draw
    shape, inplace, dtype = draw(shapes()), draw(st.booleans()), draw(st.sampled_from(DTYPES))
    x = draw(tensors(shape, dtype, device, writable=inplace))
    bias, dim = draw(biases(shape, device))
    laid = bias if dim is None else bias.reshape(bias.numel(), *[1] * len(shape[dim:][1:]))
    compute = torch.promote_types(dtype, torch.float32)
    total = (x.double() + laid.to(compute).double()).to(compute).to(dtype)

    out = torchops.add_bias(x, bias, dim, inplace=inplace)
    assert_same(out, total)
    assert_same(torchops.relu(out, inplace), torch.where(total > 0, total, 0))


@given(data=st.data())
def test_gated(device, data):
    torch.manual_seed(0)
    draw = data.draw
    shape, dtype = draw(shapes()), draw(st.sampled_from(DTYPES))
    gate = draw(tensors(shape, dtype, device))
    up, grad = (draw(tensors(shape, dtype, device, gate)) for _ in "ug")
    assert same_order(check_call(draw(st.sampled_from(KINDS)), gate, up=up, grad=grad), gate)


@given(data=st.data())
def test_binary(device, data):
    torch.manual_seed(0)
    draw = data.draw
    shape = draw(shapes())
    full = st.sampled_from(DTYPES).flatmap(lambda dtype: tensors(shape, dtype, device))
    x, y = (draw(full | broadcast_operands(shape, None, device)) for _ in "xy")
    check_binary(draw(st.sampled_from(["sub", "mul", "maximum"])), x, y)
