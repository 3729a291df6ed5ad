"""One workload: check each peer's results, then time them all."""

import functools
import sys
from collections.abc import Callable

import torch
from torch import Tensor

import torchops
from bench import timing
from bench.formulas import Formula
from bench.workloads import Workload

Function = Callable[..., Tensor]
ROUNDS = {"cuda": 7, "cpu": 11}


def _step(
    function: Function, operands: dict[str, Tensor], grad: Tensor, chain: int
) -> list[Tensor]:
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in operands.items()}
    out = leaves["x"]
    for _ in range(chain):
        out = function(**{**leaves, "x": out})
    return [out.detach(), *torch.autograd.grad(out, list(leaves.values()), grad)]


def _error(result: Tensor, exact: Tensor) -> float:
    return float((result - exact).norm() / exact.norm())


def _fault(results: list[Tensor], exact: list[Tensor], slack: list[float]) -> str | None:
    for result, wanted, least in zip(results, exact, slack, strict=True):
        error = _error(result, wanted)
        if not error < max(least, 1e-2 if result.dtype.itemsize == 2 else 1e-5):
            return f"a relative error of {error:.1e}"
    return None


def _held_bytes(function: Function, operands: dict[str, Tensor]) -> int:
    """The size of the storages that one call holds for its backward."""
    held = {}

    def pack(tensor: Tensor) -> Tensor:
        held[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        function(**{name: tensor.detach().requires_grad_() for name, tensor in operands.items()})
    return sum(held.values())


def _floor_timer(workload: Workload | Formula, x: Tensor) -> timing.Timer:
    """On a GPU, the fewest bytes at the rate of a large `neg`. On a CPU, two `neg`s of x."""
    source = torch.randn(2**27, device="cuda") if x.is_cuda else x
    stream = functools.partial(torch.neg, source, out=torch.empty_like(source))
    if x.is_cuda:
        timer, streams = timing.graph_timer(stream), workload.fewest_bytes / (2 * source.nbytes)
    else:
        timer, streams = timing.wall_timer(stream, "cpu"), 2
    return lambda: timer() * streams


def measure(
    workload: Workload | Formula, device: str, *, with_compile: bool
) -> tuple[dict[str, float], dict[str, int]]:
    """Microseconds per call, and bytes held, by peer."""
    torch.manual_seed(0)
    operands, grad = workload.inputs(device)
    peers: dict[str, Function] = {"torchops": workload.fused, "eager": workload.stock}
    if isinstance(workload, Formula) and workload.built_in:
        peers["built_in"] = functools.partial(torchops.bias_act, bias=None, act=workload.built_in)
    if with_compile:
        torch.compiler.reset()
        # Else the cache on disk may answer with code for another instruction set, which crashes.
        torch.compiler.config.cache_key_tag = torch.backends.cpu.get_cpu_capability()
        peers["compile"] = torch.compile(workload.stock, dynamic=False)

    wide = {name: tensor.double() for name, tensor in operands.items()}
    exact = _step(workload.stock, wide, grad.double(), workload.chain)
    steps = {
        peer: functools.partial(_step, function, operands, grad, workload.chain)
        for peer, function in peers.items()
    }
    slack = [0.0] * len(exact)
    if isinstance(workload, Formula):
        # It may amplify roundings, as a chain of snakes does. Eager's error shows how much.
        slack = [4 * error for error in map(_error, steps["eager"](), exact)]
    for peer in list(peers):
        if fault := _fault(steps[peer](), exact, slack):
            if peer != "compile":
                raise SystemExit(f"{peer} is wrong: {fault}")
            print(f"{peer} is left out: {fault}", file=sys.stderr)
            del peers[peer], steps[peer]
    del wide, exact

    if device == "cuda" and workload.chain == 1:
        timers = {peer: timing.graph_timer(step) for peer, step in steps.items()}
    else:
        timers = {peer: timing.wall_timer(step, device) for peer, step in steps.items()}
    if workload.chain == 1:
        timers["floor"] = _floor_timer(workload, operands["x"])
    seconds = timing.medians(timers, ROUNDS[device])
    return (
        {peer: 1e6 * time / workload.chain for peer, time in seconds.items()},
        {peer: _held_bytes(function, operands) for peer, function in peers.items()},
    )
