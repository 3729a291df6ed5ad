"""NVRTC, the CUDA compiler that comes with torch. It needs no toolkit, and no GPU."""

import ctypes
import functools
import os
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p

import torch

from torchops._kernels import cache

FLAGS = ["-std=c++17", "-fmad=false", "-default-device"]


@functools.cache
def _library() -> ctypes.CDLL:
    """The one that torch has loaded."""
    library = ctypes.CDLL(f"libnvrtc.so.{str(torch.version.cuda).partition('.')[0]}")
    library.nvrtcGetErrorString.restype = c_char_p
    return library


def why_missing() -> str:
    """Why it cannot be loaded, in one sentence. Empty if it can."""
    try:
        _library()
    except OSError as error:
        return f"NVRTC, which should have come with torch, cannot be loaded ({error})."
    return ""


def _call(name: str, *args: object) -> None:
    if status := getattr(_library(), f"nvrtc{name}")(*args):
        reason = _library().nvrtcGetErrorString(status).decode()
        raise RuntimeError(f"torchops: nvrtc{name} failed with {reason}")


def version() -> tuple[int, int]:
    major, minor = c_int(), c_int()
    _call("Version", byref(major), byref(minor))
    return major.value, minor.value


def architectures() -> list[int]:
    """The compute capabilities that it compiles for, with 90 for 9.0."""
    count = c_int()
    _call("GetNumSupportedArchs", byref(count))
    known = (c_int * count.value)()
    _call("GetSupportedArchs", known)
    return list(known)


def target(capability: tuple[int, int]) -> str:
    """The GPU's own code, or, if it is newer than NVRTC, PTX for the driver to finish."""
    wanted = 10 * capability[0] + capability[1]
    nearest = max(known for known in architectures() if known <= wanted)
    return f"sm_{wanted}" if nearest == wanted else f"compute_{nearest}"


def compile(text: str, kernel: str, architecture: str) -> bytes:
    """The kernel's symbol, a zero byte, and the code. `kernel` is its name in C++."""
    program = c_void_p()
    _call("CreateProgram", byref(program), text.encode(), b"torchops.cu", 0, None, None)

    def fetch(what: str) -> bytes:
        size = c_size_t()
        _call(f"Get{what}Size", program, byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        _call(f"Get{what}", program, buffer)
        return buffer.raw

    try:
        _call("AddNameExpression", program, kernel.encode())
        flags = [*map(os.fsencode, (*FLAGS, f"-arch={architecture}", f"-I{cache.INCLUDE}"))]
        if _library().nvrtcCompileProgram(program, len(flags), (c_char_p * len(flags))(*flags)):
            log = fetch("ProgramLog").decode(errors="replace").rstrip("\0")
            raise RuntimeError(f"torchops: NVRTC could not compile {kernel}:\n{log}")
        symbol = c_char_p()
        _call("GetLoweredName", program, kernel.encode(), byref(symbol))
        code = fetch("CUBIN" if architecture.startswith("sm_") else "PTX")
        return ctypes.string_at(symbol) + b"\0" + code
    finally:
        _call("DestroyProgram", byref(program))
