// From tensors to a Call, and from there to a device's library.
#pragma once

#include <ATen/core/DimVector.h>
#include <c10/util/FunctionRef.h>

#include "runtime/checks.h"
#include "runtime/inspection.h"

namespace torchops {

inline bool has_work(const Tensor& tensor) { return !tensor.is_meta() && tensor.numel() > 0; }

// A tensor's axes from the slowest to the fastest.
at::DimVector axis_order(const Tensor& tensor);

// Operands must have been checked. One that is undefined, or that the program has no use for, is
// absent.
class Launch {
 public:
  // The loop covers the shape of `like` on its device, in the given order of axes.
  Launch(const Label& label, const ProgramId& program, c10::ArrayRef<double> params,
         const Tensor& like, at::IntArrayRef order);
  // For a generated program, whose arithmetic is at least as wide as `narrowest`.
  Launch(const Label& label, c10::ArrayRef<Role> roles, c10::ArrayRef<double> params,
         at::ScalarType narrowest, c10::Device device, at::IntArrayRef shape,
         at::IntArrayRef order);

  // A tensor that is smaller than the loop is broadcast.
  Launch& full(int slot, const Tensor& tensor);
  // If it is absent, it reads as `number`.
  Launch& side(int slot, const Tensor& tensor, std::optional<int64_t> dim, double number = -0.0);
  Launch& mask(int slot, const Tensor& tensor);
  // Finds the kernel of a generated program. If there is none, run() does nothing and says so.
  using FindKernel = c10::function_ref<const void*(KernelKind, DType)>;
  bool run(FindKernel find = {});

 private:
  bool attach(int slot, const Tensor& tensor);
  int64_t axis(size_t fastest_first) const { return order_[order_.size() - 1 - fastest_first]; }

  const Backend& backend_;
  Call call_;
  const Label label_;
  const c10::Device device_;
  const at::IntArrayRef order_;
  at::ScalarType dtype_;
};

}  // namespace torchops
