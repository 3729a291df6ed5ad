#include "cuda/flat.cuh"
#include "cuda/kernels.h"

namespace torchops::cuda {

const void* flat_kernel_for(const ProgramId& program, DType dtype) {
  const void* kernel = nullptr;
  const auto find = [&](auto tag) {
    using Program = typename decltype(tag)::type;
    if constexpr (!Program::kCalls) {
      kernel = reinterpret_cast<const void*>(
          dtype == DType::kFloat32   ? flat_kernel<Program, DType::kFloat32>
          : dtype == DType::kFloat16 ? flat_kernel<Program, DType::kFloat16>
                                     : flat_kernel<Program, DType::kBFloat16>);
    }
  };
  visit_program(program, find);
  if (!kernel) visit_own<Tier::kCommon>(program, find);
  return kernel;
}

}  // namespace torchops::cuda
