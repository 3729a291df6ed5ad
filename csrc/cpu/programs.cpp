#include "cpu/programs.h"

#include "cpu/dtypes.h"

namespace torchops::cpu {

Run run_for(const ProgramId& program, DType dtype) {
  Run found = nullptr;
  visit_program(program, [&](auto chosen) {
    found = visit_dtype(dtype, [](auto type) -> Run {
      return run<typename decltype(chosen)::type, typename decltype(type)::type>;
    });
  });
  return found;
}

}  // namespace torchops::cpu
