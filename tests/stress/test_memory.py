"""Training does not leak, and running out of memory does no lasting harm.

Both run in a new process. In one that has freed memory before, the holes would hide a leak, and
serve an allocation that should fail.
"""

import contextlib
import gc
import itertools
import math
import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import torchops
from tests.support.published_formulas import snake
from torchops._fuse import sizes

pytestmark = pytest.mark.stress

MIB = 2**20


def in_a_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def host_bytes():
    """Mapped, and resident."""
    pages = Path("/proc/self/statm").read_text().split()[:2]
    return [int(count) * resource.getpagesize() for count in pages]


def usage(device):
    gc.collect()
    found = {"resident": host_bytes()[1], "objects": sys.getallocatedblocks()}
    if device == "cuda":
        torch.cuda.synchronize()
        found |= {"used": torch.cuda.memory_allocated(), "reserved": torch.cuda.memory_reserved()}
    return found


def activations(device):
    """Each of these three returns a step of training, which returns its loss."""
    x, target = torch.randn(64, 32, device=device), torch.rand(64, 16, device=device)
    weights = [torch.ones(size, device=device, requires_grad=True) for size in (32, 32, 16)]
    bias, slope, scale = weights
    formula = torchops.elementwise(snake)

    def step():
        y = torchops.relu(torchops.bias_act(x, bias, "gelu", dim=1), inplace=True)
        y = torchops.binary(torchops.gated(torchops.activation(y, "swish", slope)), scale, "mul")
        loss = torch.nn.functional.mse_loss(formula(y, scale), target)
        gradients = torch.autograd.grad(loss, weights)
        with torch.no_grad():
            for weight, gradient in zip(weights, gradients, strict=True):
                torchops.binary(gradient, -0.01, "mul", out=weight, accumulate=True)
        with contextlib.suppress(IndexError):  # a refused call must not leak either
            torchops.add_bias(y, scale, dim=2)
        return loss.detach()

    return step


def descending(loss_of, weights):
    """Gradient descent, by a formula that writes to a list."""
    descend = torchops.elementwise(lambda weight, gradient: weight.sub_(0.01 * gradient))

    def step():
        gradients = torch.autograd.grad(loss := loss_of(), weights)
        with torch.no_grad():
            descend.foreach(weights, [*gradients])
        return loss.detach()

    return step


def norms(device):
    x, cos, sin = torch.randn(3, 16, 32, device=device)
    running, target = torch.ones(2, 32, device=device), torch.randint(32, (16,), device=device)
    weight = torch.ones(32, device=device, requires_grad=True)

    def loss():
        y = torchops.batch_norm(x, *running, weight, training=True, residual=x, act="relu")
        y, total = torchops.add_layer_norm(torchops.group_norm(y, 2, act="silu"), y, [32], weight)
        with contextlib.suppress(RuntimeError):
            torchops.rms_norm(y, [31])
        y = torchops.rms_norm(torchops.rotary(y, cos, sin), [32])
        return torchops.cross_entropy(y + total, target)

    return descending(loss, [weight])


class Gelu(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))


def fused_model(device):
    """Each step has another batch size than the last, and another momentum."""
    norm = nn.BatchNorm1d(8, momentum=None)
    model = nn.Sequential(norm, nn.ReLU(), nn.Linear(8, 8), Gelu()).to(device)
    with mock.patch.object(sizes, "NORM", sizes.ANY_SIZE):
        assert len(torchops.fuse(model).fused) == 2
    batches = itertools.cycle([torch.randn(rows, 8, device=device) for rows in range(8, 40)])
    return descending(lambda: model(next(batches)).square().mean(), [*model.parameters()])


def train(make, device, steps):
    """Returns how much each measure of memory grew, and the first and the last loss."""
    torch.manual_seed(0)
    step = make(device)
    first = step().item()
    for _ in range(500):
        step()
    usage(device)  # which has lazy imports of its own
    before = usage(device)
    for _ in range(steps):
        step()
    return {name: now - before[name] for name, now in usage(device).items()}, first, step().item()


@pytest.mark.parametrize("make", [activations, norms, fused_model])
def test_training_does_not_grow(device, stress, make):
    steps = 100_000 if stress else 3000
    growth, first_loss, last_loss = in_a_new_process(train, make, device, steps)
    print(growth)
    assert last_loss < first_loss
    # The heap's smallest block is 32 bytes: one for each of 100,000 steps would be 3 MiB.
    assert growth.pop("resident") <= 2 * MIB
    assert growth.pop("objects") < 500
    assert not any(growth.values()), growth


@contextlib.contextmanager
def with_room_for(device, room):
    if device == "cuda":
        torch.cuda.empty_cache()
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + room) / total)
        yield
        torch.cuda.set_per_process_memory_fraction(1.0)
    else:
        limits = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (host_bytes()[0] + room, limits[1]))
        yield
        resource.setrlimit(resource.RLIMIT_AS, limits)


def activation_step(x, reached):
    """Each of these two returns a step, and the tensors that it updates in its first stage."""
    bias, grad = torch.randn(4096, device=x.device, requires_grad=True), torch.randn_like(x)

    def step():
        reached.append("forward")
        y = torchops.bias_act(x, bias)
        reached.append("in place")
        y = torchops.activation(y, "gelu", inplace=True)  # keeps a copy
        reached.append("backward")
        return y.detach(), *torch.autograd.grad(y, (x, bias), grad)

    return step, torch.empty(0, device=x.device)


def norm_step(x, reached):
    weight, running = torch.randn(4096, requires_grad=True), torch.rand(2, 4096, device=x.device)
    weight, target = weight.to(x.device), torch.randint(4096, (4096,), device=x.device)
    cos, sin = torch.randn(2, 4096, device=x.device)

    def step():
        reached.append("batch norm")
        y = torchops.batch_norm(x, *running, weight, training=True, residual=x, act="relu")
        reached.append("group norm")
        y = torchops.group_norm(y, 8, act="silu")
        reached.append("row norm")
        y, _ = torchops.add_rms_norm(y, x, [4096], weight)
        loss = torchops.cross_entropy(torchops.rotary(y, cos, sin), target)
        reached.append("backward")
        return loss.detach(), *torch.autograd.grad(loss, (x, weight))

    return step, running


def run_out_of_memory(make, device):
    """Gives a step more and more room. Returns where it failed with each, or "nowhere"."""
    torch.manual_seed(0)
    torch.set_num_threads(1)  # a new thread needs memory too
    x, reached = torch.randn(4096, 4096, device=device, requires_grad=True), []  # 64 MiB
    step, running = make(x, reached)
    initial = running.clone()
    expected, updated, failures = step(), running.clone(), []
    for room in range(32 * MIB, 800 * MIB, 64 * MIB):
        running.copy_(initial)
        before, results = usage(device), None
        with with_room_for(device, room):
            try:
                results = step()
            except RuntimeError as raised:
                message = str(raised)
        # A norm that fails leaves its running statistics alone.
        assert torch.equal(running, initial if reached[-1] == reached[0] else updated)
        if results:
            assert all(map(torch.equal, results, expected))
            return [*failures, "nowhere"]
        assert "out of memory" in message or "can't allocate memory" in message, message
        failures.append(reached[-1])
        # None of the step's tensors is left behind.
        after = usage(device)
        assert after.get("used") == before.get("used")
        assert device == "cuda" or after["resident"] < before["resident"] + 32 * MIB
    return failures


@pytest.mark.parametrize(
    ("make", "stages"),
    [
        (activation_step, ["forward", "in place", "backward"]),
        (norm_step, ["batch norm", "group norm", "row norm", "backward"]),
    ],
    ids=["activations", "norms"],
)
def test_a_step_recovers_from_running_out_of_memory(device, make, stages):
    failures = in_a_new_process(run_out_of_memory, make, device)
    assert [*dict.fromkeys(failures)] == [*stages, "nowhere"]
