#include "ops/activation/cpu_kernels.h"

static const torchops::cpu::ActivationKernels<torchops::DType::kFloat32> float32;
static const torchops::cpu::ActivationKernels<torchops::DType::kFloat64> float64;
