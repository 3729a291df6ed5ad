#include "ops/activation/cpu_kernels.h"

static const torchops::cpu::ActivationKernels<torchops::DType::kFloat16> float16;
static const torchops::cpu::ActivationKernels<torchops::DType::kBFloat16> bfloat16;
