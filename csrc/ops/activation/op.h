// A call of relu, add_bias, activation, bias_act or gated: one function of the catalogue, and what
// is added to its argument or multiplies its value.
#pragma once

#include <ATen/ExpandUtils.h>
#include <ATen/ops/zeros_like.h>

#include "ops/activation/passes.h"
#include "runtime/autograd.h"
#include "runtime/launch.h"
#include "runtime/mask.h"
#include "runtime/registration.h"

namespace torchops {

// What a call asks its backward to save. The last two are for drop-ins, which must allow the writes
// that PyTorch's functions allow.
enum class Keep {
  kMask,
  kOutput,         // only where the derivative stays exact
  kRoundedOutput,  // also for a smooth function, as PyTorch's in-place elu does
  kCopy,           // of x, since PyTorch's tanhshrink saves neither x nor its output
};

// Whether a positive sum can be too small for the result's dtype, so that the output is 0 where the
// derivative is 1. bfloat16 reaches as low as a normal float32.
inline bool can_underflow(const Terms& terms, at::ScalarType result) {
  const auto differs = [&](const Tensor& term) {
    return term.defined() && term.scalar_type() != result;
  };
  if (result == at::kHalf) return differs(terms.bias) || differs(terms.other);
  return result != at::kDouble && terms.result_type() == at::kDouble;
}

// Whether the store can round a value onto a kink, or a kink to another value.
inline bool can_round(const Terms& terms, const BoundFunction& act, at::ScalarType result) {
  if (result == c10::promoteTypes(terms.result_type(), at::kFloat)) return false;
  const auto fits = [&](float value) {
    return value == (result == at::kHalf ? float(at::Half(value)) : float(at::BFloat16(value)));
  };
  return terms.bias.defined() || terms.other.defined() ||
         !std::all_of(act.values.begin(), act.values.end(), fits);
}

// `function` is a key of FUNCTIONS in torchops/_ops/stock_functions.py.
inline Tensor call_reference(const Terms& terms, std::string_view function,
                             c10::ArrayRef<double> params, const Tensor& onto = {}) {
  return call_python("torchops::_reference", terms.x, optional(terms.bias), optional(terms.other),
                     optional(terms.first), optional(terms.second), terms.dim, terms.gated,
                     function, params.vec(), optional(onto))
      .toTensor();
}

class BiasAct final : public Differentiable<BiasAct> {
 public:
  BiasAct() = default;
  // The terms must have been checked. With `stock`, the call is left to PyTorch's own ops.
  BiasAct(const char* op, Terms terms, const BoundFunction& act, Keep keep, bool stock = false)
      : terms_(std::move(terms)), act_(act), keep_(keep) {
    name = op;
    has_kernels = !stock;
    differentiable = is_float(terms_.x.scalar_type()) ? kEvery : 0;
    recorded_shapes = only(Terms::kBias);
  }

 private:
  // What the backward reads to find the derivative.
  enum class Saved { kNothing, kMask, kOutput, kTerms };

  Inputs inputs() override {
    const int64_t dim = terms_.dim.value_or(kNoDim);
    const auto names = terms_.names(act_);
    return {{names[0], &terms_.x},
            {names[1], &terms_.bias, dim},
            {names[2], &terms_.other},
            {names[3], &terms_.first, dim},
            {names[4], &terms_.second, dim}};
  }

  Label label() const override { return label_of(terms_, act_); }

  at::ScalarType result_type() override { return terms_.result_type(); }

  void fields(Record& record) override {
    record(act_.function, act_.values[0], act_.values[1], terms_.dim, terms_.gated, saved_, order_);
  }

  // What is saved.

  // Whether the backward follows Note [Derivatives from the output].
  bool derives_from_output() const {
    return (keep_ == Keep::kRoundedOutput ? can_use_output : always_uses_output)(terms_, act_);
  }

  Set saved_inputs() const override {
    return needs_terms(terms_, act_) && !derives_from_output() ? kEvery : 0;
  }

  Saved choose_saved(at::ScalarType result) const {
    if (derives_from_output()) return Saved::kOutput;
    if (needs_terms(terms_, act_)) return Saved::kTerms;
    if (act_.info().form == Derivative::kConstant) return Saved::kNothing;
    if (keep_ != Keep::kOutput) return Saved::kMask;
    const MaskFromOutput when = act_.info().mask_from_output(act_.values.data());
    const bool by_output =
        when == MaskFromOutput::kUnlessRounded
            ? !can_round(terms_, act_, result)
            : when == MaskFromOutput::kUnlessUnderflown && !can_underflow(terms_, result);
    return by_output ? Saved::kOutput : Saved::kMask;
  }

  // The forward.

  Tensors reference(const Tensor& onto) override {
    return {call_reference(terms_, act_.info().name, act_.params(), onto)};
  }

  Tensors fused_forward(const Tensor& out, const Tensor& onto) override {
    if (wanted) saved_ = choose_saved(out.defined() ? out.scalar_type() : terms_.result_type());
    const bool copies = saved_ == Saved::kTerms && (out.defined() || keep_ == Keep::kCopy);
    auto [result, kept] = forward_pass(terms_, act_, out, onto, copies || saved_ == Saved::kMask);
    if (copies) {
      // With x's history, the copy lets the next order of derivative reach what x came from.
      if (has(wanted, Terms::kX)) {
        torch_private::set_gradient_edge(kept, torch_private::gradient_edge(terms_.x));
      }
      terms_.x = kept;
    }
    if (saved_ == Saved::kMask) extras.push_back(std::move(kept));
    if (saved_ == Saved::kOutput) extras.push_back(result);
    if (wanted) order_ = axis_order(result);
    return {std::move(result)};
  }

  // The output that the backward saves must be the one that x gets. So if a residual would make it
  // wider, the sum is first rounded to x's dtype.
  Tensor copy_result_to(const Tensor& x) override {
    if (derives_from_output() && terms_.result_type() != x.scalar_type()) {
      BiasAct sum(name, terms_, BoundFunction::find(name, Identity::name), keep_);
      terms_ = {sum.run()[0].to(x.scalar_type())};
      start();
    }
    return Op::copy_result_to(x);
  }

  // The backward.

  Tensors fused_backward(at::TensorList grads) override {
    const Tensor& grad = grads[0];
    // A two-valued function's output can stand for x. A mask or a smooth function's output cannot.
    const bool stands_for_x =
        saved_ == Saved::kOutput && act_.info().form == Derivative::kTwoValued;
    Tensor kept;
    if (!extras.empty()) (stands_for_x ? terms_.x : kept) = std::move(extras[0]);

    // A gradient that already exists in the right dtype is not written again.
    GradientTypes types;
    for (int i = 0; i < Terms::kCount; ++i) types[i] = gradient_type(i);
    const bool shared = !terms_.gated && types[Terms::kOther] == types[Terms::kX];
    if (shared) types[Terms::kOther].reset();
    const bool passes_through = saved_ == Saved::kNothing && act_.slope(act_.info().on) == 1;
    for (const int i : {Terms::kX, Terms::kOther}) {
      if (passes_through && types[i] == grad.scalar_type()) types[i].reset();
    }

    if (saved_ == Saved::kNothing && grad.is_non_overlapping_and_dense()) order_ = axis_order(grad);
    Tensors found = types == GradientTypes() ? Tensors(Terms::kCount)
                                             : backward_pass(grad, terms_, kept, act_, order_,
                                                             shapes[Terms::kBias], types);
    for (const int i : {Terms::kX, Terms::kOther}) {
      if (has(wanted, i) && !found[i].defined())
        found[i] = i != Terms::kX && shared ? found[Terms::kX] : grad;
    }
    return found;
  }

  Tensors reference_backward(at::TensorList grads) override {
    // With x as a leaf, each gradient has a graph, even one that depends on x alone, as prelu's
    // weight's does. It can then be differentiated again, as a stock op's can.
    if (saved_ == Saved::kTerms) return differentiate_reference(grads, wanted | only(Terms::kX));
    const std::optional<int64_t> dim = terms_.dim;
    const Tensor grad = gradient_of_argument(grads[0]);
    Tensors found(Terms::kCount, grad);
    if (has(wanted, Terms::kBias)) {
      const at::DimVector& shape = shapes[Terms::kBias];
      at::DimVector laid = shape;
      if (dim) {
        laid.assign(grad.dim() - *dim, 1);
        laid[0] = c10::multiply_integers(shape);
      }
      const Tensor wide = grad.to(c10::promoteTypes(grad.scalar_type(), at::kFloat));
      found[Terms::kBias] = at::sum_to(wide, at::IntArrayRef(laid)).reshape(shape);
    }
    return found;
  }

  // In stock ops, the gradient of the function's argument, for a backward that has saved no terms.
  Tensor gradient_of_argument(const Tensor& grad) {
    const at::ScalarType compute = c10::promoteTypes(grad.scalar_type(), at::kFloat);
    if (saved_ == Saved::kOutput && act_.info().form == Derivative::kSmooth) {
      return call_reference({.x = extras[0].to(compute), .other = grad.to(compute), .gated = true},
                            c10::str("_", act_.info().name, "_derivative_from_output"),
                            act_.params());
    }
    if (saved_ == Saved::kOutput) {
      terms_ = {extras[0]};
      return differentiate_reference({grad}, only(Terms::kX))[Terms::kX];
    }

    const double on = act_.slope(act_.info().on), off = act_.slope(act_.info().off);
    const Tensor sloped = on == 1   ? grad
                          : on == 0 ? at::zeros_like(grad)
                                    : grad.to(compute).mul(on);
    if (saved_ == Saved::kNothing) return sloped;
    // At the mask's signs, relu or leaky_relu has the function's derivative, up to the factor `on`.
    terms_ = {signs_of(extras[0], grad, order_)};
    act_ = off == 0 ? BoundFunction::find(name, Relu::name)
                    : BoundFunction::find(name, LeakyRelu::name, off);
    // The next derivative is zero, but as with stock ops it must find the inputs in the graph.
    if (const auto node = running_node(); node && at::GradMode::is_enabled()) {
      torch_private::set_gradient_edge(terms_.x, {node, 0});
    }
    return differentiate_reference({sloped}, only(Terms::kX))[Terms::kX];
  }

  Terms terms_;
  BoundFunction act_{};
  Keep keep_ = Keep::kMask;
  Saved saved_ = Saved::kNothing;
  at::DimVector order_;  // of the result's axes, and so of a mask's bits
};

}  // namespace torchops
