"""Measures whole training steps, forward and backward, of stock models and of fused ones."""

import argparse
import copy
import gc
import importlib.metadata
import importlib.util
import sys
import time
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

import torchops
from bench import timing
from bench.networks import TASKS, Task

ROUNDS = 21
PACKAGES = ("torch", "torchvision", "transformers", "liger_kernel")


class Variant:
    """One copy of a task's model. Between steps it holds its weights and nothing else."""

    def __init__(self, task: Task, model: nn.Module, sites: int | None = None) -> None:
        self.task, self.model, self.sites = task, model, sites
        self.device = task.batch[0].device.type

    def forward(self) -> Tensor:
        with torch.autocast(self.device, torch.bfloat16, enabled=self.task.autocast):
            return self.task.loss(self.model, *self.task.batch)

    def step(self) -> Tensor | None:
        """Returns the first weight's gradient, which has come through every layer."""
        self.forward().backward()
        first = next(weight for weight in self.model.parameters() if weight.dim() > 1).grad
        self.model.zero_grad()
        return first

    def seeded_gradient(self) -> Tensor:
        torch.manual_seed(0)
        gradient = self.step()
        assert gradient is not None
        return gradient.float()

    def busy(self) -> float:
        """Milliseconds for which the GPU works in a step. In the rest, it waits for the host."""
        kernels = [torch.profiler.ProfilerActivity.CUDA]
        with torch.profiler.profile(activities=kernels, acc_events=True) as profile:
            for _ in range(3):
                self.step()
            torch.cuda.synchronize()
        return sum(event.device_time_total for event in profile.key_averages()) / 3e3

    def memory(self) -> tuple[float, float]:
        """MiB at the step's peak, as if this model were alone, and MiB saved by its forward."""
        own = (*self.model.parameters(), *self.model.buffers(), *self.task.batch)
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        loss = self.forward()
        # Saved-tensor hooks cannot count this: under them, recompute is switched off.
        saved = torch.cuda.memory_allocated() - before
        loss.backward()
        peak = torch.cuda.max_memory_allocated() - before + sum(tensor.nbytes for tensor in own)
        self.model.zero_grad()
        return peak / 2**20, saved / 2**20


def with_liger(task: Task) -> Variant:
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    def forward(mlp: nn.Module, x: Tensor) -> Tensor:
        return mlp.down_proj(LigerSiLUMulFunction.apply(mlp.gate_proj(x), mlp.up_proj(x)))

    model = copy.deepcopy(task.model)
    for layer in model.model.layers:
        layer.mlp.forward = partial(forward, layer.mlp)
    return Variant(task, model, len(model.model.layers))


def variants(name: str, task: Task, with_compile: bool) -> Iterator[tuple[str, Variant]]:
    yield "eager", Variant(task, task.model)
    for label, recompute in ("fuse", False), ("fuse, recompute", True):
        model = copy.deepcopy(task.model)
        yield label, Variant(task, model, len(torchops.fuse(model, recompute=recompute).fused))
    if name == "llama":
        if task.batch[0].is_cuda and importlib.util.find_spec("liger_kernel"):
            yield "Liger's swiglu", with_liger(task)
        else:
            print("Leaving out Liger, which needs a GPU and liger-kernel", file=sys.stderr)
    if with_compile:
        yield "torch.compile", Variant(task, torch.compile(copy.deepcopy(task.model)))


def table(name: str, task: Task, with_compile: bool) -> str:
    """In Markdown. Every ratio, and the gradient's relative error, is to eager."""
    runs = dict(variants(name, task, with_compile))
    device, wanted = runs["eager"].device, runs["eager"].seeded_gradient()
    errors, first_steps = {}, {}
    for label, run in runs.items():
        start = time.perf_counter()
        errors[label] = f"{(run.seeded_gradient() - wanted).norm() / wanted.norm():.1e}"
        first_steps[label] = time.perf_counter() - start
    errors.pop("torch.compile", None)  # it draws other dropout masks
    timers = {label: timing.wall_timer(run.step, device) for label, run in runs.items()}
    seconds = timing.medians(timers, ROUNDS)
    memory = {label: run.memory() for label, run in runs.items() if device == "cuda"}
    busy = {label: run.busy() for label, run in runs.items() if device == "cuda"}

    lines = [
        "| Variant | Sites | ms | Speed-up | GPU busy, ms | Peak, MiB | × eager | Saved, MiB "
        "| × eager | Gradient error |",
        "|---|" + "--:|" * 9,
    ]
    for label, run in runs.items():
        cells = [label, "" if run.sites is None else str(run.sites)]
        cells += [f"{seconds[label] * 1e3:.1f}", f"{seconds['eager'] / seconds[label]:.3f}"]
        if memory:
            cells.append(f"{busy[label]:.1f}")
            for mib, eager_mib in zip(memory[label], memory["eager"], strict=True):
                cells += [f"{mib:,.0f}", f"{mib / eager_mib:.3f}"]
        else:
            cells += [""] * 5
        lines.append(f"| {' | '.join(cells)} | {errors.get(label, '')} |")
    if with_compile:
        lines.append(f"\ntorch.compile's first step took {first_steps['torch.compile']:.0f} s.")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(TASKS)}; all by default")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--small", action="store_true", help="tiny sizes, as a smoke test")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in TASKS]:
        parser.error(f"no model is named {unknown[0]}. The models are {', '.join(TASKS)}")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not arguments.small:
        parser.error("the full sizes need a GPU, and torch sees none. --small runs without one")

    installed = filter(importlib.util.find_spec, PACKAGES)
    versions = (f"{package} {importlib.metadata.version(package)}" for package in installed)
    print(torch.cuda.get_device_name() if device == "cuda" else "CPU", *versions, sep="; ")
    for name in arguments.names or TASKS:
        torch.manual_seed(0)
        with torch.device(device):
            task = TASKS[name](arguments.small)
        precision = "bfloat16 autocast" if task.autocast else "bfloat16 weights"
        print(f"\n{task.title}, {precision}{' (scaled down)' * arguments.small}\n", flush=True)
        print(table(name, task, not arguments.no_compile), flush=True)
        del task
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
