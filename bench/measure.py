"""One workload: check each peer's results, then time them all."""

import functools
import sys
from collections.abc import Callable

import torch
from torch import Tensor

from bench import timing
from bench.formulas import Formula
from bench.functions import STEPS
from bench.peers import Peer, peers_of
from bench.workloads import Workload

ROUNDS = {"cuda": 7, "cpu": 11, "chain": 31}


def _step(
    peer: Peer, operands: dict[str, Tensor], grad: Tensor, chain: int
) -> Callable[[], list[Tensor]]:
    operands, grad = {name: peer.prepare(t) for name, t in operands.items()}, peer.prepare(grad)

    def step() -> list[Tensor]:
        leaves = {name: tensor.detach().requires_grad_() for name, tensor in operands.items()}
        others = dict(leaves)
        out = others.pop("x")
        for _ in range(chain):
            out = peer.function(out, **others)
        return [out.detach(), *torch.autograd.grad(out, list(leaves.values()), grad)]

    return step


def _error(result: Tensor, exact: Tensor) -> float:
    error = (result.detach().to_dense() - exact).norm()
    return float(error / exact.norm()) if error else 0.0


def _fault(results: list[Tensor], exact: list[Tensor], slack: list[float]) -> str | None:
    for result, wanted, least in zip(results, exact, slack, strict=True):
        error = _error(result, wanted)
        if not error < max(least, 1e-2 if result.dtype.itemsize == 2 else 1e-5):
            return f"a relative error of {error:.1e}"
    return None


def _saved_bytes(function: Callable[..., Tensor], operands: dict[str, Tensor]) -> int:
    """The size of the storages that one call saves for its backward."""
    saved = {}

    def pack(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        leaves = {name: tensor.detach().requires_grad_() for name, tensor in operands.items()}
        function(leaves.pop("x"), **leaves)
    return sum(saved.values())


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
    """Seconds per call by peer, and the bytes that torchops and eager PyTorch save."""
    torch.manual_seed(0)
    operands, grad = workload.inputs(device)
    peers = peers_of(workload, device, with_compile=with_compile)
    saved = {name: _saved_bytes(peers[name].function, operands) for name in ("torchops", "eager")}
    steps = {name: _step(peer, operands, grad, workload.chain) for name, peer in peers.items()}

    # A billion elements leave no room for float64, and 16-bit results have no need of it.
    wide = torch.float32 if grad.dtype.itemsize == 2 else torch.float64
    exact = _step(Peer(workload.stock, lambda t: t.to(wide)), operands, grad, workload.chain)()
    slack = [0.0] * len(exact)
    if (
        isinstance(workload, Formula)
        or workload.chain > 1
        or workload.other_dtype
        or workload.act in STEPS
    ):
        # These may amplify roundings. Eager's error shows how much.
        slack = [4 * error for error in map(_error, steps["eager"](), exact)]
    for name in peers:
        if fault := _fault(steps[name](), exact, slack):
            if name in saved:
                raise SystemExit(f"{name} is wrong: {fault}")
            print(f"{name} is left out: {fault}", file=sys.stderr)
            del steps[name]
    del exact

    if device == "cuda" and workload.chain == 1:
        timers = {name: timing.graph_timer(step) for name, step in steps.items()}
    else:
        timers = {name: timing.wall_timer(step, device) for name, step in steps.items()}
    if workload.chain == 1:
        timers["floor"] = _floor_timer(workload, operands["x"])
    seconds = timing.medians(timers, ROUNDS[device] if workload.chain == 1 else ROUNDS["chain"])
    return {name: time / workload.chain for name, time in seconds.items()}, saved
