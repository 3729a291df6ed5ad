// The way to torchops/_ops/reference.py: the same formulas in stock PyTorch ops.
#pragma once

#include "ops/activation/terms.h"

namespace torchops {

// Whether anything about these tensors, or the thread's state, is beyond the fused kernels.
// Undefined tensors are passed over.
bool needs_reference(c10::ArrayRef<const Tensor*> tensors);

// Note [Compiled autograd]
// It runs each node's backward on fake tensors, whose sizes may be symbolic, and so gets the
// reference formula. It may reuse that trace for any node with equal lists in its saved_data, so
// those lists must hold all that a backward depends on, tensors aside.

// As torch.autograd.grad, with an undefined tensor for an unused leaf. It goes through Python,
// since compiled autograd runs a backward with the GIL held, which the engine's C++ entry refuses.
std::vector<Tensor> gradients(at::TensorList roots, at::TensorList leaves, at::TensorList incoming,
                              bool create_graph);

// The result, added to `onto` if that is defined.
Tensor reference(const Terms& terms, const BoundFunction& act, const Tensor& onto = {});

// `grad` times the function's derivative, as found from its output.
Tensor gradient_from_output(const Tensor& grad, const Tensor& output, const BoundFunction& act);

}  // namespace torchops
