"""The libraries that make up torchops, and how they are compiled.

The core holds the ops and autograd. Each instruction set has a library of its own, so that the
linker can never hand an older CPU the AVX-512 copy of an inline function; so has CUDA.
"""

import json
import os
import platform
import shutil
import sys
from pathlib import Path

import torch
from setuptools import Extension
from toolkit import NoToolkitError, find_toolkit

try:
    _toolkit = find_toolkit()
except NoToolkitError as error:
    _toolkit = None
    _cuda = {"missing": str(error)}
    print(f"torchops: building for the CPU only, because {error}", file=sys.stderr)
else:
    _cuda = {"toolkit": _toolkit.version, "architectures": _toolkit.architectures}
    os.environ["CUDA_HOME"] = str(_toolkit.home)
    os.environ["TORCH_CUDA_ARCH_LIST"] = _toolkit.architectures

# This import reads CUDA_HOME.
from torch.utils import cpp_extension

CSRC = Path("csrc")
# No contraction of a * b + c: a formula must round alike in every loop.
HOST_FLAGS = ["-O3", "-g0", "-fvisibility=hidden", "-ffp-contract=off", "-Wno-unknown-pragmas"]
NVCC_FLAGS = ["-O3", "--fmad=false", "-Xfatbin=-compress-all", "-Xcompiler=-fvisibility=hidden"]
# For scripts/sanitize_cpu.sh. Formulas get these flags too, through build.json.
SANITIZERS = os.environ.get("TORCHOPS_SANITIZERS")
if SANITIZERS:
    HOST_FLAGS += ["-O1", "-g1", f"-fsanitize={SANITIZERS}", "-fno-sanitize-recover=all"]
    # Python's own -fwrapv would hide overflows, and checks that are inlined compile for far longer.
    HOST_FLAGS += ["-fno-wrapv", "-fno-inline", "-Dalways_inline=unused"]


def _instruction_sets() -> dict[str, list[str]]:
    """Compiler flags by PyTorch's name for the instruction set."""
    sets: dict[str, list[str]] = {"DEFAULT": []}
    if platform.machine() == "x86_64":
        # GCC's generic tuning would split each unaligned 256-bit access in two.
        sets["AVX2"] = ["-mavx2", "-mfma", "-mf16c", "-mtune=haswell"]
        sets["AVX512"] = [*sets["AVX2"], "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
        # GCC 12 warns of its own intrinsics.
        sets["AVX512"] += ["-Wno-maybe-uninitialized", "-Wno-uninitialized"]
    if SANITIZERS:  # each set takes minutes, and a run loads one
        used = torch.backends.cpu.get_cpu_capability()
        sets = {used: sets[used]} if used in sets else {"DEFAULT": []}
    return {
        name: [*flags, f"-DCPU_CAPABILITY={name}", f"-DCPU_CAPABILITY_{name}"]
        for name, flags in sets.items()
    }


def _library(name: str, sources: list[Path], flags: list[str], *, cuda: bool = False) -> Extension:
    kind = cpp_extension.CUDAExtension if cuda else cpp_extension.CppExtension
    return kind(
        f"torchops.libtorchops_{name}",
        sorted(map(str, sources)),
        include_dirs=[str(CSRC.resolve())],
        extra_compile_args={"cxx": [*HOST_FLAGS, *flags], "nvcc": list(NVCC_FLAGS)},
        extra_link_args=[f for f in (*HOST_FLAGS, *flags) if f.startswith(("-fopenmp", "-fsan"))],
        py_limited_api=True,  # none of Python's API is used, so libtorch_python is not linked
    )


def libraries() -> list[Extension]:
    plan = CSRC / "plan"
    found = [_library("core", [*CSRC.glob("core/*.cpp")], [])]

    cpu = [*CSRC.glob("cpu/*.cpp"), plan / "tables.cpp", plan / "cpu_selector.cpp"]
    # at::parallel_for is inline, and runs on one thread without this.
    threads = ["-fopenmp"] if torch.backends.openmp.is_available() else []
    for name, flags in _instruction_sets().items():
        found.append(_library(f"cpu_{name.lower()}", cpu, [*flags, *threads]))

    if _toolkit:
        cuda = [*CSRC.glob("cuda/*.cu"), *CSRC.glob("cuda/*.cpp"), CSRC / "ops/cuda_backend.cpp"]
        cuda += [plan / "tables.cpp", plan / "cuda_selector.cpp"]
        found.append(_library("cuda", cuda, [], cuda=True))
    return found


class Build(cpp_extension.BuildExtension.with_options(no_python_abi_suffix=True)):
    def run(self) -> None:
        # setuptools would trust a library that was built for another torch. ninja knows better.
        self.force = True
        self.parallel = None
        package = Path(self.build_lib, "torchops")
        for stale in package.glob("libtorchops_*"):
            stale.unlink()
        super().run()

        build = {
            "torch": torch.__version__,
            "instruction_sets": {
                name: [*HOST_FLAGS, *flags] for name, flags in _instruction_sets().items()
            },
            "cuda": _cuda,
        }
        beside_libraries = Path(self.get_ext_fullpath(self.extensions[0].name)).parent
        (beside_libraries / "build.json").write_text(json.dumps(build, indent=2) + "\n")
        # The loops are templates, for kernels that are compiled after the install.
        include = beside_libraries / "include"
        shutil.rmtree(include, ignore_errors=True)
        for header in [*CSRC.rglob("*.h"), *CSRC.rglob("*.cuh")]:
            target = include / header.relative_to(CSRC)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(header, target)

    def build_extension(self, extension: Extension) -> None:
        """Keep each library's objects apart, since they share source files."""
        shared = self.build_temp
        self.build_temp = str(Path(shared, torch.__version__, extension.name))
        super().build_extension(extension)
        self.build_temp = shared
