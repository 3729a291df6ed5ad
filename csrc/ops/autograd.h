#pragma once

#include "ops/activation.h"
#include "ops/terms.h"

namespace torchops {

enum class Keep { kMask, kOutput };

// The fused kernels with a gradient recorded, for terms of which at least one requires it.
Tensor record_bias_act(const Terms& terms, const Activation& act, Keep keep);
void record_bias_act_(const char* op, const Terms& terms, const Activation& act, Keep keep);

}  // namespace torchops
