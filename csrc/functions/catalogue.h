// The built-in functions, and the step from a run-time choice to a compiled program. Host only.
#pragma once

#include <array>
#include <string_view>
#include <utility>

#include "ops/activation/programs.h"
#include "ops/binary/programs.h"

namespace torchops {

struct FunctionInfo {
  std::string_view name;  // one that starts with _ is not for users
  Derivative form;
  Slope on, off;
  FromOutput from_output;
  int param_count;
  const Param* params;
  const char* (*refuses)(const double* params);
  MaskFromOutput (*mask_from_output)(const double* params);
};

struct OperationInfo {
  std::string_view name;  // likewise
  Reads value_reads, by_x_reads, by_y_reads;
};

template <class... F>
struct FunctionList {
  static constexpr std::array<FunctionInfo, sizeof...(F)> info = {
      FunctionInfo{F::name, F::form, F::on, F::off, F::from_output, kParamCount<F>, F::params,
                   F::refuses, F::mask_from_output}...};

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
  bool has_broadcast = false;  // the function's parameters, or binary's second operand
};

template <template <class, bool> class Program, class Visitor>
void visit_binary(const ProgramId& id, const Visitor& visitor) {
  const auto among = [&](auto operations) {
    using Operations = decltype(operations);
    id.has_broadcast ? visitor(Tag<Program<Operations, true>>{})
                     : visitor(Tag<Program<Operations, false>>{});
  };
  id.function < Arithmetic::kEnd ? among(Arithmetic{}) : among(Power{});
}

// Calls visitor(Tag<Program>) for a pass that is neither kForward nor kBackward. Those two have a
// program for each function and use, which a CPU and a GPU choose differently.
template <class Visitor>
void visit_other_pass(const ProgramId& id, const Visitor& visitor) {
  if (id.pass == Pass::kBinaryForward) return visit_binary<BinaryForward>(id, visitor);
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

}  // namespace torchops
