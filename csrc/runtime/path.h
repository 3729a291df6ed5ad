// What C++ asks about a call before it takes the fused kernels. Op::fuses puts the answers
// together.
#pragma once

#include "runtime/checks.h"

namespace torchops {

// Whether the thread's state is beyond the kernels: torch.func, make_fx or force("reference").
bool state_needs_reference();
// Whether a tensor is: a subclass, a lazy view, a tangent or another device. False if undefined.
bool needs_reference(const Tensor& tensor);
// Whether neither is.
bool can_fuse(at::TensorList tensors);

// Whether no mode, tracer or profiler is active, so that the dispatcher would only call a kernel.
bool is_unobserved();

// If the tensor is the pending result of a collective, waits for it, and puts the plain tensor in
// its place. Tensor parallelism hands these out, forward and backward. Gradients pass through.
void await_collective(Tensor& tensor);

}  // namespace torchops
