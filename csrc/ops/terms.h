#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace torchops {

using at::Tensor;

inline std::optional<Tensor> optional(const Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

// The terms of x + bias + residual. An absent one is undefined.
struct Terms {
  Tensor x, bias, residual;
  std::optional<int64_t> dim;  // from 0

  // Checks shapes, dtypes and devices, and wraps `dim`. Sizes may be symbolic.
  static Terms checked(const char* op, const Tensor& x, const std::optional<Tensor>& bias,
                       const std::optional<Tensor>& residual, std::optional<int64_t> dim);

  at::ScalarType result_type() const {
    return residual.defined() ? c10::promoteTypes(x.scalar_type(), residual.scalar_type())
                              : x.scalar_type();
  }

  // Refuses an x that overlaps itself, or that overlaps another term without being that term.
  void check_writable(const char* op) const;

  // Refuses a term that a backward may not hold.
  void check_holdable(const char* op) const;
};

bool is_float(at::ScalarType dtype);
void check_present(const char* op, const char* name, const Tensor& tensor);
void check_float(const char* op, const char* name, at::ScalarType dtype);
void check_device(const char* op, const char* name, const Tensor& tensor, const Tensor& x);
// That `tensor` is a float tensor of x's shape, on x's device.
void check_full(const char* op, const char* name, const Tensor& tensor, const Tensor& x);
// That a bias of this shape can be laid along `dim` of x, or be broadcast to x.
void check_side_shape(const char* op, c10::SymIntArrayRef shape, const Tensor& x,
                      std::optional<int64_t> dim);

// The stride of a checked side operand along one of x's `rank` axes.
int64_t side_stride(const Tensor& side, std::optional<int64_t> dim, int64_t rank, int64_t axis);

}  // namespace torchops
