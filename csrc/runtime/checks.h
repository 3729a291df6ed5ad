// The checks of operands that all ops share. `op` and `name` are for the message. Sizes may be
// symbolic.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>

namespace torchops {

using at::Tensor;
using MaybeTensor = std::optional<Tensor>;
using MaybeType = std::optional<at::ScalarType>;

inline MaybeTensor optional(const Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

// An argument, and what the user calls it.
struct Named {
  const char* name;
  const Tensor& tensor;
};

bool is_float(at::ScalarType dtype);
bool is_byte(at::ScalarType dtype);
bool requires_grad(const Tensor& tensor);  // false for an undefined one
// False for a subclass or a wrapper, which may keep its elements elsewhere, or have none.
bool is_in_storage(const Tensor& tensor);

// That the operand's storage holds all its elements. It may have been resized, as FSDP does to free
// it. An op checks this for each tensor, before anything reads it.
void check_memory(const char* op, Named operand);
void check_present(const char* op, Named operand);
void check_float(const char* op, const char* name, at::ScalarType dtype);
void check_dense(const char* op, Named operand);
void check_device(const char* op, Named operand, Named lead);
bool same_shape(c10::SymIntArrayRef a, c10::SymIntArrayRef b);
// That `operand` has the shape and device of `lead`.
void check_full(const char* op, Named operand, Named lead);
// That a broadcast operand of this shape can be laid along `dim` of `lead`, or be broadcast to it.
void check_broadcast_shape(const char* op, const char* name, c10::SymIntArrayRef shape, Named lead,
                           std::optional<int64_t> dim);
// That a backward may hold the operand.
void check_savable(const char* op, Named operand);

// The stride of a checked broadcast operand along one of the result's `rank` axes.
int64_t broadcast_stride(const Tensor& side, std::optional<int64_t> dim, int64_t rank,
                         int64_t axis);

}  // namespace torchops
