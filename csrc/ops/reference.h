// The way to torchops/_reference.py: the same formulas in stock PyTorch ops.
#pragma once

#include "ops/activation.h"
#include "ops/terms.h"

namespace torchops {

// Where an op that chooses its own path is registered. Left to their fallbacks, vmap would loop
// over the batch and functionalize would raise.
constexpr c10::DispatchKey kCompositeKeys[] = {
    c10::DispatchKey::CompositeImplicitAutograd, c10::DispatchKey::FuncTorchBatchedDecomposition,
    c10::DispatchKey::Batched, c10::DispatchKey::Functionalize};

// Whether anything about these tensors, or the thread's state, is beyond the fused kernels.
// Undefined tensors are passed over.
bool needs_reference(c10::ArrayRef<const Tensor*> tensors);

Tensor reference(const Terms& terms, const Activation& act);

}  // namespace torchops
