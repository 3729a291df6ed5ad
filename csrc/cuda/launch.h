#pragma once

#include <cuda_runtime_api.h>

#include "plan/plan.h"

namespace torchops::cuda {

// Both work on the current device, and throw std::runtime_error when CUDA refuses.
int multiprocessors();
Geometry launch(const Call& call, const Plan& plan, cudaStream_t stream);

}  // namespace torchops::cuda
