"""Measures whole training steps, forward and backward, of stock models and of fused ones.

Each model has its own process and empty caches, so that its first step waits as a user's does.
"""

import argparse
import copy
import dataclasses
import importlib.util
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from threading import BrokenBarrierError
from typing import Any, TypeVar

import torch

import torchops
from bench import timing
from bench.networks import TASKS, Size, Task
from bench.report import report
from bench.rows import Recorder, Row, add_out_argument
from bench.variants import Variant, WithLiger

T = TypeVar("T")
PACKAGES = ("torchvision", "timm", "diffusers", "transformers", "liger_kernel")
ROUNDS, IN_A_ROW = 15, 4


@dataclasses.dataclass(frozen=True)
class Run:
    """What the processes that run side by side share."""

    device: str
    size: Size
    with_compile: bool
    out: Path
    caches: Path
    all_ready: Any  # a barrier
    few: Any  # a semaphore, for the first steps of `fuse`
    alone: Any  # a lock, for all that is timed after those


def prepare(run: Run, name: str) -> tuple[Task, dict[str, Variant], float]:
    """The stock model and a fused one, and what `fuse` and its first step took beyond a step."""
    os.environ["TORCHOPS_CACHE_DIR"] = str(run.caches / name / "torchops")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(run.caches / name / "inductor")
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # NVRTC would find there what another process compiled
    torch.manual_seed(0)
    with torch.device(run.device):
        task = TASKS[name](run.size)
    eager, model = Variant(task, task.model), copy.deepcopy(task.model)
    run.all_ready.wait()
    with run.few:
        eager.first_step()  # which starts cuDNN and cuBLAS, as any first step must
        usual, start = eager.first_step(), time.perf_counter()
        fused = Variant(task, model, len(torchops.fuse(model).fused))
        wait = time.perf_counter() - start + fused.first_step() - usual
    run.all_ready.wait()
    return task, {"eager": eager, "torchops": fused}, wait


def cold_wait(run: Run, name: str) -> float:
    return prepare(run, name)[2]


def measure(run: Run, name: str, cold: float) -> list[Row]:
    task, variants, warm = prepare(run, name)
    waits = {"torchops": cold, "warm": warm}
    if run.with_compile:
        variants["compile"] = Variant(task, torch.compile(copy.deepcopy(task.model)))
        waits["compile"] = variants["compile"].first_step()
    if run.device == "cpu":  # A second stock model shows how far page faults alone move a time.
        variants["copy"] = Variant(task, copy.deepcopy(task.model))
    else:
        model = copy.deepcopy(task.model)
        variants["recompute"] = Variant(task, model, len(torchops.fuse(model, True).fused))
        if name in ("llama", "qwen3") and importlib.util.find_spec("liger_kernel"):
            variants["Liger"] = WithLiger(task, name)
            variants["Liger"].first_step()
    run.all_ready.wait()
    with run.alone:
        print(f"Timing {task.name}", file=sys.stderr)
        recorder = Recorder(run.out, run.device, PACKAGES)
        record(recorder, task, variants, {label: round(1e6 * x) for label, x in waits.items()})
        torch.cuda.empty_cache()
    run.all_ready.wait()  # A process that ended would take time from the one being timed.
    return recorder.rows


def wall_times(variants: dict[str, Variant], rounds: int, count: int = 1) -> dict[str, float]:
    """Seconds for a step, where the host waits for the GPU once in `count` steps."""
    timers = {label: timing.steps_timer(x.step, x.device, count) for label, x in variants.items()}
    return timing.medians(timers, rounds)


def gradient_errors(task: Task, variants: dict[str, Variant]) -> dict[str, float]:
    """Relative to eager's gradient. That of eager in float32 shows what rounding alone can do."""
    # torch.compile draws other dropout masks, and so may float32.
    compared = {label: x for label, x in variants.items() if label != "compile"}
    if task.autocast and task.batch[0].is_cuda:
        compared["float32"] = Variant(dataclasses.replace(task, autocast=False), task.model)
    wanted = variants["eager"].seeded_gradient()
    return {
        label: float((x.seeded_gradient() - wanted).norm() / wanted.norm())
        for label, x in compared.items()
    }


def record(
    recorder: Recorder, task: Task, variants: dict[str, Variant], waits: dict[str, int]
) -> None:
    errors = gradient_errors(task, variants)
    torch.cuda.empty_cache()
    seconds = wall_times(variants, ROUNDS)
    more: dict[str, object] = {
        "sizes": task.sizes,
        "sites": {label: x.sites for label, x in variants.items() if x.sites is not None},
        "gradient_error": errors,
        "first_step_us": waits,
    }
    if task.batch[0].is_cuda:
        two = dataclasses.replace(task, batch=tuple(x[:2] for x in task.batch))
        small = {label: Variant(two, variants[label].model) for label in ("eager", "torchops")}
        for key, times in (
            ("in_a_row_us", wall_times(variants, 3, IN_A_ROW)),
            ("batch_2_us", wall_times(small, 3 * ROUNDS)),
        ):
            more[key] = {label: round(1e6 * x) for label, x in times.items()}
        memory = {label: x.memory() for label, x in variants.items()}
        more["peak_bytes"] = {label: peak for label, (peak, _) in memory.items()}
        more["saved_bytes"] = {label: saved for label, (_, saved) in memory.items()}
        # This comes last, since the profiler may leave launches slower.
        more["busy_us"] = {label: round(x.busy()) for label, x in variants.items()}
    recorder.add("steps", task.name, seconds, **more)


def or_abort(function: Callable[..., T], run: Run, *args: object) -> T:
    """A process that fails must not leave the others waiting."""
    try:
        return function(run, *args)
    except BaseException:
        run.all_ready.abort()
        raise


def side_by_side(function: Callable[..., T], run: Run, *lists: list[Any]) -> list[T]:
    with ProcessPoolExecutor(len(lists[0]), multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(or_abort, function, run, *args) for args in zip(*lists, strict=True)]
    # The first error is the cause, and the others are of the broken barrier.
    for job in sorted(jobs, key=lambda job: isinstance(job.exception(), BrokenBarrierError)):
        job.result()
    return [job.result() for job in jobs]


def main() -> None:
    parser = argparse.ArgumentParser(f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(TASKS)}; all by default")
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=("cuda", "cpu"), default=default)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--small", action="store_true", help="tiny sizes, as a smoke test")
    parser.add_argument(
        "--jobs",
        type=int,
        default=1,
        help="how many models compile at once; they are timed in turn",
    )
    add_out_argument(parser)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in TASKS]:
        parser.error(f"no model is named {unknown[0]}. The models are {', '.join(TASKS)}")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch sees none")
    if arguments.jobs < 1:
        parser.error("--jobs must be 1 or more")
    arguments.out.open("a").close()  # a bad path fails here, before anything is measured

    size = Size.TINY if arguments.small else Size.GPU if arguments.device == "cuda" else Size.CPU
    options = arguments.device, size, not arguments.no_compile, arguments.out
    names, rows = [*dict.fromkeys(arguments.names or TASKS)], []
    with multiprocessing.Manager() as shared, tempfile.TemporaryDirectory() as caches:
        for start in range(0, len(names), arguments.jobs):
            group = names[start : start + arguments.jobs]
            turns = shared.Barrier(len(group)), shared.Semaphore(4), shared.Lock()
            run = Run(*options, Path(caches), *turns)
            for found in side_by_side(measure, run, group, side_by_side(cold_wait, run, group)):
                rows += found
    report(rows)


if __name__ == "__main__":
    main()
