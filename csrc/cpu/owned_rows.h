// The outer loop of owned rows, in which a thread takes a chunk of whole rows.
#pragma once

#include "plan/plan.h"

namespace torchops::cpu {

void run_owned_rows(Call& call, const Plan& plan);

}  // namespace torchops::cpu
