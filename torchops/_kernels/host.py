"""Compiles a program for this CPU with the host's C++ compiler, and loads it."""

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from torchops import _native
from torchops._kernels import cache
from torchops._threads import once

_FLAGS = [
    *_native.build["instruction_sets"][_native.instruction_set],
    "-std=c++17",
    "-shared",
    "-fPIC",
    "-s",
]
# A kernel calls Sleef, PyTorch's vector maths library. It finds that through our library for the
# instruction set, which is loaded already, and links in a fraction of the time of PyTorch's own.
_LIBRARY = _native.folder / f"libtorchops_cpu_{_native.instruction_set.lower()}.so"
_SECONDS = 600
_REMEDY = "Install g++ or clang++, or set CXX to one"


def source(definitions: str, dtype: int) -> str:
    """The text to compile. `definitions` is C++ that defines `Program`."""
    return f"""#include "cpu/run.h"
{definitions}
extern "C" __attribute__((visibility("default"))) const cpu::Run torchops_kernel =
    cpu::run<Program, cpu::TypeOf<DType({dtype:d})>>;
"""


def _compiler() -> list[str]:
    """Its command, or an empty one."""
    chosen = shlex.split(os.environ.get("CXX", ""))
    for name, *options in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if path := shutil.which(name):
            return [str(Path(path).absolute()), *options]
    return []


def _compile(compiler: list[str], text: str) -> bytes:
    if not compiler:
        raise cache.CompileError(f"no C++ compiler was found. {_REMEDY}")
    with tempfile.TemporaryDirectory(prefix="torchops-") as folder:
        Path(folder, "kernel.cpp").write_text(text)
        command = [*compiler, *_FLAGS, f"-I{cache.INCLUDE}", "kernel.cpp", "-okernel.so"]
        command += ["-Wl,--no-as-needed", str(_LIBRARY)]
        with Path(folder, "log").open("w+", errors="replace") as log:
            try:
                subprocess.run(
                    command,
                    cwd=folder,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    timeout=_SECONDS,
                    check=True,
                )
                return Path(folder, "kernel.so").read_bytes()
            except (OSError, subprocess.SubprocessError) as error:
                log.seek(0)
                said = log.read(1000) or type(error).__name__
                raise cache.CompileError(
                    f"{compiler[0]} failed. {_REMEDY} that works.\n{said}"
                ) from error


@once
def load(text: str) -> int:
    """The address of the `Run` in this source."""
    compiler = _compiler()
    # Asking for its version would start it.
    status = Path(compiler[0]).stat() if compiler else None
    identity = (compiler, status and (status.st_size, status.st_mtime_ns))
    key = (text, _FLAGS, platform.machine(), platform.libc_ver())
    try:
        library = cache.fetch(key, identity, lambda: _compile(compiler, text))
        # From a copy, which no later damage to the cache can reach.
        with tempfile.NamedTemporaryFile(prefix="torchops-", suffix=".so") as file:
            file.write(library)
            file.flush()
            return ctypes.c_size_t.in_dll(ctypes.CDLL(file.name), "torchops_kernel").value
    except OSError as error:
        raise cache.CompileError(
            f"a kernel could not be loaded ({error}). Set TMPDIR to a folder where programs may run"
        ) from error
