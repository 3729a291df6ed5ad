"""`explain` and `force`, and that every loop gives the same values."""

import threading

import pytest
import torch

import torchops
from tests.support.bounds import SUM_ROUNDINGS, assert_same, assert_within
from tests.support.catalogue import (
    DTYPES,
    FIRST,
    GELU,
    KINDS,
    RELU,
    ROWS,
    each_dtype,
    each_function,
)
from tests.support.checks import check_call
from tests.support.layouts import AWKWARD, each_awkward, operands, strided_like
from torchops import _native

pytestmark = pytest.mark.kernels
LOOPS = ["flat", "rows", "planes", "strided"]


def kernels(function, *args):
    return [launch.kernel for launch in torchops.explain(function, *args)]


def sizes_of_terms(function, inputs):
    """For each input, the sum of the sizes of its gradient's terms, by stock ops in float64."""
    full = [t.cpu().double().expand(inputs[0].shape).clone().requires_grad_() for t in inputs]
    with torchops.force("reference"):
        terms = torch.autograd.grad(function(*full), full, full[0].detach(), materialize_grads=True)
    return [term.abs().sum_to_size(t.shape) for term, t in zip(terms, inputs, strict=True)]


def assert_sums_agree(actual, expected, size, compute):
    """Two loops add the same terms (rule 6 of docs/reference.md), each in its own order.

    Each sum is within SUM_ROUNDINGS of the exact one (rule 7), so the two are within twice that.
    If they are stored in a narrower dtype, each moves by half an ulp more.
    """
    exact = expected.cpu().double()
    bound = 2 * SUM_ROUNDINGS * torch.finfo(compute).eps * size
    if actual.dtype != compute:
        bound = bound + torch.finfo(actual.dtype).eps * exact.abs()
    assert actual.dtype == expected.dtype
    assert not actual.isnan().any()
    assert_within(actual, exact, bound, "summed gradient")


def assert_loops_agree(function, inputs, loops):
    """In the result and in full-size gradients, bit for bit; in sums, to their bound."""

    def step():
        leaves = [t.detach().requires_grad_() for t in inputs]
        out = function(*leaves)
        results.append([out.detach(), *torch.autograd.grad(out, leaves, inputs[0])])

    results = []
    step()
    compute = torch.promote_types(inputs[0].dtype, torch.float32)
    sizes = None, *sizes_of_terms(function, inputs)
    for loop in loops:
        with torchops.force(loop):
            assert kernels(step) == [loop] * 2
        for actual, expected, size in zip(results[-1], results[0], sizes, strict=True):
            if actual.shape == inputs[0].shape:
                assert_same(actual, expected)
            else:
                assert_sums_agree(actual, expected, size, compute)


@pytest.mark.stress
@each_function
@each_dtype
def test_every_loop_gives_the_same_values(device, row, dtype, stress):
    # On a GPU each case compiles 22 kernels, so most functions take one dtype in turn.
    if (
        device == "cuda"
        and not stress
        and row not in KINDS
        and dtype != DTYPES[ROWS.index(row) % len(DTYPES)]
    ):
        pytest.skip("runs with --stress")
    x, up = (row.sample(3, 4, 70, device=device, dtype=dtype) for _ in "xu")
    broadcast = [torch.full((4, 1), float(p), device=device) for p in (0.01, *row.params)]
    assert_loops_agree(
        lambda x: torchops.activation(x, row.act, row.params),
        [x],
        LOOPS if row.act != "identity" else [],
    )
    assert_loops_agree(lambda *xs: torchops.gated(*xs, row.act, row.params), [x, up], LOOPS)
    loops = [loop for loop in LOOPS if loop != "flat"]
    assert_loops_agree(lambda x, b, *p: torchops.bias_act(x, b, row.act, p), [x, *broadcast], loops)


@each_dtype
@pytest.mark.parametrize("op", ["mul", "div", "pow"])
def test_every_loop_gives_the_same_values_of_binary(device, dtype, op):
    x, y = torch.rand(2, 3, 4, 70).to(device, dtype) + 0.5
    assert_loops_agree(lambda *xs: torchops.binary(*xs, op), [x, y], LOOPS)


@each_awkward
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_awkward_shapes_in_each_loop_that_fits(device, name, dtype):
    x, bias, dim = operands(name, device, dtype)
    fitted = []
    for loop, block_size in zip([*LOOPS, None, None], [None, 64, 128, 32, 32, 128], strict=True):
        try:
            with torchops.force(loop, block_size):
                check_call(RELU, x, bias, dim, grad=torch.randn_like(x))
                if x.numel() < 100_000:
                    check_call(
                        FIRST["elu"], x, bias, dim, grad=torch.randn_like(x), params=[bias.abs()]
                    )
            fitted.append(loop)
        except RuntimeError as error:
            if "does not fit" not in str(error):
                raise
    assert fitted[-3:] == ["strided", None, None]
    assert len(fitted) > 3 or AWKWARD[name][2]


@pytest.mark.parametrize("shape", [(), (5,), (3, 700)], ids=str)
@pytest.mark.parametrize("loop", LOOPS)
def test_a_call_with_no_broadcast_operand_fits_every_loop(device, shape, loop):
    x = torch.randn(shape, device=device)
    with torchops.force(loop):
        check_call(RELU, x, grad=torch.ones((), device=device).expand(shape))
        check_call(GELU, x)


@pytest.mark.parametrize(
    ("forced", "layout", "message"),
    [
        (("flat",), {}, "kernel='flat', block_size=None.* a broadcast operand varies"),
        (("planes",), {}, "a broadcast operand varies along the fastest axis"),
        (("rows",), {"steps": [1, 2]}, "has a stride of 2 along the fastest axis"),
    ],
)
def test_a_loop_that_does_not_fit(device, forced, layout, message):
    x = strided_like(torch.zeros(4, 64), device, **layout)
    version = x._version
    with torchops.force(*forced), pytest.raises(RuntimeError, match=message):
        torchops.add_bias(x, torch.ones(64, device=device), inplace=True)
    assert x._version == version
    assert not x.any()


@pytest.mark.gpu
def test_what_does_not_fit_on_cuda():
    x = torch.ones(4, device="cuda")
    for size in (16, 512):
        with (
            torchops.force(block_size=size),
            pytest.raises(RuntimeError, match="32 to 256 threads"),
        ):
            torchops.relu(x)


@pytest.mark.parametrize(
    ("forced", "kind", "message"),
    [
        (
            {"kernel": "row"},
            ValueError,
            "one of flat, rows, planes, strided, owned_rows, reference, but is",
        ),
        *(({"block_size": n}, ValueError, "a power of two from 8") for n in (0, -64, 100, 2**40)),
        ({"block_size": 64.0}, TypeError, "must be an integer"),
    ],
)
def test_bad_arguments_of_force(forced, kind, message):
    with pytest.raises(kind, match=message), torchops.force(**forced):
        pass


def test_force_nests_ends_and_holds_in_every_thread(device):
    x, seen = torch.ones(4, device=device), []

    def look():
        seen.extend(kernels(torchops.relu, x))

    with torchops.force("rows"):
        with pytest.raises(KeyError), torchops.force("reference"):  # noqa: PT012
            look()
            raise KeyError
        with torchops.force(block_size=64):
            thread = threading.Thread(target=look)
            thread.start()
            thread.join()
    look()
    assert seen == ["reference", "rows", "flat"]


def test_explain_describes_each_launch(device):
    x = torch.randn(4096, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
    bias = torch.zeros(64, device=device, requires_grad=True)
    with torchops.force(block_size=128):
        report = torchops.explain(lambda fn: fn(x, bias, "gelu").backward(x), fn=torchops.bias_act)
    assert [(r.op, r.kernel, r.sums > 0) for r in report] == [
        ("bias_act(gelu)", "rows", False),
        ("bias_act(gelu) backward", "rows", True),
    ]
    first = report[0]
    if device == "cpu":
        width = {"AVX512": 16, "AVX2": 8, "DEFAULT": 4}[_native.instruction_set]
        assert (first.instruction_set, first.vector_width) == (_native.instruction_set, width)
        assert first.grid is first.block is None
    else:
        assert (first.instruction_set, first.vector_width) == (None, 8)
        assert first.block[0] * first.block[1] == 128
        assert first.grid > 1
    header, forward, _ = str(report).splitlines()
    assert forward[header.index("kernel") :].startswith("rows")
    assert (first.instruction_set or f"grid {first.grid}") in forward


def test_explain_names_the_op_that_was_called():
    x = torch.zeros(3)
    found = torchops.explain(lambda: torchops.fill_(torchops.add_bias(x, x), 1))
    assert [launch.op for launch in found] == ["add_bias", "fill_"]


def test_explain_shows_the_reference_path_and_formulas(device):
    double = torchops.elementwise(lambda x: x + x)
    x = torch.randn(5, device=device, requires_grad=True)

    def step():
        out = torchops.binary(double(torchops.silu(x)), 2, "mul")
        torch.autograd.grad(out.sum(), x, create_graph=True)

    names = ["activation(silu)", "elementwise(<lambda>)", "binary(mul)"]
    assert [(launch.op, launch.kernel) for launch in torchops.explain(step)] == [
        *((name, "flat") for name in names),
        *((name + " backward", "reference") for name in reversed(names)),
    ]
    with torchops.force("reference"):
        assert kernels(step) == ["reference"] * 3
    assert kernels(torch.func.vmap(torchops.tanh), x) == ["reference"]


def test_explain_nests_and_sees_only_its_own_thread():
    x, inner = torch.ones(4), []

    def outer():
        thread = threading.Thread(target=torchops.tanh, args=(x,))
        thread.start()
        thread.join()
        with pytest.raises(ZeroDivisionError):
            torchops.explain(lambda: 1 / 0)
        inner.extend(torchops.explain(torchops.relu, x))
        torchops.silu(x)

    assert [launch.op for launch in torchops.explain(outer)] == [
        "activation(relu)",
        "activation(silu)",
    ]
    assert len(inner) == 1
