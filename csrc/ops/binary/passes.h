// The fused forward and backward of an operation on two operands, below autograd.
#pragma once

#include "ops/binary/programs.h"
#include "runtime/checks.h"
#include "runtime/inspection.h"

namespace torchops {

struct Pair {
  Tensor x, y;
  double number;  // stands for y where that is undefined
  int operation;  // its number in programs.h

  // `op` is named in errors. A helper op may ask for an operation that is not for users.
  static int find(const char* op, std::string_view name, bool for_users = false);
  std::string_view name() const;
  Label label() const { return operation == kFill ? Label{"fill_", ""} : Label{"binary", name()}; }
  at::ScalarType result_type() const;
  // The operands that these gradients read, as a sum of Reads.
  int reads(bool by_x, bool by_y) const;

  // Checks dtypes and devices, and returns the shape that x and y broadcast to.
  c10::SymDimVector check(const char* op) const;
};

// Returns the result, which is added to `onto` and written to `out` if those are defined.
Tensor forward_pass(const Pair& pair, c10::SymIntArrayRef shape, const Tensor& out,
                    const Tensor& onto);

// A gradient to compute, if it has a dtype.
struct Gradient {
  MaybeType dtype;
  at::IntArrayRef shape;
};

// An operand that neither gradient reads may be undefined in `saved`.
Tensors backward_pass(const Tensor& grad, const Pair& saved, Gradient x, Gradient y);

}  // namespace torchops
