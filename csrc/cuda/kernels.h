// The compiled kernels, by program. They are in three files only to build in parallel.
#pragma once

#include "plan/plan.h"

namespace torchops::cuda {

const void* forward_kernel(const ProgramId& program, Loop loop, DType dtype);  // and Sum's
const void* backward_kernel(const ProgramId& program, Loop loop, DType dtype);
// Null for a program that many functions share.
const void* flat_kernel_for(const ProgramId& program, DType dtype);

}  // namespace torchops::cuda
