// Memory for results that a kernel is about to write in full.
//
// These go straight to the device's allocator. at::empty costs a trip through the dispatcher, and
// in deterministic mode fills the tensor, which would be a second pass over it.
#pragma once

#include "runtime/checks.h"

namespace torchops {

c10::Allocator& allocator_of(c10::DeviceType device);

// For an OptionalDeviceGuard, which would spend time on a CPU too.
inline std::optional<c10::Device> to_guard(c10::Device device) {
  return device.is_cpu() ? std::nullopt : std::optional(device);
}

// Not for the meta device, which the others also serve.
Tensor unfilled_strided(at::IntArrayRef sizes, at::IntArrayRef strides, at::TensorOptions options);
// Dense, with these axes from the slowest to the fastest.
Tensor unfilled(c10::SymIntArrayRef sizes, at::IntArrayRef order, at::TensorOptions options);
// Contiguous.
Tensor unfilled(c10::SymIntArrayRef sizes, at::TensorOptions options);
// With the strides that at::empty_like gives.
Tensor unfilled_like(const Tensor& like, at::ScalarType dtype);

}  // namespace torchops
