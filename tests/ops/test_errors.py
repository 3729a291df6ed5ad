"""Bad input is refused by name, before anything is written."""

import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchops
from tests.support.bounds import assert_same
from tests.support.catalogue import each_inplace

ops = torch.ops.torchops

# Arguments of bias_act beside an x of shape [2, 3, 4]; a list is the shape of a tensor.
BAD = [
    (
        {"bias": [4], "dim": 1},
        RuntimeError,
        "bias has 4 elements, but x of shape [2, 3, 4] has 3 along dim=1",
    ),
    (
        {"bias": [0], "dim": -1},
        RuntimeError,
        "bias has 0 elements, but x of shape [2, 3, 4] has 4 along dim=-1",
    ),
    (
        {"bias": [2, 2], "dim": 2},
        RuntimeError,
        "bias must be a vector (at most one extent above 1), but has shape [2, 2]",
    ),
    ({"bias": [3]}, RuntimeError, "bias of shape [3] does not broadcast to x of shape [2, 3, 4]"),
    ({"bias": [1, 2, 3, 4]}, RuntimeError, "bias of shape [1, 2, 3, 4] does not broadcast"),
    ({"bias": [4], "dim": 3}, IndexError, "dim=3 is out of range for x of shape [2, 3, 4]"),
    ({"dim": -4}, IndexError, "dim=-4 is out of range"),
    (
        {"residual": [3, 4]},
        RuntimeError,
        "residual has shape [3, 4], but must have the shape of x, [2, 3, 4]",
    ),
    ({"act": "gelu-tanh"}, ValueError, "act is 'gelu-tanh'; did you mean 'gelu_tanh'?"),
    ({"act": "SiLU"}, ValueError, "did you mean 'silu'?"),
    (
        {"act": ""},
        ValueError,
        "act must be one of identity, relu, relu6, leaky_relu",
    ),
    ({"act": "x" + "é" * 10**6}, ValueError, "act must be one of"),
    ({"act": "_relu_dropping_nan"}, ValueError, "act must be one of"),
    (
        {"act": "leaky_relu", "params": (1, 2)},
        TypeError,
        "params has 2 values, but leaky_relu takes 1",
    ),
    ({"params": "0.1"}, TypeError, "params must be a number or a tensor, but is a str"),
    ({"params": [1]}, TypeError, "params has 1 value, but relu takes 0"),
    ({"act": "elu", "params": (torch.ones(()),) * 3}, TypeError, "params has 3 values"),
    ({"act": "clamp", "params": 0}, TypeError, "clamp needs its parameter 'high'"),
    ({"act": "hardtanh", "params": (1, 0)}, RuntimeError, "hardtanh's low must not be above high"),
    (
        {"act": "leaky_relu", "params": [4], "dim": 1},
        RuntimeError,
        "slope has 4 elements, but x of shape [2, 3, 4] has 3 along dim=1",
    ),
    ({"act": "snake", "params": [2, 1, 1, 1]}, RuntimeError, "a of shape [2, 1, 1, 1] does not"),
    ({"keep": "input"}, ValueError, "keep must be 'mask' or 'output', but is 'input'"),
]


def refused(kind, message):
    return pytest.raises(kind, match=r"^torchops\.\w+: .*" + re.escape(message))


@each_inplace
@pytest.mark.parametrize(("arguments", "kind", "message"), BAD, ids=[bad[2][:30] for bad in BAD])
def test_bad_arguments(device, inplace, arguments, kind, message):
    x = torch.full((2, 3, 4), -1.0, device=device)
    tensors = {k: x.new_ones(v) for k, v in arguments.items() if isinstance(v, list)}
    with refused(kind, message):
        torchops.bias_act(x, **{"bias": None, **arguments, **tensors}, inplace=inplace)
    assert x._version == 0
    assert_same(x, torch.full_like(x, -1))


def test_a_bias_never_enlarges_x(device):
    with refused(RuntimeError, "bias of shape [3] does not broadcast to x of shape [2, 1]"):
        torchops.add_bias(torch.ones(2, 1, device=device), torch.ones(3, device=device))


def test_bad_arguments_of_gated_binary_and_fill(device):
    x = torch.ones(2, 5, device=device)
    gated, binary, fill_ = torchops.gated, torchops.binary, torchops.fill_
    for function, args, kind, message in [
        (gated, (x,), RuntimeError, "must have an even size, but gate has shape [2, 5]"),
        (gated, (x[0, 0],), RuntimeError, "but gate has shape []"),
        (gated, (x, x[0]), RuntimeError, "up has shape [5], but must have the shape of gate"),
        (gated, (x.char(), x), RuntimeError, "gate must be float16"),
        (gated, (x[:, :4], None, "elu", x[0, :4]), RuntimeError, "to gate of shape [2, 2]"),
        (gated, (x, x, "swiglu"), ValueError, "act is 'swiglu'"),
        (binary, (x, x, "max"), ValueError, "op must be one of add, sub, mul, div, maximum"),
        (binary, (x, x, "min"), ValueError, "did you mean 'minimum'?"),
        (binary, (x, x, "_fill"), ValueError, "op is '_fill'"),
        (binary, (x, x.t(), "add"), RuntimeError, "y of shape [5, 2] do not broadcast together"),
        (binary, (x, x.int(), "add"), RuntimeError, "y must be float16"),
        (binary, (x, x.to("meta"), "add"), RuntimeError, "y is on meta"),
        (binary, (x, "1", "add"), TypeError, "y must be a number or a tensor, but is a str"),
        (binary, (x, 1j, "add"), TypeError, "but is a complex"),
        (binary, (None, x, "add"), TypeError, "x must be a tensor, but is None"),
        (fill_, (x, x), RuntimeError, "value must be a number or a 0-d tensor"),
        (fill_, (x, 1e39), RuntimeError, "overflows x's dtype, float32"),
        (fill_, (x[:1].expand(2, 5), 0), RuntimeError, "overlaps itself"),
        (fill_, (x.detach().requires_grad_(), 0), RuntimeError, "a leaf Variable"),
    ]:
        with refused(kind, message):
            function(*args)
    assert (x == 1).all()


def test_none_for_a_tensor():
    for name, call in [
        ("input", lambda: torchops.relu(None)),
        ("x", lambda: torchops.bias_act(None, None)),
        ("bias", lambda: torchops.add_bias(torch.ones(2), None)),
    ]:
        with refused(TypeError, f"{name} must be a tensor, but is None"):
            call()


@pytest.mark.parametrize("name", ["x", "bias", "residual"])
def test_other_layouts(name):
    dense = torch.ones(2, 3)
    arguments = dict.fromkeys(["x", "bias", "residual"], dense)
    for tensor in (dense.to_sparse(), dense.to_sparse_csr(), torch.nested.nested_tensor([*dense])):
        with refused(RuntimeError, f"{name} must be dense or jagged"):
            torchops.bias_act(**{**arguments, name: tensor})


@each_inplace
@pytest.mark.parametrize("name", ["bias", "residual"])
def test_an_inference_tensor_is_not_saved(device, name, inplace):
    x = torch.ones(3, device=device, requires_grad=True) * 1
    with torch.inference_mode():
        arguments = {"bias": None, name: torch.ones(3, device=device), "inplace": inplace}
    with refused(RuntimeError, f"{name} must be saved for the backward"):
        torchops.bias_act(x, act="gelu", **arguments)
    assert (x == 1).all()
    assert_same(torchops.bias_act(x, act="relu", **arguments).detach(), [2, 2, 2])


@pytest.mark.parametrize("name", ["x", "bias", "residual"])
@pytest.mark.parametrize("dtype", ["int32", "bool", "complex64", "float8_e5m2"])
def test_other_dtypes(device, name, dtype):
    arguments = dict.fromkeys(["x", "bias", "residual"], torch.ones(2, device=device))
    arguments[name] = torch.empty(2, dtype=getattr(torch, dtype), device=device)
    allowed = "float32 or float64" if name == "bias" else "float32, float64, int8 or uint8"
    with refused(RuntimeError, f"{name} must be float16, bfloat16, {allowed}, but is {dtype}"):
        torchops.bias_act(**arguments)


@pytest.mark.parametrize("name", ["bias", "residual"])
def test_mixed_devices(device, name):
    x, other = torch.ones(2, device=device), "meta" if device == "cpu" else "cpu"
    with refused(RuntimeError, f"{name} is on {other}, but x is on {x.device}"):
        torchops.bias_act(x, **{"bias": None, name: x.to(other)})


def test_what_autograd_forbids_in_place_is_refused_before_the_write(device):
    leaf = torch.full((4,), -1.0, device=device, requires_grad=True)
    with torch.inference_mode():
        frozen = torch.full((4,), -1.0, device=device)
    for x, message in [
        (leaf, "torchops.relu_: a leaf Variable that requires grad"),
        (leaf[:2], "torchops.relu_: a view of a leaf Variable"),
        ((leaf * 1).chunk(2)[0], "torchops.relu_: .* returns multiple views"),
        (frozen, "inference tensor outside InferenceMode"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            torchops.relu(x, inplace=True)
        assert (x == -1).all()


def test_overlap_in_place(device):
    storage = torch.full((24,), -1.0, device=device)
    grid = storage.view(4, 6)
    for x in (storage[:1].expand(3), storage.unfold(0, 3, 2)):
        with refused(RuntimeError, "overlaps itself"):
            torchops.relu(x, inplace=True)
    with refused(RuntimeError, "bias (shape [6], strides [1]) partly overlaps x"):
        torchops.add_bias(grid, grid[0], inplace=True)
    for x, residual in [(grid[:, :3], grid[:, 2:5]), (grid[:, :4], grid[:, :4].t())]:
        with refused(RuntimeError, "partly overlaps x"):
            torchops.bias_act(x, None, residual=residual, inplace=True)
    assert (storage == -1).all()


def test_large_interleaved_views_do_not_overlap(device):
    x = torch.ones(2**21, 2, device=device)
    torchops.add_bias(x[:, 0], x[:, 1], inplace=True)
    assert_same(x.mean(0), [2, 1])


@settings(max_examples=400)
@given(data=st.data())
def test_overlap_is_decided_exactly(data):
    shape = data.draw(st.lists(st.integers(1, 3), min_size=1, max_size=3))
    strides = st.lists(st.integers(0, 14), min_size=len(shape), max_size=len(shape))
    storage = torch.arange(120.0)
    x, bias = (
        storage.as_strided(shape, data.draw(strides), data.draw(st.integers(0, 12))) for _ in "xb"
    )
    written, read = x.flatten().tolist(), bias.flatten().tolist()
    if len(set(written)) < len(written) or (written != read and set(written) & set(read)):
        with refused(RuntimeError, "overlaps"):
            torchops.add_bias(x, bias, inplace=True)
    else:
        expected = x + bias
        assert_same(torchops.add_bias(x, bias, inplace=True), expected)


def test_a_tensor_whose_storage_was_freed(device):
    x = torch.ones(8, device=device)[2:]
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"no memory behind it|not allocated"):
        torchops.relu(x)


def test_helper_ops_check_their_arguments(device):
    x = torch.ones(4, 9, device=device)
    mask = ops._bias_act(x, *[None] * 5, False, "relu", [], None, True)[1]
    good = {
        **dict.fromkeys(["x", "bias", "other", "first", "second", "dim"]),
        **dict.fromkeys(["other_dtype", "first_dtype", "second_dtype"]),
        "gated": False,
        **{"grad": x, "kept": mask, "act": "relu", "params": [], "order": [0, 1]},
        **{"bias_shape": [9], "x_dtype": x.dtype, "bias_dtype": x.dtype},
    }
    for change, message in [
        ({"kept": mask[1:]}, "the mask must be 5 contiguous uint8 values"),
        ({"kept": None}, "relu needs x or a mask"),
        ({"act": "tanh", "kept": None}, "tanh needs x or its output"),
        ({"act": "tanh"}, "the output must be float16"),
        ({"act": "tanh", "kept": x[1:]}, "the output has shape [3, 9]"),
        ({"act": "gelu"}, "gelu needs x"),
        ({"x": x[1:]}, "x has shape [3, 9]"),
        ({"order": [1, 1]}, "order must be a permutation of 2 axes"),
        ({"bias_shape": [8]}, "does not broadcast"),
        ({"x_dtype": torch.int8}, "a gradient must be float16"),
        ({"first_dtype": x.dtype}, "a gradient is asked for a term that is absent"),
        ({"gated": True}, "relu needs x"),
    ]:
        with refused(RuntimeError, message):
            ops._bias_act_backward(**{**good, **change})
