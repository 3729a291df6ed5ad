// The activations' inner loops on a CPU. Two files compile them, in parallel, for two dtypes each.
//
// Note [Shared loops]
// A CPU needs no compiler at run time, so all its loops are built with the library. One for every
// function, way of joining, dtype and direction would make thousands. So only hot functions have
// their own, for their common uses. All else falls back to a program that chooses the function as
// it runs: one for each of those uses, and a general one for what is left.
#pragma once

#include "cpu/kernels.h"
#include "functions/any.h"
#include "functions/catalogue.h"
#include "ops/activation/programs.h"

namespace torchops::cpu {

// A variable of this type adds them in one dtype, as the library loads.
template <DType kType>
struct ActivationKernels {
  ActivationKernels() {
    add_both<AnyFunction, Join::kNone>();
    add_both<AnyFunction, Join::kResidual>();
    add_both<AnyFunction, Join::kGate>();
    add_both<AnyFunction, Join::kNone, true>();
    add_both<AnyFunction, Join::kAny, true>();
    map_functions([](auto f) { return add_own<decltype(f)>(), true; });
  }

 private:
  // A call per vector costs more than a short formula does. So in the dtypes of training, every
  // function has loops of its own for use with at most a bias.
#ifdef CPU_CAPABILITY_DEFAULT
  static constexpr bool kAllHaveOwn = false;
#else
  static constexpr bool kAllHaveOwn = kType == DType::kFloat32 || kType == DType::kBFloat16;
#endif

  template <bool kIf, class Program>
  static void add_if() {
    if constexpr (kIf) add_kernels<kType, Program>();
  }
  template <class F, Join kJoin, bool kTensorParams = false, bool kForward = true,
            bool kBackward = kForward>
  static void add_both() {
    add_if<kForward, Forward<F, kJoin, kTensorParams>>();
    add_if<kBackward, Backward<F, kJoin, kTensorParams>>();
  }

  template <class F>
  static void add_own() {
    constexpr bool kHot = F::kHot, kSmooth = F::form == Derivative::kSmooth;
    constexpr bool kReadsX = kSmooth && F::from_output != FromOutput::kAlways;
    add_both<Fixed<F>, Join::kNone, false, kHot || kAllHaveOwn,
             (kHot && F::form != Derivative::kConstant) || (kAllHaveOwn && kReadsX)>();
    add_both<Fixed<F>, Join::kResidual, false, kHot, kHot && kSmooth>();
    add_both<Fixed<F>, Join::kGate, false, kHot && kSmooth>();
    add_both<Fixed<F>, Join::kNone, true, kHot && (kParamCount<F> > 0)>();
    add_if<F::from_output != FromOutput::kNever, OutputBackward<F>>();
    if constexpr (!kSmooth) add_kernels<kType, SlopedBackward<typename F::Slopes>>();
  }
};

}  // namespace torchops::cpu
