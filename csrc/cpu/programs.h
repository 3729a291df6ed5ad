// The compiled inner loops of the built-in programs, which are in two files to build in parallel.
#pragma once

#include "cpu/run.h"
#include "plan/call.h"

namespace torchops::cpu {

// A call per vector costs a CPU more than a short formula does, and a loop here is quick to
// compile. So in the dtypes of training, every function has loops of its own for use with at most a
// bias. They take the operands of the shared programs that Note [Few kernels] would choose.
template <class T>
Run own_run(const ProgramId& program) {
  Run found = nullptr;
  if (program.join != Join::kNone || program.has_sides) return found;
  Catalogue::visit(program.function, [&](auto function) {
    using F = Fixed<typename decltype(function)::type>;
    if (program.pass == Pass::kForward) found = run<Forward<F, Join::kNone>, T>;
    if constexpr (F::kMayBeSmooth) {
      if (program.pass == Pass::kBackward) found = run<Backward<F, Join::kNone>, T>;
    }
  });
  return found;
}

template <class T>
Run run_for(const ProgramId& program) {
#ifndef CPU_CAPABILITY_DEFAULT
  if constexpr (std::is_same_v<T, float> || std::is_same_v<T, c10::BFloat16>) {
    if (const Run own = own_run<T>(program)) return own;
  }
#endif
  Run found = nullptr;
  visit_program(program, [&](auto chosen) { found = run<typename decltype(chosen)::type, T>; });
  return found;
}

Run narrow_run(const ProgramId& program, DType dtype);  // for the 16-bit types
Run wide_run(const ProgramId& program, DType dtype);

}  // namespace torchops::cpu
