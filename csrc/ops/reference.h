// The way to torchops/_reference.py: the same formulas in stock PyTorch ops.
#pragma once

#include "ops/activation.h"
#include "ops/terms.h"

namespace torchops {

// Whether anything about these tensors, or the thread's state, is beyond the fused kernels.
// Undefined tensors are passed over.
bool needs_reference(std::initializer_list<const Tensor*> tensors);

Tensor reference(const Terms& terms, const Activation& act);

}  // namespace torchops
