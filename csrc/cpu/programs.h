// The compiled inner loops of the built-in programs, which are in two files to build in parallel.
#pragma once

#include "cpu/run.h"
#include "plan/call.h"

namespace torchops::cpu {

template <class T>
Run run_for(const ProgramId& program) {
  Run found = nullptr;
  visit_program(program, [&](auto chosen) { found = run<typename decltype(chosen)::type, T>; });
  return found;
}

Run narrow_run(const ProgramId& program, DType dtype);  // for the 16-bit types
Run wide_run(const ProgramId& program, DType dtype);

}  // namespace torchops::cpu
