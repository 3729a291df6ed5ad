#pragma once

#include "ops/terms.h"

namespace torchops {

enum class Keep { kMask, kOutput };

// The fused kernels with a gradient recorded, for terms of which at least one requires it. In
// place, the result is an alias of x: see Note [In place].
Tensor record_bias_act(const Terms& terms, const Activation& act, Keep keep, bool in_place);

}  // namespace torchops
