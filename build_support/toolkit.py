"""Finds the CUDA toolkit that suits this torch, and the architectures to build for.

A toolkit only saves the wait for NVRTC, so one that will not do never stops an install.
"""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import torch

# With no GPU to look at: Turing to Hopper.
DEFAULT_ARCHITECTURES = "7.5;8.0;9.0"
OLDEST_GPU = (7, 0)  # as in torchops/_kernels/gpu.py


class NoToolkitError(Exception):
    """No kernel can be built ahead of time. The message says why."""


@dataclass(frozen=True)
class Toolkit:
    home: Path
    version: str
    architectures: str


def find_toolkit() -> Toolkit:
    if torch.version.cuda is None:
        raise NoToolkitError(f"torch {torch.__version__} is not built for CUDA")
    nvcc = _find_nvcc()
    version = _search(r"release (\d+\.\d+)", nvcc, "--version")
    if version.split(".")[0] != torch.version.cuda.split(".")[0]:
        raise NoToolkitError(
            f"{nvcc} is from CUDA {version}, but torch was built with CUDA {torch.version.cuda}"
        )
    # nvcc may be a wrapper script anywhere; a dry run says where the real one is.
    here = _search(r"_HERE_=(.+)", nvcc, "--dryrun", "-E", "-x", "cu", os.devnull)
    return Toolkit(Path(here).parent, version, _architectures(nvcc))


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
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode != 0:
        errors = re.findall(r".*(?:error|fatal).*", result.stdout) or [result.stdout]
        raise NoToolkitError(f"{command[0]} fails: {errors[0].strip()}")
    return result.stdout


def _search(pattern: str, *command: str) -> str:
    if match := re.search(pattern, _run(*command)):
        return match[1]
    raise NoToolkitError(f"`{' '.join(command)}` does not answer as nvcc does")


def _architectures(nvcc: str) -> str:
    """The user's list, or else this machine's GPUs, less those that nvcc cannot build for."""
    # A driver that is too old for torch leaves GPUs that can be counted, but not asked.
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = sorted({torch.cuda.get_device_capability(gpu) for gpu in range(count)})
    visible = ";".join(f"{major}.{minor}" for major, minor in gpus)
    wanted = os.environ.get("TORCH_CUDA_ARCH_LIST") or visible or DEFAULT_ARCHITECTURES
    codes = re.findall(r"compute_(\d+)", _run(nvcc, "--list-gpu-arch"))
    known = {gpu for code in codes if (gpu := divmod(int(code), 10)) >= OLDEST_GPU}

    def can_build(entry: str) -> bool:
        number = re.match(r"(\d+)\.(\d)", entry)  # cpp_extension also takes names, as "Ampere"
        return not number or (int(number[1]), int(number[2])) in known

    # A later GPU takes NVRTC's code, which is sooner had than the driver's from PTX.
    entries = wanted.replace("+PTX", "").replace(";", " ").split()
    if chosen := [entry for entry in entries if can_build(entry)]:
        return ";".join(chosen)
    raise NoToolkitError(f"{nvcc} cannot build for compute capability {wanted}")
