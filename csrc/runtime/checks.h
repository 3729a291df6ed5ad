// The checks of operands that all ops share. `op` and `name` are for the message. Sizes may be
// symbolic.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>

#include "plan/overlap.h"

namespace torchops {

using at::Tensor;
using Tensors = c10::SmallVector<Tensor, 8>;
using MaybeTensor = std::optional<Tensor>;
using MaybeType = std::optional<at::ScalarType>;

inline MaybeTensor optional(Tensor tensor) {
  return tensor.defined() ? std::optional(std::move(tensor)) : std::nullopt;
}

inline Tensor or_undefined(const MaybeTensor& tensor) { return tensor ? *tensor : Tensor(); }

// For PyTorch's interfaces, which take std::vector.
inline std::vector<Tensor> as_vector(Tensors&& tensors) {
  return {std::make_move_iterator(tensors.begin()), std::make_move_iterator(tensors.end())};
}

// A set of inputs, outputs or slots, one bit each.
using Set = int64_t;
constexpr Set kEvery = -1;
constexpr bool has(Set set, size_t member) { return set >> member & 1; }
constexpr Set only(size_t member) { return Set{1} << member; }

// The dispatch keys of a plain tensor. It lists those known to be harmless, so that a key which
// PyTorch adds later is not ignored.
constexpr c10::DispatchKeySet kPlainKeys{c10::DispatchKey::CPU,
                                         c10::DispatchKey::CUDA,
                                         c10::DispatchKey::ADInplaceOrView,
                                         c10::DispatchKey::AutogradCPU,
                                         c10::DispatchKey::AutogradCUDA,
                                         c10::DispatchKey::AutocastCPU,
                                         c10::DispatchKey::AutocastCUDA};

// An argument, and what the user calls it.
struct Named {
  const char* name;
  const Tensor& tensor;
};

bool is_float(at::ScalarType dtype);
bool is_byte(at::ScalarType dtype);
// False for a subclass or a wrapper, which may keep its elements elsewhere, or have none.
bool is_in_storage(const Tensor& tensor);

// That the operand's storage holds all its elements. It may have been resized, as FSDP does to free
// it. An op checks this for each tensor, before anything reads it.
void check_memory(const char* op, Named operand);
void check_present(const char* op, Named operand);
void check_float(const char* op, const char* name, at::ScalarType dtype);
void check_dense(const char* op, Named operand);
// All of the above.
void check_float_tensor(const char* op, Named operand);
void check_device(const char* op, Named operand, Named lead);
bool same_shape(c10::SymIntArrayRef a, c10::SymIntArrayRef b);
bool broadcasts_to(c10::SymIntArrayRef shape, c10::SymIntArrayRef full);
// That `operand` has the shape and device of `lead`.
void check_full(const char* op, Named operand, Named lead);
// That a broadcast operand of this shape can be laid along `dim` of `lead`, or be broadcast to it.
void check_broadcast_shape(const char* op, const char* name, c10::SymIntArrayRef shape, Named lead,
                           std::optional<int64_t> dim);
// That a backward may save the operand.
void check_savable(const char* op, Named operand);

// Refuses an inference tensor outside inference mode. A stock op would write to it, and then raise.
void check_mutable(const char* op, Named destination);
// That no two elements of a destination are at one address.
void check_distinct(const char* op, Named destination);
// The memory of a tensor that has elements.
Region region(const Tensor& tensor);
// Whether `read` is `written` when laid over it, along `dim` if that is given. Each element is then
// read before it is written.
bool is_exact_alias(const Tensor& read, const Tensor& written, int64_t dim);

// The operand on `device` if it is a 0-d CPU tensor, which goes with any device as in PyTorch.
// Otherwise the operand as it is.
Tensor moved_if_scalar(const char* op, Named operand, c10::Device device);

// A `dim` for an operand that broadcasts. Where every call passes one, an optional would cost time.
constexpr int64_t kNoDim = -1;

// The stride of a checked operand, with these sizes and strides, along one of the result's `rank`
// axes.
inline int64_t broadcast_stride(at::IntArrayRef sizes, at::IntArrayRef strides, int64_t dim,
                                int64_t rank, int64_t axis) {
  const int64_t count = sizes.size();
  int64_t own = dim == kNoDim ? axis - (rank - count) : dim == axis ? 0 : count;
  while (dim == axis && own < count && sizes[own] == 1) ++own;
  return own >= 0 && own < count && sizes[own] != 1 ? strides[own] : 0;
}

}  // namespace torchops
