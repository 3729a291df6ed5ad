#pragma once

#include "ops/terms.h"

namespace torchops {

// What a call asks its backward to save. kOutput holds only where the derivative stays exact.
// kRoundedOutput holds for a smooth function too, and is for the drop-ins of PyTorch's in-place
// elu.
enum class Keep { kMask, kOutput, kRoundedOutput };

// Whether the backward follows Note [Derivatives from the output].
bool derives_from_output(const Terms& terms, const Activation& act, Keep keep);

// The fused kernels with a gradient recorded, for terms of which at least one requires it. In
// place, the result is an alias of x: see Note [In place].
Tensor record_bias_act(const Terms& terms, const Activation& act, Keep keep, bool in_place);

}  // namespace torchops
