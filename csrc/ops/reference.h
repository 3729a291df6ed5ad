// The way to torchops/_reference.py: the same formulas in stock PyTorch ops.
#pragma once

#include "ops/terms.h"

namespace torchops {

// Whether anything about these tensors, or the thread's state, is beyond the fused kernels.
// Undefined tensors are passed over.
bool needs_reference(c10::ArrayRef<const Tensor*> tensors);

// The result, added to `onto` if that is defined.
Tensor reference(const Terms& terms, const Activation& act, const Tensor& onto = {});

}  // namespace torchops
