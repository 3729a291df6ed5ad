// The kernels that nvcc compiles with the library, so that common calls never wait for NVRTC. They
// are the same kernels: torchops/_kernels/gpu.py only looks here first.
#include <map>
#include <string>
#include <tuple>

#include "cuda/flat.cuh"
#include "cuda/planes.cuh"
#include "cuda/programs.h"
#include "cuda/rows.cuh"
#include "cuda/strided.cuh"
#include "plan/plan.h"

namespace torchops::cuda {
namespace {

// The host's stub of each kernel, by its kind, its program's name and its dtype.
class CommonKernels : public std::map<std::tuple<KernelKind, std::string, DType>, const void*> {
 public:
  CommonKernels() {
    add<Sum, DType::kFloat32, KernelKind::kStrided>();
    add_all<DType::kFloat32>();
    add_all<DType::kBFloat16>();
    add_all<DType::kFloat16>();
  }

 private:
  template <DType kType>
  void add_all() {
    constexpr KernelKind kFlat = KernelKind::kFlat, kRows = KernelKind::kRows,
                         kPlanes = KernelKind::kPlanes;
    add<Forward<Fixed<Identity>, Join::kNone>, kType, kRows, kPlanes>();
    add<SlopedBackward<Identity::Slopes>, kType, kRows, kPlanes>();
    add<Forward<Fixed<Identity>, Join::kResidual>, kType, kFlat>();
    add<Forward<Fixed<Relu>, Join::kNone>, kType, kFlat, kRows, kPlanes>();
    add<Forward<Fixed<Relu>, Join::kResidual>, kType, kFlat>();
    add<SlopedBackward<Relu::Slopes>, kType, kFlat, kRows, kPlanes>();
    add<Forward<Fixed<LeakyRelu>, Join::kNone>, kType, kFlat>();
    add<SlopedBackward<LeakyRelu::Slopes>, kType, kFlat>();
    add<Forward<Fixed<Sigmoid>, Join::kNone>, kType, kFlat>();
    add<OutputBackward<Sigmoid>, kType, kFlat>();
    add<Forward<Fixed<Tanh>, Join::kNone>, kType, kFlat>();
    add<OutputBackward<Tanh>, kType, kFlat>();
    add_self_gated<Gelu, kType>();
    add_self_gated<GeluTanh, kType>();
    add_self_gated<Silu, kType>();
    add_both_passes<Silu, Join::kGate, kType, kPlanes>();
  }

  template <class F, DType kType>
  void add_self_gated() {
    add_both_passes<F, Join::kNone, kType, KernelKind::kFlat, KernelKind::kRows>();
    add_both_passes<F, Join::kGate, kType, KernelKind::kFlat>();
    // A bias beside a single row, as in decoding, is passed as a residual.
    add<Forward<Fixed<F>, Join::kResidual>, kType, KernelKind::kFlat>();
  }

  template <class F, Join kJoin, DType kType, KernelKind... kKinds>
  void add_both_passes() {
    add<Forward<Fixed<F>, kJoin>, kType, kKinds...>();
    add<Backward<Fixed<F>, kJoin>, kType, kKinds...>();
  }

  template <class Program, DType kType, KernelKind... kKinds>
  void add() {
    (emplace(std::tuple(kKinds, name_of(typeid(Program)), kType),
             reinterpret_cast<const void*>(stub<Program, kType, kKinds>())),
     ...);
  }

  template <class Program, DType kType, KernelKind kKind>
  static auto stub() {
    if constexpr (kKind == KernelKind::kFlat) return flat_kernel<Program, kType>;
    if constexpr (kKind == KernelKind::kRows) return rows_kernel<Program, kType>;
    if constexpr (kKind == KernelKind::kPlanes) return planes_kernel<Program, kType>;
    if constexpr (kKind == KernelKind::kStrided) return strided_kernel<Program, kType>;
  }
};

}  // namespace

// A CUkernel for the current device, whose major compute capability is `major`; or null. Code that
// was compiled for an older generation is passed over, as it may not wait: see
// Note [Programmatic dependent launch].
extern "C" __attribute__((visibility("default"))) const void* torchops_common_kernel(
    KernelKind kind, const char* program, DType dtype, int major) {
  static const CommonKernels kernels;
  const auto found = kernels.find({kind, program, dtype});
  if (found == kernels.end()) return nullptr;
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
