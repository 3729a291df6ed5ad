#include "cuda/kernels.h"
#include "cuda/planes.cuh"

namespace torchops::cuda {

const void* planes_kernel_for(const ProgramId& program, DType dtype) {
  const void* kernel = nullptr;
  visit_program(program, [&](auto tag) {
    using Program = typename decltype(tag)::type;
    kernel = reinterpret_cast<const void*>(
        dtype == DType::kFloat32   ? planes_kernel<Program, DType::kFloat32>
        : dtype == DType::kFloat16 ? planes_kernel<Program, DType::kFloat16>
                                   : planes_kernel<Program, DType::kBFloat16>);
  });
  return kernel;
}

}  // namespace torchops::cuda
