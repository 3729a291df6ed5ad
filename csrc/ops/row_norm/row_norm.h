// The arguments of a layer norm or an RMS norm, and its fused forward and backward below autograd.
#pragma once

#include "runtime/checks.h"
#include "runtime/inspection.h"

namespace torchops {

// An absent tensor is undefined.
struct RowNormArguments {
  Tensor x, residual, weight, bias;
  int64_t axes = 1;     // the last ones of x, which make a row
  bool centers = true;  // whether it is a layer norm
  double eps = 0, offset = 0;

  void check(const char* op) const;
  // That a weight or a bias of this shape fits x.
  void check_parameter_shape(const char* op, const char* name, c10::SymIntArrayRef shape) const;

  // Of what is normalised: x, or its sum with the residual.
  at::ScalarType sum_type() const {
    return residual.defined() ? c10::promoteTypes(x.scalar_type(), residual.scalar_type())
                              : x.scalar_type();
  }
  Label label(bool adds) const {
    if (adds) return {centers ? "add_layer_norm" : "add_rms_norm", ""};
    return {centers ? "layer_norm" : "rms_norm", ""};
  }
};

// Returns the result, the statistics, and the sum if there is a residual. The last axis of the
// statistics has a row's rstd and, in a layer norm, its mean.
Tensors row_norm_forward(const RowNormArguments& norm, at::ScalarType dtype, bool keeps_layout,
                         bool has_backward);

// The gradients to compute, by their dtypes.
struct RowNormWanted {
  MaybeType x, residual, weight, bias;
  at::IntArrayRef bias_shape;
};

// Returns the gradients of x, the residual, the weight and the bias. `saved` has the weight, and
// as x what was normalised. `grad_sum` may be undefined.
Tensors row_norm_backward(const Tensor& grad, const Tensor& grad_sum, const RowNormArguments& saved,
                          bool adds, const Tensor& statistics, const RowNormWanted& wanted);

}  // namespace torchops
