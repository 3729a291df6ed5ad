#include "cuda/kernels.h"
#include "cuda/strided.cuh"

namespace torchops::cuda {

const void* strided_kernel_for(const ProgramId& program, DType dtype) {
  const void* kernel = nullptr;
  const auto choose = [&](auto tag) {
    using Program = typename decltype(tag)::type;
    // Only smooth functions have approximations to shorten.
    constexpr bool kCoarse = Program::kApproximates;
    kernel = reinterpret_cast<const void*>(
        dtype == DType::kFloat64   ? strided_kernel<Program, double, false>
        : dtype == DType::kFloat32 ? strided_kernel<Program, float, false>
                                   : strided_kernel<Program, float, kCoarse>);
  };
  program.pass == Pass::kSum ? choose(Tag<Sum>{}) : visit_program(program, choose);
  return kernel;
}

}  // namespace torchops::cuda
