// The compiled inner loops of the built-in programs, which are in two files to build in parallel.
#pragma once

#include "cpu/dtypes.h"
#include "cpu/run.h"
#include "plan/call.h"

namespace torchops::cpu {

template <bool kBackward>
Run run_for(const ProgramId& program, DType dtype) {
  Run found = nullptr;
  visit_program<kBackward>(program, [&](auto chosen) {
    found = visit_dtype(dtype, [](auto type) -> Run {
      return run<typename decltype(chosen)::type, typename decltype(type)::type>;
    });
  });
  return found;
}

Run forward_run(const ProgramId& program, DType dtype);
Run backward_run(const ProgramId& program, DType dtype);

}  // namespace torchops::cpu
