"""The CUDA loops compile at run time, with no toolkit, for a program that is not built in."""

from pathlib import Path

import pytest

nvrtc = pytest.importorskip("cuda.bindings.nvrtc", reason="comes with CUDA builds of torch")

CSRC = Path(__file__).parents[1] / "csrc"
SOURCE = b"""
#include "cuda/planes.cuh"
#include "cuda/rows.cuh"
#include "cuda/strided.cuh"
#include "functions/programs.h"
using namespace torchops;

// The backward of gelu(scale * x + shift) * up.
struct Custom {
  static constexpr int kSlots = 9;
  static constexpr Role roles[kSlots] = {Role::kInput, Role::kInput, Role::kInput, Role::kSide,
      Role::kSide, Role::kOutput, Role::kOutput, Role::kReduced, Role::kReduced};
  template <class V> static TORCHOPS_INLINE void apply(Frame<V, kSlots>& f) {
    const V z = fma(f[3], f[1], f[4]);
    f[8] = f[0] * f[2] * Gelu::derivative(z, f.params);
    f[7] = f[8] * f[1];
    f[6] = f[0] * Gelu::value(z, f.params);
    f[5] = f[8] * f[3];
  }
};
"""
KERNELS = [
    f"torchops::cuda::{kernel}".format(program).encode()
    for program in ("Custom", "Forward<Relu, true>", "Backward<LeakyRelu, Saved::kMask>")
    for kernel in (
        "rows_kernel<{}, DType::kBFloat16>",
        "planes_kernel<{}, DType::kFloat16>",
        "strided_kernel<{}, double, false>",
    )
]


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_loop_headers_compile(architecture):
    _, program = nvrtc.nvrtcCreateProgram(SOURCE, b"custom.cu", 0, [], [])
    for kernel in KERNELS:
        nvrtc.nvrtcAddNameExpression(program, kernel)
    options = [
        o.encode()
        for o in (
            f"-arch={architecture}",
            "-std=c++17",
            "-fmad=false",
            "-default-device",
            f"-I{CSRC}",
        )
    ]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    assert nvrtc.nvrtcGetCUBINSize(program)[1] > 0
    nvrtc.nvrtcDestroyProgram(program)
