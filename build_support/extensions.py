"""The libraries that make up torchops, and how they are compiled.

The core holds the ops, autograd and the GPU's launcher. Each instruction set has a library of its
own, so that the linker can never hand an older CPU the AVX-512 copy of an inline function. With an
nvcc, one more has the GPU's precompiled kernels.
"""

import json
import os
import platform
import shutil
from pathlib import Path

import torch
from installer import is_uv
from requirements import notice_for
from setuptools import Extension
from toolkit import NoToolkitError, find_toolkit

try:
    _toolkit = find_toolkit()
except NoToolkitError as error:
    _toolkit = None
    _nvcc = {"missing": str(error)}
else:
    _nvcc = {"toolkit": _toolkit.version, "architectures": _toolkit.architectures}
    os.environ["CUDA_HOME"] = str(_toolkit.home)
    os.environ["TORCH_CUDA_ARCH_LIST"] = _toolkit.architectures
# cpp_extension would end the install if a table of versions says that nvcc dislikes the compiler.
os.environ["TORCH_DONT_CHECK_COMPILER_ABI"] = "1"

# These imports read CUDA_HOME.
from parallel import JOBS, ParallelBuild, say
from torch.utils import cpp_extension

CSRC = Path("csrc")
# No contraction of a * b + c: a formula must round alike in every loop.
HOST_FLAGS = ["-O3", "-g0", "-fvisibility=hidden", "-ffp-contract=off", "-Wno-unknown-pragmas"]
NVCC_FLAGS = ["-O3", "--fmad=false", "-Xfatbin=-compress-all", "-Xcompiler=-fvisibility=hidden"]
NVCC_FLAGS += [f"--threads={JOBS}"]  # one for each architecture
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
        sets["AVX512"] += ["-Wno-uninitialized"]
    if SANITIZERS:  # each set takes minutes, and a run loads one
        used = torch.backends.cpu.get_cpu_capability()
        sets = {used: sets[used]} if used in sets else {"DEFAULT": []}
    return {
        name: [*flags, f"-DCPU_CAPABILITY={name}", f"-DCPU_CAPABILITY_{name}"]
        for name, flags in sets.items()
    }


def _library(name: str, sources: list[Path], flags: list[str], *, cuda: bool = False) -> Extension:
    kind = cpp_extension.CUDAExtension if cuda else cpp_extension.CppExtension
    sanitizers = [flag for flag in HOST_FLAGS if flag.startswith("-fsan")]
    return kind(
        f"torchops.libtorchops_{name}",
        sorted(map(str, sources)),
        include_dirs=[str(CSRC.resolve())],
        extra_compile_args={"cxx": [*HOST_FLAGS, *flags], "nvcc": list(NVCC_FLAGS)},
        # By its soname, a formula's kernel finds the library once that is loaded.
        extra_link_args=[f"-Wl,-soname,libtorchops_{name}.so", "-ldl", *sanitizers],
        optional=cuda,
        py_limited_api=True,  # none of Python's API is used, so libtorch_python is not linked
    )


def _unit(folder: Path, prologue: str = "") -> Path:
    """One file that includes all of a folder's sources for the core.

    PyTorch's headers take most of a file's time to compile, so each folder reads them once.
    """
    sources = sorted(set(folder.glob("*.cpp")) - set(folder.glob("cpu*.cpp")))
    text = prologue + "".join(f'#include "{file.relative_to(CSRC)}"\n' for file in sources)
    unit = Path("build/units", folder.name + ".cpp")
    unit.parent.mkdir(parents=True, exist_ok=True)
    if not unit.exists() or unit.read_text() != text:  # a new date would compile it again
        unit.write_text(text)
    return unit


def libraries() -> list[Extension]:
    """Each folder of csrc/ops is a family. Its cpu*.cpp files go to the CPU's libraries."""
    for_cpu, for_both = CSRC / "plan/cpu_selector.cpp", CSRC / "plan/tables.cpp"
    core = [*set(CSRC.glob("plan/*.cpp")) - {for_cpu}, *CSRC.glob("cuda/*.cpp")]
    core += [_unit(family, "#define TORCHOPS_WITH_AUTOGRAD\n") for family in CSRC.glob("ops/*/")]
    # A small call makes many calls into torch and its inline methods. These flags shorten each.
    direct_calls = ["-fno-plt", "-fvisibility-inlines-hidden"]
    found = [_library("core", [*core, _unit(CSRC / "runtime")], direct_calls)]

    cpu = [*CSRC.glob("cpu/*.cpp"), *CSRC.glob("ops/*/cpu*.cpp"), for_cpu, for_both]
    for name, flags in _instruction_sets().items():
        found.append(_library(f"cpu_{name.lower()}", cpu, flags))

    if _toolkit:
        found.append(_library("cuda", [*CSRC.rglob("*.cu")], [], cuda=True))
    return found


class Build(ParallelBuild):
    def run(self) -> None:
        if notice := notice_for(torch.__version__):
            say(notice)
        for stale in Path(self.build_lib, "torchops").glob("libtorchops_*"):
            stale.unlink()
        super().run()
        if torch.version.cuda and "missing" in _nvcc:
            say(f"GPU kernels will be compiled at their first use, because {_nvcc['missing']}")

        build = {
            "torch": torch.__version__,
            "notice": notice,
            "installer": "uv pip" if is_uv() else "pip",
            "instruction_sets": {
                name: [*HOST_FLAGS, *flags] for name, flags in _instruction_sets().items()
            },
            "nvcc": _nvcc,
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
        """The common kernels only save a wait, so an nvcc that fails does not stop the install."""
        try:
            super().build_extension(extension)
        except Exception as error:
            if not extension.optional:
                raise
            say(str(error))
            version = _nvcc["toolkit"]
            _nvcc.clear()
            _nvcc["missing"] = f"nvcc {version} failed, as a verbose install shows"
