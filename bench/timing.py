"""Clocks. Peers take turns, round by round, so that a drift in the machine hits all alike."""

import ctypes
import statistics
import time
from collections.abc import Callable

import torch

Step = Callable[[], object]
Timer = Callable[[], float]  # seconds per step


def steps_timer(step: Step, device: str, count: int) -> Timer:
    """Runs so many steps, and then waits for the GPU."""

    def measure() -> float:
        start = time.perf_counter()
        for _ in range(count):
            step()
        if device == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    measure()
    return measure


def wall_timer(step: Step, device: str) -> Timer:
    """Runs the step for about 30 ms."""
    return steps_timer(step, device, max(1, round(0.03 / steps_timer(step, device, 2)())))


def graph_timer(step: Step, count: int = 10) -> Timer:
    """Replays a CUDA graph of several steps, which leaves the host out."""
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(count):
            step()

    def measure() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # keeps the GPU busy while the timed replay is queued
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / count

    return measure


def busy_timer(step: Step, count: int = 3) -> Timer:
    """Adds up the times of a step's kernels. For the rest, the GPU waits for the host."""

    def measure() -> float:
        kernels = [torch.profiler.ProfilerActivity.CUDA]
        with torch.profiler.profile(activities=kernels, acc_events=True) as profile:
            for _ in range(count):
                step()
            torch.cuda.synchronize()
        return sum(event.device_time_total for event in profile.key_averages()) / 1e6 / count

    return measure


def gpu_floor_timer(size: float) -> Timer:
    """The time for so many bytes, at the rate of `neg` on 512 MiB."""
    source = torch.randn(2**27, device="cuda")
    out = torch.empty_like(source)
    timer = graph_timer(lambda: torch.neg(source, out=out))
    return lambda: timer() * size / (source.nbytes + out.nbytes)


def medians(timers: dict[str, Timer], rounds: int) -> dict[str, float]:
    samples = [{name: timer() for name, timer in timers.items()} for _ in range(rounds)]
    return {name: statistics.median(sample[name] for sample in samples) for name in timers}


def reuse_freed_memory() -> None:
    """Stops glibc from returning memory, whose page faults would cost more than any kernel."""
    trim_threshold, mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(mmap_max, 0)
    libc.mallopt(trim_threshold, 2**31 - 1)


def forbid_huge_pages() -> None:
    set_thp_disable = 41
    ctypes.CDLL(None).prctl(set_thp_disable, *map(ctypes.c_ulong, (1, 0, 0, 0)))
