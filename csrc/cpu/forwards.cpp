#include "cpu/programs.h"

namespace torchops::cpu {

Run forward_run(const ProgramId& program, DType dtype) { return run_for<false>(program, dtype); }

}  // namespace torchops::cpu
