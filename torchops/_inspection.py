"""`explain` shows what the selector chose, and `force` overrides it."""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator
from ctypes import c_bool, c_char_p, c_int, c_longlong, c_void_p
from dataclasses import dataclass

import torch

from torchops import _native
from torchops._native import constants, core

_KERNELS = (*constants.loops(), "reference")
_LONGEST_RUN: int = constants.longest_run()

_Listener = ctypes.CFUNCTYPE(
    None, c_char_p, c_char_p, c_bool, c_char_p, c_int, c_longlong, c_int, c_int, c_int
)
core.torchops_listen.argtypes, core.torchops_listen.restype = [c_void_p], c_void_p


@dataclass(frozen=True)
class Launch:
    """One pass over memory, or, if `kernel` is "reference", one use of stock ops in its place."""

    op: str
    kernel: str
    instruction_set: str | None = None  # on a CPU
    grid: int | None = None  # on a GPU: the number of blocks
    block: tuple[int, int] | None = None  # and each one's threads, across and down
    vector_width: int | None = None  # the elements in a CPU's register, or in a GPU thread's load
    sums: int = 0  # the small launches that follow, to add up partial sums

    def _cells(self) -> tuple[str, ...]:
        where = self.instruction_set or ""
        if self.block:
            where = f"grid {self.grid}, block {self.block[0]}x{self.block[1]}"
        return self.op, self.kernel, where, str(self.vector_width or ""), str(self.sums or "")


def as_table(lines: list[tuple[str, ...]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


class Launches(list[Launch]):
    """Prints as a table."""

    def __repr__(self) -> str:
        heading = ("op", "kernel", "runs on", "vector width", "sums")
        return as_table([heading, *map(Launch._cells, self)])


class _Listening(threading.local):
    reports: tuple[Launches, ...] = ()  # of each `explain` that this thread is in


_listening = _Listening()


def note(launch: Launch) -> None:
    for report in _listening.reports:
        report.append(launch)


def _on_launch(
    op: bytes,
    function: bytes,
    backward: bool,
    kernel: bytes,
    width: int,
    grid: int,
    across: int,
    down: int,
    sums: int,
) -> None:
    name = function.decode().removeprefix("torchops.")  # a formula's has its op in it
    if op != b"elementwise":
        name = op.decode() + (name and f"({name})")
    note(
        Launch(
            name + " backward" * backward,
            kernel.decode(),
            _native.instruction_set if width and not grid else None,
            grid or None,
            (across, down) if grid else None,
            width or None,
            sums,
        )
    )


_listener = _Listener(_on_launch)


def explain(fn: Callable[..., object], /, *args: object, **kwargs: object) -> Launches:
    """Runs `fn(*args, **kwargs)`, and returns a printable list of torchops' launches in it.

    Launches of a backward that `fn` runs are included. Those of other threads are not.
    """
    report, outer = Launches(), _listening.reports
    _listening.reports = (*outer, report)
    listener = core.torchops_listen(_listener)
    try:
        # Or a GPU's backward would run on a thread of the engine's.
        with torch.autograd.set_multithreading_enabled(False):
            fn(*args, **kwargs)
    finally:
        core.torchops_listen(listener)
        _listening.reports = outer
    return report


_forcing: dict[object, tuple[str | None, int | None]] = {}  # each open `force`, oldest first
_lock = threading.Lock()


def _publish() -> None:
    kernel = next((k for k, _ in reversed(_forcing.values()) if k), "")
    block_size = next((size for _, size in reversed(_forcing.values()) if size), 0)
    core.torchops_force(kernel.encode(), block_size)


@contextlib.contextmanager
def force(kernel: str | None = None, block_size: int | None = None) -> Iterator[None]:
    """Overrides the selector, in every thread. A launch that the choice does not fit raises.

    Args:
        kernel: flat, rows, planes, strided, owned_rows or reference.
        block_size: A power of two. On CUDA, the threads in a block: 32 to 256. On a CPU, the most
            elements in a run of the inner loop: 8 to 4096.
    """
    if kernel is not None and kernel not in _KERNELS:
        raise ValueError(
            f"torchops.force: kernel must be one of {', '.join(_KERNELS)}, but is {kernel!r}"
        )
    if block_size is not None and (isinstance(block_size, bool) or not isinstance(block_size, int)):
        raise TypeError(f"torchops.force: block_size must be an integer, but is {block_size!r}")
    if block_size is not None and block_size not in [
        2**i for i in range(3, _LONGEST_RUN.bit_length())
    ]:
        raise ValueError(
            f"torchops.force: block_size must be a power of two from 8 to {_LONGEST_RUN}, "
            f"but is {block_size}"
        )
    key = object()
    with _lock:
        _forcing[key] = (kernel, block_size)
        _publish()
    try:
        yield
    finally:
        with _lock:
            del _forcing[key]
            _publish()
