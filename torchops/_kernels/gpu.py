"""Finds, compiles and loads a GPU's kernels, for csrc/runtime/cuda_backend.cpp to launch.

A kernel is one of the kinds in csrc/cuda/, for one program and one dtype. Its handle is a CUkernel.
"""

import contextlib
import ctypes
import functools
import threading
from ctypes import byref, c_char_p, c_int, c_void_p

import torch

from torchops import _native
from torchops._kernels import cache, nvrtc
from torchops._threads import in_new_thread, once

KINDS: list[str] = _native.constants.kernel_kinds()

# Kernels read their arguments in place, and those may exceed 4,096 bytes. That takes both of these.
_OLDEST_GPU, _OLDEST_DRIVER = (7, 0), (12, 1)


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *args: object) -> None:
    if status := getattr(_driver(), name)(*args):
        reason = c_char_p()
        _driver().cuGetErrorString(status, byref(reason))
        raise RuntimeError(f"torchops: {name} failed: {(reason.value or b'').decode()}")


def driver_version() -> tuple[int, int]:
    """The newest release of CUDA that the driver knows."""
    number = c_int()
    _call("cuDriverGetVersion", byref(number))
    return divmod(number.value // 10, 100)


def _dotted(version: tuple[int, int]) -> str:
    return "{}.{}".format(*version)


@_native.define("why_unsupported(int device) -> str", "torchops_gpu")
def why_unsupported(device: int) -> str:
    """Why no kernel can run on this GPU, in one sentence. Empty if kernels can."""
    if torch.version.hip:
        return "torchops has no kernels for AMD GPUs."
    if reason := nvrtc.why_missing():
        return reason
    capability = torch.cuda.get_device_capability(device)
    gpu = f"{torch.cuda.get_device_name(device)} has compute capability {_dotted(capability)}"
    if capability < _OLDEST_GPU:
        return f"{gpu}, and torchops needs {_dotted(_OLDEST_GPU)} or later."
    if capability < divmod(min(nvrtc.architectures()), 10):
        return f"{gpu}, which this torch's CUDA {torch.version.cuda} no longer supports."
    if driver_version() < _OLDEST_DRIVER:
        return (
            f"torchops needs an NVIDIA driver for CUDA {_dotted(_OLDEST_DRIVER)} or later, and "
            f"this one is for {_dotted(driver_version())}."
        )
    return ""


def source(kind: str, definitions: str, program: str, dtype: int) -> tuple[str, str]:
    """The text to compile, and the C++ name of the kernel in it."""
    return (
        f'#include "cuda/{kind}.cuh"\n{definitions}',
        f"torchops::cuda::{kind}_kernel<{program}, (torchops::DType){dtype:d}>",
    )


@once
def _code(text: str, name: str, architecture: str) -> bytes:
    key = (text, name, architecture, nvrtc.FLAGS, nvrtc.version())
    return cache.fetch(key, "NVRTC", lambda: nvrtc.compile(text, name, architecture))


@once
def _compiled(text: str, name: str, architecture: str) -> int:
    symbol, _, code = _code(text, name, architecture).partition(b"\0")
    library, handle = c_void_p(), c_void_p()
    _call("cuLibraryLoadData", byref(library), code, None, None, 0, None, None, 0)
    _call("cuLibraryGetKernel", byref(handle), library, symbol)
    assert handle.value
    return handle.value


def load(device: int, kind: int, definitions: str, program: str, dtype: int) -> int:
    """The kernel from NVRTC, or from the cache. `definitions` is C++ that defines `program`."""
    architecture = nvrtc.target(torch.cuda.get_device_capability(device))
    return _compiled(*source(KINDS[kind], definitions, program, dtype), architecture)


def precompiled(device: int, kind: int, program: str, dtype: int) -> int | None:
    """The kernel that nvcc compiled, if the build has it for this GPU."""
    if "missing" in _native.build["nvcc"]:
        return None
    find = _native.library("cuda").torchops_precompiled
    find.restype = c_void_p
    major, _ = torch.cuda.get_device_capability(device)
    handle: int | None = find(kind, program.encode(), dtype, major)
    return handle


@_native.define(
    "kernel(int device, int kind, str[] headers, str program, str backward, int dtype) -> int",
    "torchops_gpu",
)
def kernel(
    device: int, kind: int, headers: list[str], program: str, backward: str, dtype: int
) -> int:
    """A built-in program's kernel. If it must be compiled, so is `backward` meanwhile, if named."""
    if handle := precompiled(device, kind, program, dtype):
        return handle
    include = _including(headers)
    # Should the backward fail to compile, it will find so for itself.
    with in_new_thread(lambda: backward and load(device, kind, include, backward, dtype)):
        return load(device, kind, include, program, dtype)


@_native.define(
    "compile_ahead(int device, int kind, str[] headers, str program, int dtype) -> ()",
    "torchops_gpu",
)
def compile_ahead(device: int, kind: int, headers: list[str], program: str, dtype: int) -> None:
    """Starts to compile a kernel that is likely to be asked for.

    The thread leaves the driver alone, since a graph may be under capture by the time it is done.
    """
    architecture = nvrtc.target(torch.cuda.get_device_capability(device))
    text, name = source(KINDS[kind], _including(headers), program, dtype)

    def compile_quietly() -> None:
        with contextlib.suppress(RuntimeError):  # which the call that needs the kernel will raise
            _code(text, name, architecture)

    threading.Thread(target=compile_quietly, daemon=False).start()  # Python waits for it at exit


def _including(headers: list[str]) -> str:
    return "".join(f'#include "{header}"\n' for header in headers)
