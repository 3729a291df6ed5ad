// The launch that follows Launch::run_to_partials(). csrc/finisher.h says what a finisher is.
#pragma once

#include <ATen/record_function.h>
#include <c10/core/DeviceGuard.h>

#include "cpu/finish.h"
#include "runtime/allocation.h"
#include "runtime/cuda_backend.h"
#include "runtime/launch.h"

namespace torchops {

// A tensor of one axis, as a finisher reads it. It may be undefined.
inline AnyVector vector_to_read(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {const_cast<void*>(tensor.const_data_ptr()), dtype_of(tensor.scalar_type()),
          tensor.stride(-1)};
}

// The same for one that it writes.
inline AnyVector vector_to_write(const Tensor& tensor) {
  if (tensor.defined()) tensor.mutable_data_ptr();  // which gives a lazy clone memory of its own
  return vector_to_read(tensor);
}

template <class Finisher>
void finish(Finisher& finisher, const Launch::Unfinished& left, c10::Device device) {
  RECORD_FUNCTION("torchops::finish", c10::ArrayRef<const c10::IValue>());
  finisher.partials = left.partials;
  if (device.is_cuda()) {
    static const ProgramInfo info{typeid(Finisher), Finisher::header, nullptr, 0, nullptr};
    const c10::DeviceGuard guard(device);
    finish_on_gpu(info, finisher, left.dtype, device.index());
  } else if (left.dtype == DType::kFloat64) {
    cpu::finish<Finisher, double>(finisher);
  } else {
    cpu::finish<Finisher, float>(finisher);
  }
}

}  // namespace torchops
