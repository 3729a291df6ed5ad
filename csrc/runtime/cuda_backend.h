// The Backend of NVIDIA's GPUs. It asks torchops/_kernels/gpu.py for each kernel at its first use.
#pragma once

#include <string>

#include "plan/plan.h"

namespace torchops {

extern const Backend cuda_backend;

// Why no kernel can run on this GPU, in one sentence. Empty if kernels can.
const std::string& why_unsupported(int device);

}  // namespace torchops
