"""Times the optimizers of examples/optimizer.py over the parameters of GPT-2 small."""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor

from bench import timing
from bench.measure import ROUNDS
from bench.report import report
from bench.rows import Recorder, add_out_argument
from examples.optimizer import AdamW, Group, Lion

_WIDTH = 768
_NORM = [(_WIDTH,)] * 2
_LINEARS = [(1, 3), (1, 1), (1, 4), (4, 1)]  # inputs and outputs, in widths
_BLOCK = 2 * _NORM + [s for i, o in _LINEARS for s in ((i * _WIDTH, o * _WIDTH), (o * _WIDTH,))]
GPT2_SMALL = [(50257, _WIDTH), (1024, _WIDTH), *12 * _BLOCK, *_NORM]

Maker = Callable[[list[Tensor]], torch.optim.Optimizer]


class ForeachLion(Lion):
    """The same step in PyTorch's own ops over lists."""

    def update(self, group: Group, steps: list[int], *lists: list[Tensor]) -> None:
        (beta1, beta2), (params, grads, means) = group["betas"], lists
        torch._foreach_mul_(params, 1 - group["lr"] * group["weight_decay"])
        directions = torch._foreach_lerp(grads, means, beta1)
        torch._foreach_sign_(directions)
        torch._foreach_add_(params, directions, alpha=-group["lr"])
        torch._foreach_lerp_(means, grads, 1 - beta2)


# Each optimizer's passes over its parameters, and its peers.
OPTIMIZERS: dict[str, tuple[int, dict[str, Maker]]] = {
    "AdamW": (
        7,
        {
            "torchops": AdamW,
            "fused": lambda params: torch.optim.AdamW(params, fused=True),
            "foreach": lambda params: torch.optim.AdamW(params, foreach=True),
        },
    ),
    "Lion": (
        5,
        {
            "torchops": lambda params: Lion(params, weight_decay=0.1),
            "foreach": lambda params: ForeachLion(params, weight_decay=0.1),
        },
    ),
}


def _measure(peers: dict[str, Maker], device: str) -> dict[str, float]:
    """Seconds of wall time per step, once a first step has moved each peer's parameters alike."""
    torch.manual_seed(0)
    start, grads = ([torch.randn(s, device=device) for s in GPT2_SMALL] for _ in range(2))
    timers, first = {}, None
    for name, make in peers.items():
        params = [p.clone().requires_grad_() for p in start]
        for p, grad in zip(params, grads, strict=True):
            p.grad = grad
        optimizer = make(params)
        optimizer.step()
        first = first or [p.detach().clone() for p in params]
        torch.testing.assert_close(params, first, rtol=1e-6, atol=1e-6)
        timers[name] = timing.wall_timer(optimizer.step, device)
    return timing.medians(timers, ROUNDS[device])


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.optimizers", description=__doc__)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=("cuda", "cpu"), default=default)
    add_out_argument(parser)
    arguments = parser.parse_args()
    timing.reuse_freed_memory()
    recorder = Recorder(arguments.out, arguments.device)
    size = 4 * sum(torch.Size(shape).numel() for shape in GPT2_SMALL)
    for name, (passes, peers) in OPTIMIZERS.items():
        seconds = _measure(peers, arguments.device)
        if arguments.device == "cuda":
            seconds["floor"] = timing.gpu_floor_timer(passes * size)()
        recorder.add("optimizers", f"{name}, GPT-2 small", seconds, bytes=passes * size)
    report(recorder.rows)


if __name__ == "__main__":
    main()
