// The built-in functions, and the step from a run-time choice to a compiled program. Host only.
#pragma once

#include <array>

#include "functions/programs.h"

namespace torchops {

struct FunctionInfo {
  const char* name;  // one that starts with _ is not for users
  Derivative form;
  int param_count;
  const double* defaults;
  bool (*output_tells)(const double* params);
};

template <class... Functions>
struct FunctionList {
  static constexpr std::array<FunctionInfo, sizeof...(Functions)> info = {
      FunctionInfo{Functions::name, Functions::form, Functions::param_count, Functions::defaults,
                   Functions::output_tells}...};

  template <class Visitor>
  static void visit(int index, const Visitor& visitor) {
    int i = 0;
    ((i++ == index ? visitor(Tag<Functions>{}) : void()), ...);
  }
};

using Catalogue = FunctionList<Identity, Relu, ReluDroppingNan, LeakyRelu, Gelu, GeluTanh, Silu>;

// A generated program is a user's formula, or its backward, which is compiled at run time.
enum class Pass { kForward, kBackward, kSum, kGenerated };

struct ProgramId {
  Pass pass;
  int function = 0;  // an index into Catalogue::info
  bool has_residual = false;
  bool has_mask = false;  // for a backward
};

// Calls visitor(Tag<Program>) for a forward or a backward. This decides which kernels are compiled.
template <class Visitor>
void visit_program(const ProgramId& id, const Visitor& visitor) {
  Catalogue::visit(id.function, [&](auto function) {
    using F = typename decltype(function)::type;
    if (id.pass == Pass::kForward) {
      id.has_residual ? visitor(Tag<Forward<F, true>>{}) : visitor(Tag<Forward<F, false>>{});
    } else if constexpr (F::form == Derivative::kSmooth) {
      id.has_residual ? visitor(Tag<Backward<F, Saved::kInputs, true>>{})
                      : visitor(Tag<Backward<F, Saved::kInputs>>{});
    } else if constexpr (F::form == Derivative::kTwoValued) {
      id.has_mask ? visitor(Tag<Backward<F, Saved::kMask>>{})
                  : visitor(Tag<Backward<F, Saved::kOutput>>{});
    } else {
      visitor(Tag<Backward<F, Saved::kNothing>>{});
    }
  });
}

}  // namespace torchops
