#include "cpu/programs.h"

namespace torchops::cpu {

Run backward_run(const ProgramId& program, DType dtype) { return run_for<true>(program, dtype); }

}  // namespace torchops::cpu
