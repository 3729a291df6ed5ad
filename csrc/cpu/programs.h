// The compiled inner loops of the built-in programs, which are in two files to build in parallel.
#pragma once

#include "cpu/run.h"
#include "plan/call.h"

namespace torchops::cpu {

template <class T>
Run run_for(const ProgramId& program) {
  Run found = nullptr;
  const auto find = [&](auto chosen) { found = run<typename decltype(chosen)::type, T>; };
#ifndef CPU_CAPABILITY_DEFAULT
  // A call per vector costs a CPU more than a short formula does, so in the dtypes of training
  // every function has loops of its own.
  if constexpr (std::is_same_v<T, float> || std::is_same_v<T, c10::BFloat16>) {
    visit_own<Tier::kRare>(program, find);
  }
#endif
  if (!found) visit_program(program, find);
  return found;
}

Run narrow_run(const ProgramId& program, DType dtype);  // for the 16-bit types
Run wide_run(const ProgramId& program, DType dtype);

}  // namespace torchops::cpu
