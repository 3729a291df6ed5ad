// The fused forward and backward of an operation on two operands, below autograd.
#pragma once

#include "runtime/checks.h"
#include "runtime/inspection.h"
#include "runtime/lookup.h"

namespace torchops {

struct Pair {
  Tensor x, y;
  double number;  // stands for y where that is undefined
  int operation;

  const OperationInfo& info() const { return kOperationInfo[operation]; }
  Label label(bool backward = false) const {
    return info().name == "_fill" ? Label{"fill_", "", backward}
                                  : Label{"binary", info().name, backward};
  }
  at::ScalarType result_type() const;

  // Checks dtypes and devices, and returns the shape that x and y broadcast to.
  c10::SymDimVector check(const char* op) const;
};

// Returns the result, added to `onto` if that is defined.
Tensor fused_binary(const Pair& pair, const Tensor& onto = {});

// Writes it to a checked `out`. This one is no op: see Note [Writes under a mode].
void fused_binary_into(const Tensor& out, const Pair& pair, bool accumulate);

// A gradient to compute, if it has a dtype.
struct Gradient {
  MaybeType dtype;
  at::IntArrayRef shape;
};

// An operand that neither gradient reads may be undefined in `saved`.
std::pair<Tensor, Tensor> fused_binary_backward(const Tensor& grad, const Pair& saved, Gradient x,
                                                Gradient y);

}  // namespace torchops
