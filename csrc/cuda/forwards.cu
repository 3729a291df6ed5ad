#include "cuda/instances.cuh"

namespace torchops::cuda {

const void* forward_kernel(const ProgramId& program, Loop loop, DType dtype) {
  if (program.pass == Pass::kSum) return strided_instance<Sum>(dtype);
  return instance<false>(program, loop, dtype);
}

}  // namespace torchops::cuda
