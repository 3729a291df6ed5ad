// From a function, which is known at run time, to the norm's programs for it.
#pragma once

#include "functions/any.h"
#include "functions/catalogue.h"
#include "ops/norm/norm.h"
#include "ops/norm/programs.h"
#include "plan/call.h"

namespace torchops {

// Program<F>, which a CPU may replace by the one that all functions share: see Note [Shared loops].
template <template <class> class Program>
const ProgramInfo& program_for(const BoundFunction& act) {
  static constexpr auto table = map_functions([](auto f) {
    return &kProgramInfo<Program<Fixed<decltype(f)>>, &kProgramInfo<Program<AnyFunction>>>;
  });
  return *table[act.function];
}

template <class F>
using NormalizeAlone = Normalize<F, false>;
template <class F>
using NormalizeWithResidual = Normalize<F, true>;
template <class F>
using SumsByArgument = GradientSums<ByArgument<F, false>>;
template <class F>
using SumsByResidual = GradientSums<ByArgument<F, true>>;

inline const ProgramInfo& normalize_program(const BoundFunction& act, bool has_residual) {
  return has_residual ? program_for<NormalizeWithResidual>(act) : program_for<NormalizeAlone>(act);
}

inline const ProgramInfo& sums_program(const BoundFunction& act, Kept kept) {
  if (kept == Kept::kNothing) return program_for<SumsByArgument>(act);
  if (kept == Kept::kResidual) return program_for<SumsByResidual>(act);
  if (kept == Kept::kOutput && act.info().name == Relu::name)
    return kProgramInfo<GradientSums<ByOutput<Relu>>>;
  static constexpr auto table = map_functions([](auto f) -> const ProgramInfo* {
    using F = decltype(f);
    if constexpr (F::form == Derivative::kTwoValued) {
      return &kProgramInfo<GradientSums<ByMask<typename F::Slopes>>>;
    } else {
      return F::from_output == FromOutput::kAlways ? &kProgramInfo<GradientSums<ByOutput<F>>>
                                                   : nullptr;
    }
  });
  return *table[act.function];
}

}  // namespace torchops
