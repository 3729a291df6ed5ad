// The norms' inner loops on a CPU. The functions that usually follow a norm have their own, and the
// rest share those of AnyFunction. See Note [Shared loops].
#include "cpu/kernels.h"
#include "functions/any.h"
#include "functions/catalogue.h"
#include "ops/norm/programs.h"

namespace torchops::cpu {
namespace {

template <class F>
using BothDirections = Kernels<Normalize<F, false>, Normalize<F, true>,
                               GradientSums<ByArgument<F, false>>, InputGradient<F>>;

const Kernels<Moments, GradientSums<ByArgument<AnyFunction, true>>, GradientSums<ByOutput<Relu>>>
    general;
const BothDirections<AnyFunction> shared;
const BothDirections<Fixed<Identity>> identity;
const BothDirections<Fixed<Relu>> relu;
const BothDirections<Fixed<Silu>> silu;

const auto by_mask_or_output = map_functions([](auto f) {
  using F = decltype(f);
  if constexpr (F::form == Derivative::kTwoValued)
    Kernels<GradientSums<ByMask<typename F::Slopes>>>();
  if constexpr (F::from_output == FromOutput::kAlways) Kernels<GradientSums<ByOutput<F>>>();
  return true;
});

}  // namespace
}  // namespace torchops::cpu
