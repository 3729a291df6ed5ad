// The Backend of NVIDIA's GPUs. It asks torchops/_kernels/gpu.py for each kernel at its first use.
#pragma once

#include <string>

#include "plan/plan.h"

namespace torchops {

extern const Backend cuda_backend;

// How many built-in kernels have been asked for. It rises during a launch that may have compiled.
size_t gpu_kernels_asked_for();

// Starts to compile a built-in program's kernel, and does not wait for it.
void compile_ahead_on_gpu(const Call& call, const Plan& plan);

// Launches a finisher, whose partial sums are of `dtype`.
void finish_on_gpu(const ProgramInfo& info, Finishing& finisher, DType dtype, int device);

const Chip& chip_of(int device);

// As cuda::launch_on_chip. `info` is the finisher's.
Geometry run_on_chip(const OnChip& plan, const Call& first, const ProgramInfo& info,
                     const Finishing& finisher, int jobs, const Call& second);

// Why no kernel can run on this GPU, in one sentence. Empty if kernels can.
const std::string& why_unsupported(int device);

}  // namespace torchops
