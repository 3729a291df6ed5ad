"""Measures whole training steps, forward and backward, of stock models and of fused ones."""

import argparse
import copy
import gc
import importlib.util
import sys
import time
from collections.abc import Iterator
from unittest import mock

import torch
from torch import Tensor, nn

import torchops
from bench import timing
from bench.networks import TASKS, Task
from bench.report import report
from bench.rows import Recorder, add_out_argument

ROUNDS = 21
PACKAGES = ("torchvision", "timm", "diffusers", "transformers", "liger_kernel")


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
        """Microseconds for which the GPU works in a step. In the rest, it waits for the host."""
        return 1e6 * timing.busy_timer(self.step)()

    def memory(self) -> tuple[int, int]:
        """Bytes at the step's peak, as if this model were alone, and bytes saved by its forward."""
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
        return peak, saved


class WithLiger(Variant):
    """With all of Liger's patches. Those of the model's Python module hold in its forward alone."""

    def __init__(self, task: Task, name: str) -> None:
        from liger_kernel import transformers as liger

        super().__init__(task, copy.deepcopy(task.model))
        self._globals = vars(sys.modules[type(task.model).__module__])
        with mock.patch.dict(self._globals):
            getattr(liger, f"apply_liger_kernel_to_{name}")(model=self.model)
            self._patched = dict(self._globals)

    def forward(self) -> Tensor:
        stock = dict(self._globals)
        self._globals.update(self._patched)
        try:
            return super().forward()
        finally:
            self._globals.update(stock)


def variants(name: str, task: Task, with_compile: bool) -> Iterator[tuple[str, Variant]]:
    yield "eager", Variant(task, task.model)
    for label, recompute in ("torchops", False), ("recompute", True):
        model = copy.deepcopy(task.model)
        yield label, Variant(task, model, len(torchops.fuse(model, recompute=recompute).fused))
    if name in ("llama", "qwen3"):
        if task.batch[0].is_cuda and importlib.util.find_spec("liger_kernel"):
            yield "Liger", WithLiger(task, name)
        else:
            print("Leaving out Liger, which needs a GPU and liger-kernel", file=sys.stderr)
    if with_compile:
        yield "compile", Variant(task, torch.compile(copy.deepcopy(task.model)))


def record(recorder: Recorder, title: str, runs: dict[str, Variant]) -> None:
    """Measures the variants of one model. A gradient's error is relative to eager's gradient."""
    device, wanted = runs["eager"].device, runs["eager"].seeded_gradient()
    errors, first_steps = {}, {}
    for label, run in runs.items():
        start = time.perf_counter()
        errors[label] = float((run.seeded_gradient() - wanted).norm() / wanted.norm())
        first_steps[label] = round(1e6 * (time.perf_counter() - start))
    del first_steps["eager"]  # its first step gave `wanted`
    errors.pop("compile", None)  # it draws other dropout masks
    timers = {label: timing.wall_timer(run.step, device) for label, run in runs.items()}
    seconds = timing.medians(timers, ROUNDS)
    more = {
        "sites": {label: run.sites for label, run in runs.items() if run.sites is not None},
        "gradient_error": errors,
        "first_step_us": first_steps,
    }
    if device == "cuda":
        memory = {label: run.memory() for label, run in runs.items()}
        more["peak_bytes"] = {label: peak for label, (peak, _) in memory.items()}
        more["saved_bytes"] = {label: saved for label, (_, saved) in memory.items()}
        more["busy_us"] = {label: round(run.busy()) for label, run in runs.items()}
    recorder.add("steps", title, seconds, **more)


def make_task(name: str, device: str, small: bool) -> Task:
    torch.manual_seed(0)
    with torch.device(device):
        return TASKS[name](small)


def main() -> None:
    parser = argparse.ArgumentParser(f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(TASKS)}; all by default")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--small", action="store_true", help="tiny sizes, as a smoke test")
    parser.add_argument(
        "--warm", action="store_true", help="only fill torch.compile's cache, and measure nothing"
    )
    add_out_argument(parser)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in TASKS]:
        parser.error(f"no model is named {unknown[0]}. The models are {', '.join(TASKS)}")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not arguments.small:
        parser.error("the full sizes need a GPU, and torch sees none. --small runs without one")

    names = arguments.names or TASKS
    if arguments.warm:
        for name in names:
            task = make_task(name, device, arguments.small)
            Variant(task, torch.compile(task.model)).step()
        return

    recorder = Recorder(arguments.out, device, PACKAGES)
    for number, name in enumerate(names, 1):
        task = make_task(name, device, arguments.small)
        title = task.title + ", scaled down" * arguments.small
        print(f"[{number}/{len(names)}] {title}", file=sys.stderr)
        record(recorder, title, dict(variants(name, task, not arguments.no_compile)))
        del task
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
    report(recorder.rows)


if __name__ == "__main__":
    main()
