"""Compiles a program for a GPU with NVRTC, which comes with torch, and loads it."""

from typing import Any

import torch

from torchops._elementwise import cache
from torchops._elementwise.emit import DTYPES, Program
from torchops._elementwise.graph import FLOATS
from torchops._elementwise.threads import once

LOOPS = ("flat", "rows", "planes", "strided")  # as in csrc/plan/plan.h
_FLAGS = ["-std=c++17", "-fmad=false", "-default-device"]


def source(program: Program, loop: str) -> tuple[str, str]:
    """The text, and the C++ name of the kernel in it."""
    if loop == "strided":
        rest = f"{'double' if program.dtype == torch.float64 else 'float'}, {program.coarse:d}"
    else:
        rest = DTYPES[FLOATS.index(program.dtype)]
    return (
        f'#include "cuda/{loop}.cuh"\n{program.source}',
        f"torchops::cuda::{loop}_kernel<Program, {rest}>",
    )


def _bindings() -> tuple[Any, Any]:
    try:
        from cuda.bindings import driver, nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise cache.CompileError(
            f"NVRTC could not be loaded ({error}). Install the cuda-bindings package for torch's "
            "version of CUDA"
        ) from error
    return driver, nvrtc


def _checked(result: tuple[Any, ...]) -> Any:
    """Each call of the bindings returns a status, and then its results."""
    if result[0] != 0:
        raise RuntimeError(f"torchops: CUDA error while making a kernel: {result[0].name}")
    return result[-1]


def target(capability: tuple[int, int]) -> str:
    """The GPU's own code, or, if NVRTC does not know it, PTX for the driver to finish."""
    wanted = 10 * capability[0] + capability[1]
    known = _checked(_bindings()[1].nvrtcGetSupportedArchs())
    older = [architecture for architecture in known if architecture <= wanted]
    if not older:
        raise cache.CompileError(
            f"this GPU (sm_{wanted}) is too old for NVRTC. Use a torch for an older CUDA"
        )
    return f"sm_{wanted}" if wanted in known else f"compute_{max(older)}"


def compile(text: str, kernel: str, architecture: str) -> bytes:
    """The kernel's symbol, a zero byte, and the code."""
    _, nvrtc = _bindings()
    program = _checked(nvrtc.nvrtcCreateProgram(text.encode(), b"formula.cu", 0, [], []))

    def fetch(what: str) -> bytes:
        buffer = bytearray(_checked(getattr(nvrtc, f"nvrtcGet{what}Size")(program)))
        _checked(getattr(nvrtc, f"nvrtcGet{what}")(program, buffer))
        return bytes(buffer)

    try:
        _checked(nvrtc.nvrtcAddNameExpression(program, kernel.encode()))
        options = [
            flag.encode() for flag in (*_FLAGS, f"-arch={architecture}", f"-I{cache.INCLUDE}")
        ]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0] != 0:
            log = fetch("ProgramLog").decode(errors="replace").rstrip("\0")
            raise RuntimeError(f"torchops: NVRTC could not compile a formula:\n{log}")
        symbol: bytes = _checked(nvrtc.nvrtcGetLoweredName(program, kernel.encode()))
        return symbol + b"\0" + fetch("CUBIN" if architecture.startswith("sm_") else "PTX")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@once
def load(text: str, kernel: str, architecture: str) -> int:
    """A handle that cudaLaunchKernel takes on any device of this architecture."""
    driver, nvrtc = _bindings()
    key = (text, kernel, architecture, _FLAGS, nvrtc.nvrtcVersion()[1:])
    entry = cache.fetch(key, "NVRTC", lambda: compile(text, kernel, architecture))
    symbol, _, code = entry.partition(b"\0")
    library = _checked(driver.cuLibraryLoadData(code, [], [], 0, [], [], 0))
    return int(_checked(driver.cuLibraryGetKernel(library, symbol)))
