#include "ops/activation/cpu_kernels.h"

namespace torchops::cpu {

Run wide_run(const ProgramId& program, DType dtype) {
  return dtype == DType::kFloat32 ? run_for<float>(program) : run_for<double>(program);
}

}  // namespace torchops::cpu
