// The fused forward and backward of a function of the catalogue, below autograd.
#pragma once

#include "ops/activation/terms.h"
#include "runtime/inspection.h"

namespace torchops {

// By the simplest of activation, bias_act and gated that makes this call.
Label label_of(const Terms& terms, const BoundFunction& act);

// Whether a backward cannot work from a mask, or from nothing.
inline bool needs_terms(const Terms& terms, const BoundFunction& act) {
  return act.info().form == Derivative::kSmooth || terms.gated || terms.has_params();
}

// Whether a backward can find a smooth function's derivative from its output alone.
inline bool can_use_output(const Terms& terms, const BoundFunction& act) {
  return act.info().from_output != FromOutput::kNever && !terms.gated && !terms.has_params();
}

// Returns the result, added to `onto` if that is defined, and, if asked, what a backward keeps: the
// mask or, where needs_terms(), a copy of x.
std::pair<Tensor, Tensor> fused_forward(const Terms& terms, const BoundFunction& act, bool keep,
                                        const Tensor& onto = {});

// Writes the result to a checked `out`, which may be x. Returns what is kept, as above. This one is
// no op: see Note [Writes under a mode].
Tensor fused_forward_into(const Tensor& out, const Terms& terms, const BoundFunction& act,
                          bool accumulate, bool keep = false);

// The gradients to compute, by their dtypes, in the order of Terms.
struct Wanted {
  std::array<MaybeType, Terms::kCount> types;
  at::DimVector bias_shape;
};

// Returns the gradients of the terms. Without saved.x, the derivative is constant or comes from
// `kept`: a two-valued function's mask, or a smooth one's output. `order` is the forward's order of
// axes.
Terms fused_backward(const Tensor& grad, const Terms& saved, const Tensor& kept,
                     const BoundFunction& act, at::IntArrayRef order, const Wanted& wanted);

}  // namespace torchops
