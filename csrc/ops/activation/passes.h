// The fused forward and backward of a function of the catalogue, below autograd.
#pragma once

#include "ops/activation/terms.h"
#include "runtime/inspection.h"

namespace torchops {

// The call's name in `explain`: the simplest of the public ops that can make it.
Label label_of(const Terms& terms, const BoundFunction& act);

// Whether a backward cannot work from a mask, or from nothing.
inline bool needs_terms(const Terms& terms, const BoundFunction& act) {
  return act.info().form == Derivative::kSmooth || terms.gated || terms.has_params();
}

// Whether a backward can find a smooth function's derivative from its output alone.
inline bool can_use_output(const Terms& terms, const BoundFunction& act) {
  return act.info().from_output != FromOutput::kNever && !terms.gated && !terms.has_params();
}

// Whether it then always does: see Note [Derivatives from the output].
inline bool always_uses_output(const Terms& terms, const BoundFunction& act) {
  return can_use_output(terms, act) && act.info().from_output == FromOutput::kAlways;
}

// Returns the result, which is added to `onto` and written to `out` if those are defined. With
// `keep`, it also returns a mask for the backward or, where needs_terms(), a copy of x.
std::pair<Tensor, Tensor> forward_pass(const Terms& terms, const BoundFunction& act,
                                       const Tensor& out, const Tensor& onto, bool keep);

// The dtype of each gradient to compute, in the order of Terms.
using GradientTypes = std::array<MaybeType, Terms::kCount>;

// Returns the gradients of the terms. Without saved.x, the derivative is constant or comes from
// `kept`: a two-valued function's mask, or a smooth one's output. `order` is the forward's order of
// axes.
Tensors backward_pass(const Tensor& grad, const Terms& saved, const Tensor& kept,
                      const BoundFunction& act, at::IntArrayRef order, at::IntArrayRef bias_shape,
                      const GradientTypes& types);

}  // namespace torchops
