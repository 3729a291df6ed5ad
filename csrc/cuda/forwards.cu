#include "cuda/instances.cuh"

namespace torchops::cuda {

template <DType kByte>
struct OnBytes : Forward<Any, Join::kAny, true> {
  template <int, DType>
  static constexpr DType kStored = kByte;
};

const void* forward_kernel(const ProgramId& program, Loop loop, DType dtype) {
  if (program.pass == Pass::kSum) return strided_instance<Sum>(dtype);
  if (dtype == DType::kInt8) return vector_instance<OnBytes<DType::kInt8>, DType::kFloat32>(loop);
  if (dtype == DType::kUInt8) return vector_instance<OnBytes<DType::kUInt8>, DType::kFloat32>(loop);
  return instance<false>(program, loop, dtype);
}

}  // namespace torchops::cuda
