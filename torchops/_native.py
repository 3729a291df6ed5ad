"""Loads the compiled libraries, after checking that they were built for this torch."""

import ctypes
import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch

F = TypeVar("F", bound=Callable[..., object])

_REINSTALL = "install --no-cache-dir --force-reinstall --no-deps <torchops source>"


def _find_build() -> Path:
    for folder in sys.modules["torchops"].__path__:
        if Path(folder, "build.json").exists():
            return Path(folder)
    raise ImportError(f"torchops has not been built. Run: pip {_REINSTALL}")


@functools.cache
def library(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(folder / f"libtorchops_{name}.so"))


folder = _find_build()
build = json.loads((folder / "build.json").read_text())
if build["torch"] != str(torch.__version__):
    raise ImportError(
        f"torchops was built for torch {build['torch']}, but torch {torch.__version__} is "
        f"installed. Rebuild it: {build['installer']} {_REINSTALL}"
    )

# PyTorch's own choice, which ATEN_CPU_CAPABILITY overrides.
instruction_set = torch.backends.cpu.get_cpu_capability()
if instruction_set not in build["instruction_sets"]:
    instruction_set = "DEFAULT"

core = library("core")
core.torchops_attach(library(f"cpu_{instruction_set.lower()}").torchops_backend)
ops = torch.ops.torchops
# The limits and orders that C++ defines, each as a function: see csrc/runtime/constants.cpp.
constants = torch.ops.torchops_constants

_fragment = functools.cache(lambda namespace: torch.library.Library(namespace, "FRAGMENT"))


def define(
    schema: str, namespace: str = "torchops", tags: tuple[torch.Tag, ...] = ()
) -> Callable[[F], F]:
    """Makes a function an op as well, which is how C++ calls Python."""

    def register(function: F) -> F:
        name = _fragment(namespace).define(schema, tags=tags)
        _fragment(namespace).impl(name, function, "CompositeImplicitAutograd")
        return function

    return register
