#include "cuda/instances.cuh"

namespace torchops::cuda {

const void* backward_kernel(const ProgramId& program, Loop loop, DType dtype) {
  return instance<true>(program, loop, dtype);
}

}  // namespace torchops::cuda
