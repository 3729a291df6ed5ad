#include <c10/util/Type.h>

#include <map>
#include <string>
#include <tuple>

#include "cuda/precompiled.cuh"
#include "cuda/sum_of_two.h"

namespace torchops::cuda {
namespace {

// By a kernel's kind, its programs' names and its dtype.
auto& stubs() {
  static std::map<std::tuple<KernelKind, std::string, DType>, const void*> table;
  return table;
}

const bool has_sums = (precompile<Sum, DType::kFloat32, KernelKind::kStrided>(),
                       precompile<SumOfTwo, DType::kFloat32, KernelKind::kStrided>(), true);

}  // namespace

void add_stub(KernelKind kind, std::initializer_list<const std::type_info*> types, DType dtype,
              const void* stub) {
  std::string names;
  for (const auto* type : types) names += (names.empty() ? "" : ", ") + c10::demangle(type->name());
  stubs()[{kind, names, dtype}] = stub;
}

// A CUkernel for the current device, whose major compute capability is `major`; or null. Code that
// was compiled for an older generation is passed over, as it may not wait for the kernel before it:
// see Note [Programmatic dependent launch].
extern "C" __attribute__((visibility("default"))) const void* torchops_precompiled(
    KernelKind kind, const char* program, DType dtype, int major) {
  const auto found = stubs().find({kind, program, dtype});
  if (found == stubs().end()) return nullptr;
  cudaFuncAttributes code;
  cudaKernel_t kernel;
  if (cudaFuncGetAttributes(&code, found->second) != cudaSuccess ||
      cudaGetKernel(&kernel, found->second) != cudaSuccess) {
    cudaGetLastError();  // left in place, the error would be blamed on whoever checks next
    return nullptr;
  }
  return code.ptxVersion / 10 == major ? kernel : nullptr;
}

}  // namespace torchops::cuda
