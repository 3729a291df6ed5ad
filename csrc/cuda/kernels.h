// The compiled kernels, by program. They are spread over files only to build in parallel.
#pragma once

#include "plan/plan.h"

namespace torchops::cuda {

const void* rows_kernel_for(const ProgramId& program, DType dtype);
const void* planes_kernel_for(const ProgramId& program, DType dtype);
const void* strided_kernel_for(const ProgramId& program, DType dtype);

}  // namespace torchops::cuda
