#pragma once

#include "ops/activation/terms.h"

namespace torchops {

// What a call asks its backward to save. The last two are for drop-ins, which must allow the writes
// that PyTorch's functions allow.
enum class Keep {
  kMask,
  kOutput,         // only where the derivative stays exact
  kRoundedOutput,  // also for a smooth function, as PyTorch's in-place elu does
  kCopy,           // of x, since PyTorch's tanhshrink saves neither x nor its output
};

// Whether the backward follows Note [Derivatives from the output].
bool derives_from_output(const Terms& terms, const BoundFunction& act, Keep keep);

// The fused kernels with a gradient recorded, for terms of which at least one requires it. In
// place, the result is an alias of x: see Note [In place].
Tensor record_bias_act(const Terms& terms, const BoundFunction& act, Keep keep, bool in_place);

}  // namespace torchops
