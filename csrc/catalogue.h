// The built-in functions, and the step from a run-time choice to a compiled program. Host only.
#pragma once

#include <array>
#include <string_view>
#include <utility>

#include "functions/binary.h"
#include "functions/programs.h"

namespace torchops {

struct FunctionInfo {
  std::string_view name;  // one that starts with _ is not for users
  Derivative form;
  Slope on, off;
  FromOutput from_output;
  int param_count;
  const Param* params;
  const char* (*refuses)(const double* params);
  Tells (*output_tells)(const double* params);
};

struct OperationInfo {
  std::string_view name;  // likewise
  Reads value_reads, by_x_reads, by_y_reads;
};

template <class... F>
struct FunctionList {
  static constexpr std::array<FunctionInfo, sizeof...(F)> info = {
      FunctionInfo{F::name, F::form, F::on, F::off, F::from_output, kParamCount<F>, F::params,
                   F::refuses, F::output_tells}...};

  template <class Visitor>
  static void visit(int index, const Visitor& visitor) {
    int i = 0;
    static_cast<void>(((i++ == index && (visitor(Tag<F>{}), true)) || ...));
  }
};

template <int... kIndex>
FunctionList<typename Entry<kIndex>::type...> list_functions(std::integer_sequence<int, kIndex...>);
using Catalogue = decltype(list_functions(std::make_integer_sequence<int, kFunctions>{}));

template <int... kIndex>
constexpr auto list_operations(std::integer_sequence<int, kIndex...>) {
  return std::array{OperationInfo{BinaryEntry<kIndex>::name, BinaryEntry<kIndex>::value_reads,
                                  BinaryEntry<kIndex>::by_x_reads,
                                  BinaryEntry<kIndex>::by_y_reads}...};
}
constexpr auto kOperationInfo = list_operations(std::make_integer_sequence<int, kOperations>{});

enum class Pass {
  kForward,
  kBackward,
  kSlopedBackward,
  kOutputBackward,
  kBinaryForward,
  kBinaryBackward,
  kSum,
  kGenerated,  // a user's formula, or its backward, which is compiled at run time
};

struct ProgramId {
  Pass pass;
  int function = 0;  // an index into Catalogue::info, or into kOperationInfo
  // Join::kAny asks for the program that can do everything: integers, and adding to `out`, too.
  Join join = Join::kNone;
  bool has_sides = false;  // the function's parameters, or binary's second operand
};

// Note [Few kernels]
// A kernel for every function, way of joining, dtype, loop and direction would make thousands. So
// only hot functions have their own, for their common uses. All else takes a program that chooses
// the function as it runs: one for each of those uses, and a general one for what is left.
// visit_own() adds some of the missing kernels, by a function's tier.
template <template <class, Join, bool> class Program, class Visitor>
void visit_application(const ProgramId& id, const Visitor& visitor) {
  bool found = false;
  const auto offer = [&](auto program, Join join, bool has_sides) {
    if (found || id.join != join || id.has_sides != has_sides) return;
    found = true;
    visitor(program);
  };
  Catalogue::visit(id.function, [&](auto function) {
    using F = typename decltype(function)::type;
    constexpr bool kForward = std::is_base_of_v<ForwardSlots, Program<Any, Join::kNone, false>>;
    constexpr bool kHot = F::tier == Tier::kHot;
    constexpr bool kSmooth = F::form == Derivative::kSmooth;
    if constexpr (kHot && (kForward || F::form != Derivative::kConstant)) {
      offer(Tag<Program<Fixed<F>, Join::kNone, false>>{}, Join::kNone, false);
    }
    if constexpr (kHot && (kForward || kSmooth)) {
      offer(Tag<Program<Fixed<F>, Join::kResidual, false>>{}, Join::kResidual, false);
    }
    if constexpr (kHot && kSmooth) {
      offer(Tag<Program<Fixed<F>, Join::kGate, false>>{}, Join::kGate, false);
    }
    if constexpr (kHot && kParamCount<F> > 0) {
      offer(Tag<Program<Fixed<F>, Join::kNone, true>>{}, Join::kNone, true);
    }
  });
  offer(Tag<Program<Any, Join::kNone, false>>{}, Join::kNone, false);
  offer(Tag<Program<Any, Join::kResidual, false>>{}, Join::kResidual, false);
  offer(Tag<Program<Any, Join::kGate, false>>{}, Join::kGate, false);
  offer(Tag<Program<AnyWith<1>, Join::kNone, true>>{}, Join::kNone, true);
  if (!found) visitor(Tag<Program<Any, Join::kAny, true>>{});
}

// Where kernels are quick to compile, a function of at least this tier has its own for use with at
// most a bias. They take the operands of the shared programs that they replace.
template <Tier kLowest, class Visitor>
void visit_own(const ProgramId& id, const Visitor& visitor) {
  if (id.join != Join::kNone || id.has_sides) return;
  Catalogue::visit(id.function, [&](auto function) {
    using F = typename decltype(function)::type;
    if constexpr (F::tier >= kLowest) {
      if (id.pass == Pass::kForward) visitor(Tag<Forward<Fixed<F>, Join::kNone>>{});
      if constexpr (F::form == Derivative::kSmooth && F::from_output != FromOutput::kAlways) {
        if (id.pass == Pass::kBackward) visitor(Tag<Backward<Fixed<F>, Join::kNone>>{});
      }
    }
  });
}

template <template <class, bool> class Program, class Visitor>
void visit_binary(const ProgramId& id, const Visitor& visitor) {
  const auto among = [&](auto operations) {
    using Operations = decltype(operations);
    id.has_sides ? visitor(Tag<Program<Operations, true>>{})
                 : visitor(Tag<Program<Operations, false>>{});
  };
  id.function < Arithmetic::kEnd ? among(Arithmetic{}) : among(Power{});
}

constexpr bool is_backward(Pass pass) {
  return pass == Pass::kBackward || pass == Pass::kSlopedBackward ||
         pass == Pass::kOutputBackward || pass == Pass::kBinaryBackward;
}

// These call visitor(Tag<Program>), and so decide which kernels are compiled. They are two so that
// their kernels can be compiled in parallel.
template <class Visitor>
void visit_forward(const ProgramId& id, const Visitor& visitor) {
  if (id.pass == Pass::kForward) return visit_application<Forward>(id, visitor);
  visit_binary<BinaryForward>(id, visitor);
}

template <class Visitor>
void visit_backward(const ProgramId& id, const Visitor& visitor) {
  if (id.pass == Pass::kBackward) return visit_application<Backward>(id, visitor);
  if (id.pass == Pass::kBinaryBackward) return visit_binary<BinaryBackward>(id, visitor);
  Catalogue::visit(id.function, [&](auto function) {
    using F = typename decltype(function)::type;
    if constexpr (F::form != Derivative::kSmooth) {
      visitor(Tag<SlopedBackward<typename F::Slopes>>{});
    } else if constexpr (F::from_output != FromOutput::kNever) {
      visitor(Tag<OutputBackward<F>>{});
    }
  });
}

template <class Visitor>
void visit_program(const ProgramId& id, const Visitor& visitor) {
  is_backward(id.pass) ? visit_backward(id, visitor) : visit_forward(id, visitor);
}

}  // namespace torchops
