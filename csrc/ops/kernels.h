// The helper ops, which run the fused loops and know nothing of autograd. They are reached through
// the dispatcher, so that dispatch modes see them.
#pragma once

#include "ops/activation.h"
#include "ops/terms.h"

namespace torchops {

// Returns the result, and its mask if asked.
std::pair<Tensor, Tensor> fused_forward(const Terms& terms, const Activation& act, bool mask);

// Writes the result over a writable x. If asked, returns the mask or, for a smooth function, the
// old x. This one is no op, and must not run under a dispatch mode: see Note [Writes under a mode].
Tensor fused_forward_(const Terms& terms, const Activation& act, bool keep);

// The gradients to compute, by their dtypes.
struct Wanted {
  std::optional<at::ScalarType> x, bias, residual;
  at::DimVector bias_shape;
};

// Returns the gradients of the terms. A smooth function needs `saved`; a two-valued one needs
// `mask`, or its output in saved.x. `order` is the forward's order of axes.
Terms fused_backward(const Tensor& grad, const Terms& saved, const Tensor& mask,
                     const Activation& act, at::IntArrayRef order, const Wanted& wanted);

}  // namespace torchops
