"""The norms against float64, in every loop, layout and dtype, and on data that cancels."""

import math

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import torchops
from tests.support.bounds import assert_same
from tests.support.catalogue import DTYPES, FIRST, each_dtype, each_function
from tests.support.checks import check_norm
from tests.support.layouts import AWKWARD, strided_like
from tests.support.observing import launches
from tests.support.threads import threads

pytestmark = pytest.mark.kernels

LAST = {"permutation": [0, 2, 3, 1]}
# name: shape, groups, and how x lies in memory
SHAPES = {
    **{
        name: (shape, math.gcd(shape[1], 4), layout)
        for name, (shape, dim, layout) in AWKWARD.items()
        if dim == 1 and len(shape) <= 5
    },
    "three channels": ((9, 3, 33, 35), 1, LAST),
    "a short last row": ((1, 24, 91, 91), 3, LAST),
    "blocks of rows": ((3, 64, 24, 20), 8, LAST),
    "blocks with a short last row": ((3, 5, 37, 29), 1, LAST),
    "narrow blocks": ((7, 12, 1, 7), 3, LAST),
    "few rows": ((2, 320, 3, 3), 32, LAST),
    "wide groups": ((2, 512, 5, 5), 2, LAST),
    "tiny planes": ((5, 12, 3), 4, {}),
    "odd short planes": ((3, 10, 13, 13), 5, {}),
    "one channel": ((3, 1, 7001), 1, {}),
}
each_shape = pytest.mark.parametrize("name", SHAPES)
each_norm = pytest.mark.parametrize("grouped", [False, True], ids=["batch", "group"])


def operand(name, device, dtype, values=torch.randn):
    shape, _, layout = SHAPES[name]
    return strided_like(values(shape).to(dtype), device, **layout)


@each_norm
@each_shape
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_awkward_shapes(device, name, grouped, dtype):
    x, residual = (operand(name, device, dtype) for _ in range(2))
    groups = SHAPES[name][1] if grouped else None
    check_norm(x, groups, FIRST["silu"])
    check_norm(x, groups, FIRST["relu"], residual)


@each_norm
@pytest.mark.parametrize("kernel", ["rows", "planes", "strided"])
@pytest.mark.parametrize("block_size", [None, 32])
@pytest.mark.parametrize("shape", [(5, 6, 7, 7), (3, 4, 1100)], ids=str)
def test_every_loop_on_awkward_planes(device, grouped, kernel, block_size, shape):
    x, residual = torch.randn(2, *shape, device=device) + 5
    with torchops.force(kernel, block_size=block_size):
        report = torchops.explain(
            check_norm, x, 2 if grouped else None, FIRST["leaky_relu"], residual
        )
    assert {launch.kernel for launch in report} == {kernel}


@pytest.mark.parametrize(
    ("shape", "groups", "layout"),
    [
        ((4, 24, 73, 73), 8, LAST),
        ((4, 64, 256, 2), 8, LAST | {"pads": [0, 0, 0, 2]}),
        ((256, 64, 2, 2), None, {"pads": [0, 0, 2, 2]}),
    ],
    ids=["no even fold", "a narrow crop", "a crop of tiny planes"],
)
def test_a_cpu_keeps_fewer_partial_sums_than_elements(shape, groups, layout):
    x = strided_like(torch.randn(shape), "cpu", **layout)
    cpu = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=cpu, profile_memory=True) as profile:
        if groups:
            torchops.group_norm(x, groups)
        else:
            torchops.batch_norm(x, None, None, training=True)
    sizes = [event.nbytes() for event in profile.profiler.kineto_results.events()]
    assert x.nbytes <= sum(size for size in sizes if size > 0) < 1.5 * x.nbytes


# Each is larger than two threads take at once, and leaves them a shorter last share.
BANDED = {
    "groups": ((5, 48, 31, 33), 6, {}),
    "groups of short planes": ((15, 256, 7, 7), 32, {}),
    "groups of long planes": ((1, 14, 17001), 7, {}),
    "groups of a view": ((5, 48, 31, 33), 6, {"pads": [0, 1, 0, 3]}),
    "samples": ((13, 72, 15, 13), 8, LAST),
    "samples that end within a byte of a mask": ((13, 21, 29, 23), 7, LAST),
    "channels": ((3, 23, 181, 179), None, {}),
    "channels of short planes": ((48, 999, 7, 7), None, {}),
    "channels first of all": ((3, 23, 61, 59), None, {"permutation": [1, 0, 2, 3]}),
}


@pytest.mark.parametrize("name", BANDED)
@pytest.mark.parametrize(
    ("dtype", "act", "adds"),
    [(torch.float32, "leaky_relu", True), (torch.bfloat16, "silu", False)],
    ids=["mask", "smooth"],
)
def test_bands_give_the_bits_of_whole_passes(name, dtype, act, adds):
    shape, groups, layout = BANDED[name]
    x, residual, grad = (
        strided_like(torch.randn(shape).to(dtype), "cpu", **layout) for _ in range(3)
    )
    weight, bias = torch.randn(2, shape[1])
    leaves = [each.requires_grad_() for each in (x, weight, bias, residual)[: 3 + adds]]
    joined, results = {"residual": residual if adds else None, "act": act}, []

    def step():
        running = torch.ones(2, shape[1]).unbind()
        if groups:
            out = torchops.group_norm(x, groups, weight, bias, **joined)
        else:
            out = torchops.batch_norm(x, *running, weight, bias, True, **joined)
        results.append([out, *running, *torch.autograd.grad(out, leaves, grad)])

    for count, banded in ((16, 0), (1, 2), (2, 2)):
        with threads(count):
            assert launches(step)[0].count("bands") == banded
    for other in results[1:]:
        for actual, expected in zip(other, results[0], strict=True):
            assert_same(actual, expected)


@each_function
def test_every_function(device, row):
    x = torch.randn(4, 8, 9, 8, device=device).contiguous(memory_format=torch.channels_last)
    check_norm(x, None, row)
    check_norm(x, 4, row, torch.randn_like(x) / 100)


@st.composite
def calls(draw):
    shape = draw(
        st.lists(st.sampled_from([1, 2, 3, 4, 7, 8, 12, 33, 64, 130]), min_size=2, max_size=5)
    )
    groups = draw(st.sampled_from([None, None, 1, shape[1], math.gcd(shape[1], 4)]))
    assume((groups or shape[1]) < math.prod(shape) <= 60_000)
    layouts = st.fixed_dictionaries(
        {"permutation": st.permutations(range(len(shape))), "offset": st.sampled_from([0, 0, 1])},
        optional={
            "pads": st.lists(st.sampled_from([0, 0, 3]), min_size=len(shape), max_size=len(shape))
        },
    )
    own = draw(layouts)
    others = [draw(st.just(own) | layouts) for _ in range(2)]
    return shape, groups, [own, *others]


# Each dtype has one function, since a GPU compiles a kernel for each pair in each loop.
@pytest.mark.parametrize(
    ("dtype", "act"), [*zip(DTYPES, ("relu", "silu", "tanh", "leaky_relu"), strict=True)], ids=str
)
@settings(max_examples=settings().max_examples // len(DTYPES))
@given(
    calls(),
    st.tuples(*[st.booleans()] * 3),
    st.integers(0, 999),
)
def test_properties_of_any_call(device, dtype, act, call, choices, seed):
    torch.manual_seed(seed)
    (shape, groups, layouts), (adds, trains, affine) = call, choices
    x, residual, grad = (
        strided_like(torch.randn(shape).to(dtype), device, **layout) for layout in layouts
    )
    check_norm(
        x,
        groups,
        FIRST[act],
        residual if adds else None,
        trains or bool(groups),
        grad,
        affine=affine,
    )


@each_dtype
@pytest.mark.parametrize("result", DTYPES, ids=str)
def test_mixed_dtypes(device, dtype, result):
    x = torch.randn(3, 8, 40, 30, device=device).to(dtype)
    check_norm(x, 2, FIRST["silu"], dtype=result)
    check_norm(x, None, FIRST["relu"], torch.randn_like(x).to(result))


@each_norm
@each_shape
def test_a_variance_does_not_cancel(device, name, grouped):
    """Within each set, as many values are 30000 as 30002."""
    shape, groups, layout = SHAPES[name]
    axis = (2 if len(shape) > 2 else 1) if grouped else 0
    shape, groups = (
        [size * (1 + (i == axis)) for i, size in enumerate(shape)],
        groups if axis == 2 else 1,
    )
    signs = (
        (torch.arange(shape[axis]) % 2 * 2 - 1.0)
        .view(-1, *[1] * (len(shape) - axis - 1))
        .expand(shape)
    )
    x = strided_like(30001 + signs, device, **layout)
    out = (
        torchops.group_norm(x, groups, eps=0)
        if grouped
        else torchops.batch_norm(x, None, None, training=True, eps=0)
    )
    torch.testing.assert_close(out.cpu(), signs, rtol=0, atol=4e-7)


def first_is_far(shape):
    values = torch.randn(shape)
    values[(0, slice(None), *[0] * (len(shape) - 2))] = 1e5
    return values


DATA = {
    "the first is far from the rest": first_is_far,
    "sorted": lambda shape: torch.randn(math.prod(shape)).exp().sort().values.view(shape),
    "far from zero": lambda shape: torch.randn(shape) + 3e5,
    "huge": lambda shape: torch.randn(shape) * 1e15,
    "constant": lambda shape: torch.full(shape, 1234.567),
}


@each_norm
@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize(
    "name", ["tall", "a short last row", "long planes", "small planes", "every other"]
)
def test_awkward_data(device, name, data, grouped):
    check_norm(
        operand(name, device, torch.float32, DATA[data]), SHAPES[name][1] if grouped else None
    )


@each_norm
@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("name", ["channels last", "small planes"])
def test_a_nan_stays_in_its_set(device, name, bad, grouped):
    x = operand(name, device, torch.float32)
    x[1, 0, 0, 0] = bad
    expected = torch.zeros_like(x, dtype=torch.bool)
    if grouped:
        out, expected[1, : x.size(1) // 4] = torchops.group_norm(x, 4), True
    else:
        out, expected[:, 0] = torchops.batch_norm(x, None, None, training=True), True
    assert_same(out.isnan(), expected)


@pytest.mark.parametrize("name", ["channels last", "even planes"])
def test_a_gradient_in_another_layout_or_expanded(device, name):
    x = operand(name, device, torch.bfloat16)
    other = torch.contiguous_format if name == "channels last" else torch.channels_last
    for grad in (torch.randn_like(x).contiguous(memory_format=other), x.new_ones(()).expand_as(x)):
        check_norm(x, None, FIRST["silu"], grad=grad)
        check_norm(x, 1, FIRST["relu"], x.flip(0), grad=grad)
