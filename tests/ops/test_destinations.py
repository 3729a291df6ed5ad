"""`out` and `accumulate`."""

import contextlib
import re

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import torchops
from tests.support.bounds import assert_same
from tests.support.catalogue import each_dtype, each_function
from tests.support.layouts import strided_like

pytestmark = pytest.mark.kernels

# Of x, another full-size operand and a broadcast operand.
CALLS = {
    "add_bias": lambda x, y, operand, **to: torchops.add_bias(x, operand, **to),
    "activation": lambda x, y, operand, **to: torchops.activation(x, "elu", operand, **to),
    "bias_act": lambda x, y, operand, **to: torchops.bias_act(x, operand, "relu", residual=y, **to),
    "binary": lambda x, y, operand, **to: torchops.binary(x, y, "mul", **to),
    "binary_broadcast": lambda x, y, operand, **to: torchops.binary(operand, x, "sub", **to),
    "binary_number": lambda x, y, operand, **to: torchops.binary(x, 3, "div", **to),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
each_accumulate = pytest.mark.parametrize("accumulate", [False, True])
PATHS = {
    "fused": contextlib.nullcontext,
    "reference": lambda: torchops.force("reference"),
    "mode": lambda: FlopCounterMode(display=False),
}


def operands(device, dtype=torch.float32):
    return [torch.randn(shape).to(device, dtype) for shape in ((9, 141), (9, 141), (141,))]


@each_call
@each_dtype
@each_accumulate
@pytest.mark.parametrize(
    "layout", [{}, {"permutation": [1, 0]}, {"pads": [0, 5], "offset": 1}], ids=str
)
def test_out_gets_the_result_rounded_once(device, call, dtype, accumulate, layout):
    given = operands(device, dtype)
    out = strided_like(torch.randn(9, 141).to(dtype), device, **layout)
    storage = out.new_empty(0).set_(out.untyped_storage())
    expected, strides, version = storage.clone(), out.stride(), out._version
    result = call(*given)
    if accumulate:
        result = out + call(*(t.to(torch.promote_types(dtype, torch.float32)) for t in given))
    expected.as_strided(out.shape, strides, out.storage_offset()).copy_(result)

    assert call(*given, out=out, accumulate=accumulate) is out
    assert (out.stride(), out._version) == (strides, version + 1)
    if call is CALLS["activation"] and accumulate and dtype.itemsize == 2:
        # Its 16-bit approximation is shorter than the float32 one.
        torch.testing.assert_close(storage, expected, equal_nan=True)
    else:
        assert_same(storage, expected)


@each_function
def test_every_function_accumulates(device, row):
    x, out = row.sample(70, device=device), torch.randn(70, device=device)
    expected = out + torchops.activation(x, row.act, row.params)
    assert_same(torchops.activation(x, row.act, row.params, out=out, accumulate=True), expected)


@each_call
@each_accumulate
@pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)
@pytest.mark.parametrize("alias", [0, 1])
def test_out_may_be_an_operand(device, call, accumulate, path, alias):
    given = operands(device)
    expected = call(*given) + accumulate * given[alias]
    with path():
        call(*given, out=given[alias], accumulate=accumulate)
    torch.testing.assert_close(given[alias], expected)


@each_call
def test_a_bad_out_is_refused_unwritten(device, call):
    given = operands(device)
    zeros = torch.zeros(10, 141, device=device)
    with torch.inference_mode():
        frozen = zeros[1:].clone()
    for out, x, message in [
        (zeros, given[0], "out has shape [10, 141], but the result has shape [9, 141]"),
        (zeros[:0], given[0], "out is never resized"),
        (zeros[1:].double(), given[0], "out is float64, but the result is float32"),
        (zeros[0].expand(9, 141), given[0], "out, which overlaps itself"),
        (zeros[1:], zeros[:9], "partly overlaps out"),
        (zeros[1:].clone().requires_grad_(), given[0], "but out requires grad"),
        (zeros[1:], given[0].clone().requires_grad_(), "a call with out is not differentiable"),
        (frozen, given[0], "out, which is an inference tensor"),
    ]:
        with pytest.raises(RuntimeError, match=r"^torchops\.\w+: .*" + re.escape(message)):
            call(x, *given[1:], out=out)
        assert not out.any()
    with pytest.raises(RuntimeError, match="out is on meta"):
        call(*given, out=zeros[1:].to("meta"))
    with pytest.raises(ValueError, match="accumulate=True adds to out, but out is None"):
        call(*given, accumulate=True)


def test_out_and_inplace_exclude_each_other():
    with pytest.raises(ValueError, match="inplace=True or out, but not both"):
        torchops.activation(torch.ones(2), "relu", inplace=True, out=torch.ones(2))


@each_call
def test_without_grad_mode_operands_may_require_grad(device, call):
    given = [t.requires_grad_() for t in operands(device)]
    with torch.no_grad():
        assert_same(call(*given, out=torch.empty_like(given[0])), call(*given))


@each_call
def test_a_write_to_out_is_seen_by_earlier_ops(device, call):
    saved = torch.randn(9, 141, device=device)
    loss = (torch.ones_like(saved, requires_grad=True) * saved).sum()
    call(*operands(device), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("accumulate", [False, True])
def test_a_tangent_passes_through_out_under_functionalize(device, accumulate):
    def function(x):
        return torchops.binary(x, x, "mul", out=x * 3, accumulate=accumulate)

    x = torch.tensor([1.0, 2], device=device)
    found = torch.func.jvp(torch.func.functionalize(function), (x,), (torch.ones_like(x),))
    assert_same(torch.stack(found), [[4, 10], [5, 7]] if accumulate else [[1, 4], [2, 4]])
