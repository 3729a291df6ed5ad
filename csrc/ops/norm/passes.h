// The fused forward and backward of a batch or group norm, below autograd.
#pragma once

#include "ops/norm/norm.h"

namespace torchops {

struct NormResults {
  Tensor out;
  Tensor statistics;  // a row of means and a row of rstds, with a column for each set
  Tensor mask;
};

// The result has this dtype, and x's order of axes. A mask is written if `keeps_mask`.
NormResults norm_forward(const Norm& norm, at::ScalarType dtype, bool keeps_mask);

// The gradients to compute. The weight's and the bias's are asked for by their dtypes.
struct NormWanted {
  bool x;
  MaybeType weight, bias;
  bool z;  // which is the residual's
};

// Returns the gradients of x, the weight, the bias and z. `saved` has x, the weight and, if
// reads_z(), the bias. `kept` is what kept_for() names, and `order` is the forward's order of axes.
Tensors norm_backward(const Tensor& grad, const Norm& saved, const Tensor& statistics,
                      const Tensor& kept, at::IntArrayRef order, const NormWanted& wanted);

}  // namespace torchops
