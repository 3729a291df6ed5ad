// The activations' GPU kernels that are compiled with the library.
#include "cuda/precompiled.cuh"
#include "ops/activation/programs.h"

namespace torchops::cuda {
namespace {

constexpr KernelKind kFlat = KernelKind::kFlat, kRows = KernelKind::kRows,
                     kPlanes = KernelKind::kPlanes;

template <class F, Join kJoin, DType kType, KernelKind... kKinds>
void both_passes() {
  precompile<Forward<Fixed<F>, kJoin>, kType, kKinds...>();
  precompile<Backward<Fixed<F>, kJoin>, kType, kKinds...>();
}

template <class F, DType kType>
void self_gated() {
  both_passes<F, Join::kNone, kType, kFlat, kRows>();
  both_passes<F, Join::kGate, kType, kFlat>();
  // A bias beside a single row, as in decoding, is passed as a residual.
  precompile<Forward<Fixed<F>, Join::kResidual>, kType, kFlat>();
}

template <DType kType>
bool common_calls() {
  precompile<Forward<Fixed<Identity>, Join::kNone>, kType, kRows, kPlanes>();
  precompile<SlopedBackward<Identity::Slopes>, kType, kRows, kPlanes>();
  precompile<Forward<Fixed<Identity>, Join::kResidual>, kType, kFlat>();
  precompile<Forward<Fixed<Relu>, Join::kNone>, kType, kFlat, kRows, kPlanes>();
  precompile<Forward<Fixed<Relu>, Join::kResidual>, kType, kFlat>();
  precompile<SlopedBackward<Relu::Slopes>, kType, kFlat, kRows, kPlanes>();
  precompile<Forward<Fixed<LeakyRelu>, Join::kNone>, kType, kFlat>();
  precompile<SlopedBackward<LeakyRelu::Slopes>, kType, kFlat>();
  precompile<Forward<Fixed<Sigmoid>, Join::kNone>, kType, kFlat>();
  precompile<OutputBackward<Sigmoid>, kType, kFlat>();
  precompile<Forward<Fixed<Tanh>, Join::kNone>, kType, kFlat>();
  precompile<OutputBackward<Tanh>, kType, kFlat>();
  self_gated<Gelu, kType>();
  self_gated<GeluTanh, kType>();
  self_gated<Silu, kType>();
  both_passes<Silu, Join::kGate, kType, kPlanes>();
  return true;
}

const bool added = common_calls<DType::kFloat32>() && common_calls<DType::kBFloat16>() &&
                   common_calls<DType::kFloat16>();

}  // namespace
}  // namespace torchops::cuda
