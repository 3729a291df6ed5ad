"""Finds the CUDA toolkit that suits this torch, and the architectures to build for."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import torch

# With no GPU to look at: machine code from Turing to Hopper, and PTX for whatever came later.
DEFAULT_ARCHITECTURES = "7.5;8.0;9.0+PTX"


class NoToolkitError(Exception):
    """CUDA cannot be built; the message says why."""


@dataclass(frozen=True)
class Toolkit:
    home: Path
    version: str
    architectures: str


def find_toolkit() -> Toolkit:
    if torch.version.cuda is None:
        raise NoToolkitError(f"torch {torch.__version__} has no CUDA support")
    nvcc = _find_nvcc()
    version = _search(r"release (\d+\.\d+)", nvcc, "--version")
    if version.split(".")[0] != torch.version.cuda.split(".")[0]:
        raise NoToolkitError(
            f"{nvcc} is from CUDA {version}, but torch was built with CUDA {torch.version.cuda}"
        )
    # nvcc may be a wrapper script anywhere; a dry run says where the real one is.
    here = _search(r"_HERE_=(.+)", nvcc, "--dryrun", "-E", "-x", "cu", os.devnull)
    architectures = os.environ.get("TORCH_CUDA_ARCH_LIST") or _visible_architectures(nvcc)
    return Toolkit(Path(here).parent, version, architectures)


def _find_nvcc() -> str:
    if home := os.environ.get("CUDA_HOME"):
        nvcc, where = shutil.which("nvcc", path=Path(home, "bin")), f"in CUDA_HOME ({home})"
    else:
        nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
        where = "on PATH or in /usr/local/cuda"
    if nvcc is None:
        raise NoToolkitError(f"there is no nvcc {where}")
    return nvcc


def _run(*command: str) -> str:
    return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)


def _search(pattern: str, *command: str) -> str:
    output = _run(*command)
    if match := re.search(pattern, output):
        return match[1]
    raise RuntimeError(f"cannot make sense of what `{' '.join(command)}` printed:\n{output}")


def _visible_architectures(nvcc: str) -> str:
    """Those of this machine's GPUs; one newer than nvcc gets PTX for the newest it knows."""
    codes = re.findall(r"compute_(\d+)", _run(nvcc, "--list-gpu-arch"))
    newest = max(divmod(int(code), 10) for code in codes)
    gpus = range(torch.cuda.device_count())
    found = sorted({min(torch.cuda.get_device_capability(gpu), newest) for gpu in gpus})
    if not found:
        return DEFAULT_ARCHITECTURES
    return ";".join(f"{major}.{minor}" for major, minor in found) + "+PTX"
