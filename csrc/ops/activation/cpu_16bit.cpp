#include "ops/activation/cpu_kernels.h"

namespace torchops::cpu {

Run narrow_run(const ProgramId& program, DType dtype) {
  return dtype == DType::kFloat16 ? run_for<Half>(program) : run_for<BFloat16>(program);
}

}  // namespace torchops::cpu
