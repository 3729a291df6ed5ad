"""Training does not leak, and running out of memory does no lasting harm.

Both run in a new process. In one that has freed memory before, the holes would hide a leak, and
serve an allocation that should fail.
"""

import contextlib
import gc
import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

import torchops
from tests.support.published_formulas import snake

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


def train(device, steps):
    """Returns how much each measure of memory grew, and the first and the last loss."""
    torch.manual_seed(0)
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

    first = step().item()
    for _ in range(500):
        step()
    usage(device)  # which has lazy imports of its own
    before = usage(device)
    for _ in range(steps):
        step()
    return {name: now - before[name] for name, now in usage(device).items()}, first, step().item()


def test_training_does_not_grow(device, stress):
    growth, first_loss, last_loss = in_a_new_process(train, device, 100_000 if stress else 3000)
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


def run_out_of_memory(device):
    """Gives a step more and more room. Returns where it failed with each, or "nowhere"."""
    torch.manual_seed(0)
    torch.set_num_threads(1)  # a new thread needs memory too
    x = torch.randn(4096, 4096, device=device, requires_grad=True)  # 64 MiB
    bias = torch.randn(4096, device=device, requires_grad=True)
    grad, reached = torch.randn_like(x), []

    def step():
        reached.append("forward")
        y = torchops.bias_act(x, bias)
        reached.append("in place")
        y = torchops.activation(y, "gelu", inplace=True)  # keeps a copy
        reached.append("backward")
        return y.detach(), *torch.autograd.grad(y, (x, bias), grad)

    expected, failures = step(), []
    for room in range(32 * MIB, 500 * MIB, 64 * MIB):
        before, results = usage(device), None
        with with_room_for(device, room):
            try:
                results = step()
            except RuntimeError as raised:
                message = str(raised)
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


def test_a_step_recovers_from_running_out_of_memory(device):
    failures = in_a_new_process(run_out_of_memory, device)
    assert [*dict.fromkeys(failures)] == ["forward", "in place", "backward", "nowhere"]
