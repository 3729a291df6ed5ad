// Which compiled inner loop runs a built-in program.
//
// Note [Shared loops]
// A CPU needs no compiler at run time, so all its loops are built with the library. One for every
// function, way of joining, dtype and direction would make thousands. So only hot functions have
// their own, for their common uses. All else takes a program that chooses the function as it runs:
// one for each of those uses, and a general one for what is left.
#pragma once

#include "cpu/run.h"
#include "functions/any.h"
#include "plan/call.h"

namespace torchops::cpu {

template <template <class, Join, bool> class Program, class Visitor>
void visit_application(const ProgramId& id, const Visitor& visitor) {
  bool found = false;
  const auto offer = [&](auto program, Join join, bool has_broadcast) {
    if (found || id.join != join || id.has_broadcast != has_broadcast) return;
    found = true;
    visitor(program);
  };
  Catalogue::visit(id.function, [&](auto function) {
    using F = typename decltype(function)::type;
    constexpr bool kForward = std::is_base_of_v<ForwardSlots, Program<Any, Join::kNone, false>>;
    constexpr bool kSmooth = F::form == Derivative::kSmooth;
    if constexpr (F::kHot && (kForward || F::form != Derivative::kConstant)) {
      offer(Tag<Program<Fixed<F>, Join::kNone, false>>{}, Join::kNone, false);
    }
    if constexpr (F::kHot && (kForward || kSmooth)) {
      offer(Tag<Program<Fixed<F>, Join::kResidual, false>>{}, Join::kResidual, false);
    }
    if constexpr (F::kHot && kSmooth) {
      offer(Tag<Program<Fixed<F>, Join::kGate, false>>{}, Join::kGate, false);
    }
    if constexpr (F::kHot && kParamCount<F> > 0) {
      offer(Tag<Program<Fixed<F>, Join::kNone, true>>{}, Join::kNone, true);
    }
  });
  offer(Tag<Program<Any, Join::kNone, false>>{}, Join::kNone, false);
  offer(Tag<Program<Any, Join::kResidual, false>>{}, Join::kResidual, false);
  offer(Tag<Program<Any, Join::kGate, false>>{}, Join::kGate, false);
  offer(Tag<Program<Any, Join::kNone, true>>{}, Join::kNone, true);
  if (!found) visitor(Tag<Program<Any, Join::kAny, true>>{});
}

// Calls visitor(Tag<Program>) for the program whose slots the call fills.
template <class Visitor>
void visit_program(const ProgramId& id, const Visitor& visitor) {
  if (id.pass == Pass::kForward) return visit_application<Forward>(id, visitor);
  if (id.pass == Pass::kBackward) return visit_application<Backward>(id, visitor);
  visit_other_pass(id, visitor);
}

// The same for a function's own program with at most a bias, if the call is for one. It uses no
// slot that the shared program lacks.
template <class Visitor>
void visit_own(const ProgramId& id, const Visitor& visitor) {
  if (id.join != Join::kNone || id.has_broadcast) return;
  Catalogue::visit(id.function, [&](auto function) {
    using F = typename decltype(function)::type;
    if (id.pass == Pass::kForward) visitor(Tag<Forward<Fixed<F>, Join::kNone>>{});
    if constexpr (F::form == Derivative::kSmooth && F::from_output != FromOutput::kAlways) {
      if (id.pass == Pass::kBackward) visitor(Tag<Backward<Fixed<F>, Join::kNone>>{});
    }
  });
}

template <class T>
Run run_for(const ProgramId& program) {
  Run found = nullptr;
  const auto find = [&](auto chosen) { found = run<typename decltype(chosen)::type, T>; };
#ifndef CPU_CAPABILITY_DEFAULT
  // A call per vector costs a CPU more than a short formula does, so in the dtypes of training
  // every function has loops of its own.
  if constexpr (std::is_same_v<T, float> || std::is_same_v<T, BFloat16>) visit_own(program, find);
#endif
  if (!found) visit_program(program, find);
  return found;
}

// These two instantiate run_for() in files of their own, which compile in parallel.
Run narrow_run(const ProgramId& program, DType dtype);  // for the 16-bit types
Run wide_run(const ProgramId& program, DType dtype);

}  // namespace torchops::cpu
