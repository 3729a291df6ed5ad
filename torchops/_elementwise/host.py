"""Compiles a program for this CPU with the host's C++ compiler, and loads it."""

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch

from torchops import _native
from torchops._elementwise import cache
from torchops._elementwise.emit import DTYPES, Program
from torchops._elementwise.graph import FLOATS
from torchops._elementwise.threads import once

_TORCH = Path(torch.__file__).parent
_FLAGS = [
    *_native.build["instruction_sets"][_native.instruction_set],
    "-std=c++17" if torch.__version__ < "2.12" else "-std=c++20",
    "-shared",
    "-fPIC",
    "-s",
]
_SECONDS = 600
_REMEDY = "Install g++ or clang++, or set CXX to one"


def source(program: Program) -> str:
    return f"""#include "cpu/run.h"
{program.source}
extern "C" __attribute__((visibility("default"))) const cpu::Run torchops_kernel =
    cpu::run<Program, cpu::TypeOf<{DTYPES[FLOATS.index(program.dtype)]}>>;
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
    paths = [f"-I{cache.INCLUDE}", f"-I{_TORCH / 'include'}", f"-L{_TORCH / 'lib'}"]
    with tempfile.TemporaryDirectory(prefix="torchops-") as folder:
        Path(folder, "kernel.cpp").write_text(text)
        # libtorch_cpu has the vector maths library.
        command = [*compiler, *_FLAGS, *paths, "kernel.cpp", "-ltorch_cpu", "-lc10", "-okernel.so"]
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
    key = (text, _FLAGS, torch.__version__, platform.machine(), platform.libc_ver())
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
