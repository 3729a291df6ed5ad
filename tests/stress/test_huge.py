"""More than 2^32 elements on a GPU, and more than 2^31 on a CPU, through each loop.

A tensor is many copies of one random block, so each result must be copies of that block's own. The
block's size has odd factors, so an index that wraps around lands on another value.
"""

import fcntl
import math
import re
from pathlib import Path

import pytest
import torch

import torchops
from tests.support.bounds import SUM_ROUNDINGS, assert_within
from tests.support.catalogue import FIRST, GELU, RELU
from tests.support.checks import check_call
from tests.support.observing import has_clusters
from tests.support.published_formulas import snake

pytestmark = pytest.mark.stress

BLOCK = (61, 4104)
DTYPE = torch.bfloat16
BIAS_DIM = {"flat": None, "rows": -1, "planes": -2, "strided": -1}


def free_memory(device):
    if device == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]
    return 1024 * int(re.search(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[1])


@pytest.fixture
def copies(device, stress):
    """Enough that one in 17 lies past the limit, and shows in a sum."""
    if not stress:
        yield 5
        return
    elements = (2**32 if device == "cuda" else 2**31) * 17 // 16
    # Three such tensors at a time, a mask, and room to compare.
    needed = 3.3 * elements * DTYPE.itemsize
    with Path(__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the workers of pytest-xdist take turns
        if free_memory(device) < needed:
            pytest.skip(f"needs {needed / 2**30:.0f} GiB of free memory")
        yield elements // math.prod(BLOCK)
        torch.cuda.empty_cache()


def repeated(block, copies):
    return block.expand(copies, *block.shape).contiguous()


def assert_copies_of(block, whole, what):
    assert whole.shape[1:] == block.shape
    for i, part in enumerate(whole.detach().split(256)):
        expected = block.detach().view(torch.int64).expand(len(part), -1, -1)
        assert torch.equal(part.view(torch.int64), expected), f"{what}, from copy {256 * i} on"


def step(function, leaves, grad, block_out):
    """Checks the output, and returns the gradients and the loops that ran."""
    gradients = []

    def run():
        out = function(*leaves)
        assert_copies_of(block_out, out, "output")
        out.untyped_storage().resize_(0)  # the backward does not read it
        gradients.extend(torch.autograd.grad(out, leaves, grad))

    return gradients, [launch.kernel for launch in torchops.explain(run)]


@pytest.mark.parametrize("row", [RELU, GELU], ids=repr)
@pytest.mark.parametrize("loop", BIAS_DIM)
def test_each_loop(device, copies, loop, row):
    def function(x, bias=None):
        return torchops.bias_act(x, bias, row.act, dim=dim)

    dim = BIAS_DIM[loop]
    block, block_grad = torch.randn(2, *BLOCK, device=device).to(DTYPE)
    bias = [] if dim is None else [torch.randn(BLOCK[dim], device=device)]
    check_call(row, block, *bias, dim=dim, grad=block_grad)
    leaves = [each.detach().requires_grad_() for each in (block, *bias)]
    out = function(*leaves)
    expected = torch.autograd.grad(out, leaves, block_grad)

    if loop == "strided":
        x, grad = repeated(torch.stack([block, block_grad], -1), copies).unbind(-1)
    else:
        x, grad = repeated(block, copies), repeated(block_grad, copies)
    gradients, loops = step(function, [x.detach().requires_grad_(), *leaves[1:]], grad, out)

    assert loops == [loop, loop]
    assert_copies_of(expected[0], gradients[0], "gradient of x")
    if bias:
        # Both sums have the same terms, and each has its own roundings.
        size = expected[0].cpu().double().abs().sum(1 - dim % 2) * copies
        bound = 2 * SUM_ROUNDINGS * torch.finfo(torch.float32).eps * size
        assert_within(gradients[1], expected[1].cpu().double() * copies, bound, "gradient of bias")


@pytest.mark.parametrize(
    ("loop", "groups", "shape", "act"),
    [
        ("rows", None, (61, 4104), "silu"),
        ("planes", None, (1, 2, 61 * 2052), "silu"),
        ("planes", 19, (61, 57, 72), "silu"),
        ("on_chip", 61, (1, 183, 1368), "identity"),
    ],
)
def test_a_norm(device, copies, loop, groups, shape, act):
    """Copies of a batch have the batch's own statistics, up to their roundings."""
    if loop == "on_chip" and (device == "cpu" or not has_clusters()):
        pytest.skip("needs a GPU with clusters")

    def results(x, grad):
        bias = x.new_zeros(shape[1], dtype=torch.float32).requires_grad_()
        if groups:
            out = torchops.group_norm(x.requires_grad_(), groups, bias=bias, act=act)
        else:
            out = torchops.batch_norm(x.requires_grad_(), None, None, None, bias, True, act=act)
        last = out[-shape[0] :].clone()
        out.untyped_storage().resize_(0)  # the backward does not read it
        grad_x, grad_bias = torch.autograd.grad(out, (x, bias), grad)
        return last, grad_x[-shape[0] :].clone(), grad_bias / len(x)

    blocks, found = torch.randn(2, *shape, device=device).to(DTYPE), []
    whole = [repeated(block, copies).flatten(0, 1) for block in blocks]
    launches = torchops.explain(lambda: found.extend(results(*whole)))
    assert {launch.kernel for launch in launches} == {loop}
    torch.testing.assert_close(found, [*results(*blocks)], rtol=2**-6, atol=2**-8)


BY_ROWS = {
    "layer_norm": lambda x: torchops.layer_norm(x, x.shape[-1:]),
    "rms_norm": lambda x: torchops.rms_norm(x, x.shape[-1:]),
    "rotary": lambda x: torchops.rotary(x, *x.new_full((2, x.size(-1)), 0.5)),
    "cross_entropy": lambda x: torchops.cross_entropy(
        x, x.new_full(x.shape[:1], 7, dtype=torch.long), reduction="none"
    ),
}


@pytest.mark.parametrize("name", BY_ROWS)
def test_owned_rows(device, copies, name):
    block = torch.randn(BLOCK, device=device).to(DTYPE).requires_grad_()
    out = BY_ROWS[name](block)
    (expected,) = torch.autograd.grad(out, block, block_grad := torch.randn_like(out))

    x, grad = (repeated(each.detach(), copies).flatten(0, 1) for each in (block, block_grad))
    whole = BY_ROWS[name](x.requires_grad_())
    assert torch.equal(whole[-len(out) :], out)
    whole.untyped_storage().resize_(0)  # the backward does not read it
    (gradient,) = torch.autograd.grad(whole, x, grad)
    assert_copies_of(expected, gradient.unflatten(0, (copies, -1)), "gradient")


WITH_A_RESIDUAL = {
    "add_layer_norm": lambda x, residual, weight: torchops.add_layer_norm(
        x, residual, x.shape[-1:], weight
    )[0],
    "batch_norm": lambda x, residual, weight: torchops.batch_norm(
        x, None, None, weight, training=True, residual=residual, act="hardtanh"
    ),
}


@pytest.mark.parametrize("name", WITH_A_RESIDUAL)
def test_a_norm_with_a_residual_and_a_weight(device, copies, name):
    """x is the residual too, and the incoming gradient is expanded, so that all fits in memory."""

    def results(x):
        weight = x.new_ones(BLOCK[1], dtype=torch.float32).requires_grad_()
        out = WITH_A_RESIDUAL[name](x.requires_grad_(), x.detach(), weight)
        last = out[-BLOCK[0] :].clone()
        out.untyped_storage().resize_(0)  # the backward does not read it
        grad_x, grad_weight = torch.autograd.grad(out, (x, weight), grad.expand_as(x))
        return last, grad_x[-BLOCK[0] :].clone(), grad_weight / len(x)

    block = torch.randn(BLOCK, device=device).to(DTYPE)
    grad = torch.randn(BLOCK[1], device=device).to(DTYPE)
    found = results(repeated(block, copies).flatten(0, 1))
    for ours, expected in zip(found, results(block), strict=True):
        # By the norm, since a rounding may move an element past a bound of hardtanh.
        assert (ours - expected).norm() <= 2**-7 * expected.norm()


def test_a_formula(device, copies):
    block, block_grad = torch.randn(2, *BLOCK, device=device).to(DTYPE)
    formula, alpha = torchops.elementwise(snake), torch.rand(BLOCK[1], device=device).to(DTYPE) + 1
    out = formula(block.requires_grad_(), alpha)
    (expected,) = torch.autograd.grad(out, block, block_grad)

    x, grad = repeated(block.detach(), copies).requires_grad_(), repeated(block_grad, copies)
    (gradient,), loops = step(lambda x: formula(x, alpha), [x], grad, out)

    assert loops == ["rows"] * 2
    assert_copies_of(expected, gradient, "gradient")


def test_a_packed_gate(device, copies):
    block = torch.randn(BLOCK, device=device).to(DTYPE)
    gate, up = block.chunk(2, -1)
    block_grad = torch.randn_like(gate)
    check_call(FIRST["silu"], gate, up=up, grad=block_grad)
    out = torchops.gated(block.requires_grad_())
    (expected,) = torch.autograd.grad(out, block, block_grad)

    x = repeated(block.detach(), copies).requires_grad_()
    (gradient,), loops = step(torchops.gated, [x], repeated(block_grad, copies), out)

    assert loops == ["planes"] * 2
    assert_copies_of(expected, gradient, "gradient")
