#pragma once

#include "cpu/run.h"
#include "plan/call.h"

namespace torchops::cpu {

// The compiled inner loop of a built-in program.
Run run_for(const ProgramId& program, DType dtype);

}  // namespace torchops::cpu
