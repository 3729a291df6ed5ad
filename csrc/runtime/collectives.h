// Tensor subclasses that only stand for a plain tensor. See torchops/_interop/local_tensor.py.
#pragma once

#include "runtime/checks.h"

namespace torchops {

// Waits for each tensor that is the pending result of a collective, as tensor parallelism hands
// out forward and backward, and puts the plain tensor in its place. Gradients pass through.
void await_collectives(std::initializer_list<Tensor*> tensors);

}  // namespace torchops
