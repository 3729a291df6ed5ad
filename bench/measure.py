"""One workload: check each peer's results, then time them all."""

import functools
import sys
from collections.abc import Callable

import torch
from torch import Tensor

from bench import timing
from bench.functions import STEPS
from bench.peers import AnyWorkload, Peer, peers_of
from bench.workloads import Workload

ROUNDS = {"cuda": 7, "cpu": 11, "chain": 31}
_CONSTANT = ("running", "fixed")  # how the names of operands that need no gradient start


def _leaves(operands: dict[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: x.detach().requires_grad_(x.is_floating_point() and not name.startswith(_CONSTANT))
        for name, x in operands.items()
    }


def _step(
    peer: Peer, operands: dict[str, Tensor], grads: list[Tensor], chain: int
) -> Callable[[], list[Tensor]]:
    operands = {name: peer.prepare(x) for name, x in operands.items()}
    grads = [*map(peer.prepare, grads)]

    def step() -> list[Tensor]:
        others = _leaves(operands)
        leaves = [x for x in others.values() if x.requires_grad]
        x, losses = others.pop("x"), []
        for _ in range(chain):
            out = peer.function(x, **others)
            results = out if isinstance(out, tuple) else (out,)
            if results[0].dim() == 0:  # a loss, which the next call cannot take
                losses.append(results[0])
            else:
                x = results[0]
            if len(results) == 2 and "residual" in others:  # a norm and its sum
                others["residual"] = results[1]
        found = torch.autograd.grad(losses or results, leaves, grads * (len(losses) or 1))
        return [*map(Tensor.detach, results), *found]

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
        leaves = _leaves(operands)
        function(leaves.pop("x"), **leaves)
    return sum(saved.values())


def _floor_timer(workload: AnyWorkload, x: Tensor) -> timing.Timer:
    """On a GPU, the fewest bytes at the rate of a large `neg`. On a CPU, two `neg`s of x."""
    if x.is_cuda:
        return timing.gpu_floor_timer(workload.fewest_bytes)
    timer = timing.wall_timer(functools.partial(torch.neg, x, out=torch.empty_like(x)), "cpu")
    return lambda: 2 * timer()


def measure(
    workload: AnyWorkload, device: str, *, with_compile: bool
) -> tuple[dict[str, float], dict[str, int]]:
    """Seconds per call by peer, and the bytes that torchops and eager PyTorch save."""
    torch.manual_seed(0)
    operands, grads = workload.inputs(device)
    peers = peers_of(workload, device, with_compile=with_compile)
    saved = {name: _saved_bytes(peers[name].function, operands) for name in ("torchops", "eager")}
    steps = {name: _step(peer, operands, grads, workload.chain) for name, peer in peers.items()}

    # A billion elements leave no room for float64, and 16-bit results have no need of it.
    wide = torch.float32 if operands["x"].dtype.itemsize == 2 else torch.float64
    oracle = Peer(workload.stock, lambda x: x.to(wide) if x.is_floating_point() else x)
    exact = _step(oracle, operands, grads, workload.chain)()
    slack = [0.0] * len(exact)
    if (
        not isinstance(workload, Workload)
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
        timers = {
            name: (timing.busy_timer if peers[name].waits else timing.graph_timer)(step)
            for name, step in steps.items()
        }
    else:
        timers = {name: timing.wall_timer(step, device) for name, step in steps.items()}
    if workload.chain == 1:
        timers["floor"] = _floor_timer(workload, operands["x"])
    seconds = timing.medians(timers, ROUNDS[device] if workload.chain == 1 else ROUNDS["chain"])
    return {name: time / workload.chain for name, time in seconds.items()}, saved
