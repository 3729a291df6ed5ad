// From a function and its use, which are known at run time, to the program that computes them.
#pragma once

#include "functions/any.h"
#include "functions/catalogue.h"
#include "ops/activation/programs.h"
#include "plan/call.h"

namespace torchops {

// The function's own program. A CPU falls back to one that is shared by all functions, and then to
// the general one: see Note [Shared loops].
template <template <class, Join, bool> class Program, class F, Join kJoin, bool kTensorParams>
constexpr const ProgramInfo* kWithFallbacks =
    &kProgramInfo<Program<Fixed<F>, kJoin, kTensorParams>,
                  &kProgramInfo<Program<AnyFunction, kJoin, kTensorParams>,
                                &kProgramInfo<Program<AnyFunction, Join::kAny, true>>>>;

// Program is Forward or Backward.
template <template <class, Join, bool> class Program>
const ProgramInfo& choose_program(int function, Join join, bool tensor_params) {
  static constexpr auto table = map_functions([](auto f) {
    using F = decltype(f);
    constexpr bool kHasParams = kParamCount<F> > 0;
    return std::array{kWithFallbacks<Program, F, Join::kNone, false>,
                      kWithFallbacks<Program, F, Join::kNone, kHasParams>,
                      kWithFallbacks<Program, F, Join::kResidual, false>,
                      kWithFallbacks<Program, F, Join::kResidual, kHasParams>,
                      kWithFallbacks<Program, F, Join::kGate, false>,
                      kWithFallbacks<Program, F, Join::kGate, kHasParams>,
                      kWithFallbacks<Program, F, Join::kAny, true>};
  });
  return *table[function][2 * int(join) + (tensor_params && join != Join::kAny)];
}

// The backward that reads a mask, the output or nothing. The function must have one.
inline const ProgramInfo& choose_backward_without_terms(int function) {
  static constexpr auto table = map_functions([](auto f) -> const ProgramInfo* {
    using F = decltype(f);
    if constexpr (F::form != Derivative::kSmooth) {
      return &kProgramInfo<SlopedBackward<typename F::Slopes>>;
    } else {
      return F::from_output != FromOutput::kNever ? &kProgramInfo<OutputBackward<F>> : nullptr;
    }
  });
  return *table[function];
}

}  // namespace torchops
