// Memory for results that a kernel is about to write in full.
//
// These go straight to the device's allocator. at::empty costs a trip through the dispatcher, and
// in deterministic mode fills the tensor, which would be a second pass over it.
#pragma once

#include "ops/checks.h"

namespace torchops {

c10::Allocator& allocator_of(c10::DeviceType device);

// Not for the meta device, which the others also serve.
Tensor unfilled_strided(at::IntArrayRef sizes, at::IntArrayRef strides, at::TensorOptions options);
// Dense, with these axes from the slowest to the fastest.
Tensor unfilled(c10::SymIntArrayRef sizes, at::IntArrayRef order, at::TensorOptions options);
// With the strides that at::empty_like gives.
Tensor unfilled_like(const Tensor& like, at::ScalarType dtype);

}  // namespace torchops
