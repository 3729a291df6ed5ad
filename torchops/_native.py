"""Loads the compiled libraries, after checking that they were built for this torch."""

import ctypes
import functools
import json
import sys
from pathlib import Path

import torch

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
