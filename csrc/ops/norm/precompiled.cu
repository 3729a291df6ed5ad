// The norms' GPU kernels that are compiled with the library.
#include "cuda/precompiled.cuh"
#include "ops/norm/finishers.h"
#include "ops/norm/programs.h"

namespace torchops::cuda {
namespace {

template <DType kType, class... Programs>
void in_both_layouts() {
  (precompile<Programs, kType, KernelKind::kRows, KernelKind::kPlanes>(), ...);
}

template <DType kType, class F>
void without_residual() {
  in_both_layouts<kType, Normalize<F, false>, GradientSums<ByArgument<F, false>>,
                  InputGradient<F>>();
  precompile_on_chip<Moments, FinishStatistics, Normalize<F, false>, kType>();
  precompile_on_chip<GradientSums<ByArgument<F, false>>, FinishGradients, InputGradient<F>,
                     kType>();
}

template <DType kType>
void common_calls() {
  in_both_layouts<kType, Moments, Normalize<Fixed<Relu>, true>, GradientSums<ByMask<Relu::Slopes>>,
                  GradientSums<ByOutput<Relu>>>();
  without_residual<kType, Fixed<Identity>>();
  without_residual<kType, Fixed<Relu>>();
  without_residual<kType, Fixed<Silu>>();
}

const bool added = [] {
  common_calls<DType::kFloat32>();
  common_calls<DType::kBFloat16>();
  common_calls<DType::kFloat16>();
  precompile<FinishStatistics, DType::kFloat32, KernelKind::kFinish>();
  precompile<FinishGradients, DType::kFloat32, KernelKind::kFinish>();
  return true;
}();

}  // namespace
}  // namespace torchops::cuda
