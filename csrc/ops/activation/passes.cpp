#include "ops/activation/passes.h"

#include "ops/activation/choose.h"
#include "runtime/allocation.h"
#include "runtime/launch.h"
#include "runtime/mask.h"
#include "runtime/registration.h"

namespace torchops {
namespace {

// The terms that take the slots of the bias and of the residual.
struct Addends {
  const Tensor &bias, &other;
};

// A bias that is not broadcast at all, as beside a single row, can take a residual's place. It then
// streams as x does, and its gradient needs no sum.
Addends addends_of(const Terms& terms, std::optional<int64_t> dim, const Tensor& like) {
  const Tensor &bias = terms.bias, &other = terms.other;
  const bool streams = bias.defined() && !other.defined() && bias.numel() == like.numel() &&
                       bias.dtype() == like.dtype() &&
                       (!dim || (*dim == like.dim() - 1 && bias.dim() == 1));
  return streams ? Addends{other, bias} : Addends{bias, other};
}

// For unpacked terms. `other` is the term in the residual's slot.
Join join_of(const Terms& terms, const Tensor& other) {
  return terms.gated ? Join::kGate : other.defined() ? Join::kResidual : Join::kNone;
}

const ProgramInfo& backward_program(const Terms& terms, Join join, const BoundFunction& act,
                                    bool has_x) {
  return has_x ? choose_program<Backward>(act.function, join, terms.has_params())
               : choose_backward_without_terms(act.function);
}

std::array<double, 4> params_for(const Terms& terms, const BoundFunction& act) {
  std::array<double, 4> params{act.values[0], act.values[1]};
  params[kWhichFunction] = act.function;
  params[kIsGated] = terms.gated;
  return params;
}

// The loops read three of the integer types. A broadcast operand of another is converted first.
Tensor readable(const Tensor& operand) {
  if (!operand.defined()) return operand;
  const at::ScalarType dtype = operand.scalar_type();
  return is_float(dtype) || is_byte(dtype) || dtype == at::kInt ? operand : operand.to(at::kFloat);
}

std::pair<Tensor, Tensor> launch_forward(const Terms& terms, const BoundFunction& act, Tensor out,
                                         const Tensor& onto, bool keep) {
  if (terms.is_packed()) return launch_forward(terms.unpacked(), act, out, onto, keep);
  const bool copies = needs_terms(terms, act);
  if (!out.defined()) out = unfilled_like(terms.x, terms.result_type());
  Tensor kept;
  if (keep) kept = copies ? unfilled_like(terms.x, terms.x.scalar_type()) : empty_mask(terms.x);
  if (!has_work(out)) return {out, kept};

  const auto [bias, other] = addends_of(terms, terms.dim, out);
  const bool is_general = onto.defined() || is_byte(terms.x.scalar_type());
  const Join join = is_general ? Join::kAny : join_of(terms, other);
  Launch launch(label_of(terms, act),
                choose_program<Forward>(act.function, join, terms.has_params()),
                params_for(terms, act), out);
  const bool has_x = copies && !always_uses_output(terms, act);
  if (!is_general) launch.expect(backward_program(terms, join, act, has_x));
  const int64_t dim = terms.dim.value_or(kNoDim);
  using S = ForwardSlots;
  launch.with(S::kX, terms.x)
      .with(S::kBias, readable(bias), dim)
      .with(S::kOther, other)
      .with(S::kFirst, readable(terms.first), dim, act.values[0])
      .with(S::kSecond, readable(terms.second), dim, act.values[1])
      .with(S::kOnto, onto)
      .with(S::kOut, out)
      .with(S::kCopy, copies ? kept : Tensor())
      .with(S::kMask, copies ? Tensor() : kept)
      .run();
  return {std::move(out), std::move(kept)};
}

BoundFunction find_checked(const char* op, std::string_view name, at::ArrayRef<double> params,
                           const Terms& terms) {
  TORCH_CHECK(!terms.gated || (!terms.bias.defined() && !terms.dim), op,
              ": a gate has no bias and no dim");
  return BoundFunction::find(op, name, params, {terms.first.defined(), terms.second.defined()});
}

std::tuple<Tensor, MaybeTensor> forward_op(const Tensor& x, const MaybeTensor& bias,
                                           const MaybeTensor& other, const MaybeTensor& first,
                                           const MaybeTensor& second, std::optional<int64_t> dim,
                                           bool gated, std::string_view name,
                                           at::ArrayRef<double> params, const MaybeTensor& onto,
                                           bool keep) {
  const char* op = "torchops._bias_act";
  Terms terms = Terms::of(x, bias, other, first, second, dim, gated);
  const BoundFunction act = find_checked(op, name, params, terms);
  terms.check(op, act);
  if (terms.is_packed()) terms = terms.unpacked();
  const bool can_keep = needs_terms(terms, act) ? !gated && is_float(x.scalar_type())
                                                : act.info().form == Derivative::kTwoValued;
  TORCH_CHECK(!keep || can_keep, op, ": this call of ", name, " has no mask or copy to keep");
  if (onto) {
    check_memory(op, {"onto", *onto});
    check_full(op, {"onto", *onto}, {"x", terms.x});
    TORCH_CHECK(onto->scalar_type() == terms.result_type(), op,
                ": onto must be of the result's dtype");
  }
  auto [out, kept] = launch_forward(terms, act, {}, onto.value_or(Tensor()), keep);
  return {std::move(out), optional(kept)};
}

// Checks what a backward is given: a saved-tensor hook, or an assignment to .data, can make it
// anything.
void check_saved(const char* op, const Tensor& grad, Terms& saved, const Tensor& kept,
                 const BoundFunction& act) {
  check_float_tensor(op, {"grad", grad});
  saved.check_memory(op, act);
  const bool has_x = saved.x.defined();
  const bool by_mask = act.info().form == Derivative::kTwoValued && !needs_terms(saved, act);
  const bool by_output = can_use_output(saved, act);
  TORCH_CHECK(has_x || (by_mask || by_output ? kept.defined() : !needs_terms(saved, act)), op, ": ",
              act.info().name, " needs x", by_mask ? " or a mask" : "",
              by_output ? " or its output" : "");
  if (kept.defined() && by_output) {
    check_float_tensor(op, {"the output", kept});
    check_full(op, {"the output", kept}, {"grad", grad});
  } else if (kept.defined()) {
    check_mask(op, kept, grad);
  }
  if (!has_x) saved.x = grad;
  saved.check_metadata(op, act);
  check_float(op, "x", saved.x.scalar_type());
  check_full(op, {"x", saved.is_packed() ? saved.unpacked().x : saved.x}, {"grad", grad});
  if (!has_x) saved.x = Tensor();
}

void launch_backward(const Tensor& grad, const Terms& saved, const Tensor& kept,
                     const BoundFunction& act, at::IntArrayRef order, const Terms& grads) {
  const Label label = label_of(grads.bias.defined() ? grads : saved, act).of_backward();
  const bool has_x = saved.x.defined();
  const auto [bias, other] = addends_of(saved, saved.dim, grad);
  const auto [grad_bias, grad_other] = addends_of(grads, saved.dim, grad);
  const int64_t dim = saved.dim.value_or(kNoDim);
  using S = BackwardSlots;
  Launch(label, backward_program(saved, join_of(saved, other), act, has_x), params_for(saved, act),
         grad, order)
      .with(S::kGrad, grad)
      .with(S::kX, !has_x && can_use_output(saved, act) ? kept : saved.x)
      .with(S::kBias, bias, dim)
      .with(S::kOther, other)
      .with(S::kFirst, saved.first, dim, act.values[0])
      .with(S::kSecond, saved.second, dim, act.values[1])
      .with(S::kMask, kept)
      .with(S::kGradX, grads.x)
      .with(S::kGradOther, grad_other)
      .with(S::kGradBias, grad_bias, dim)
      .with(S::kGradFirst, grads.first, dim)
      .with(S::kGradSecond, grads.second, dim)
      .run();
}

std::tuple<MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor> backward_op(
    const Tensor& grad, const MaybeTensor& x, const MaybeTensor& bias, const MaybeTensor& other,
    const MaybeTensor& first, const MaybeTensor& second, std::optional<int64_t> dim, bool gated,
    std::string_view name, at::ArrayRef<double> params, const MaybeTensor& maybe_kept,
    at::IntArrayRef order, c10::SymIntArrayRef bias_shape, MaybeType x_type, MaybeType bias_type,
    MaybeType other_type, MaybeType first_type, MaybeType second_type) {
  const char* op = "torchops._bias_act_backward";
  Terms saved = Terms::of(x.value_or(Tensor()), bias, other, first, second, dim, gated);
  const Tensor kept = maybe_kept.value_or(Tensor());
  const BoundFunction act = find_checked(op, name, params, saved);
  const GradientTypes types{x_type, bias_type, other_type, first_type, second_type};
  check_saved(op, grad, saved, kept, act);
  check_order(op, order, grad.dim());
  TORCH_CHECK(!(saved.gated && bias_type) && !(saved.is_packed() && other_type) &&
                  (saved.first.defined() || !first_type) &&
                  (saved.second.defined() || !second_type),
              op, ": a gradient is asked for a term that is absent");
  if (bias_type) check_broadcast_shape(op, "bias", bias_shape, {"x", grad}, saved.dim);

  Terms grads{.gated = saved.gated};
  for (int i = 0; i < Terms::kCount; ++i) {
    if (!types[i]) continue;
    check_float(op, "a gradient", *types[i]);
    const at::TensorOptions options = grad.options().dtype(*types[i]);
    if (Terms::is_broadcast(i)) {
      grads[i] = unfilled(i == Terms::kBias ? bias_shape : saved[i].sym_sizes(), options);
      if (!has_work(grad)) grads[i].zero_();
    } else {
      grads[i] = unfilled((saved.is_packed() ? saved.x : grad).sym_sizes(), order, options);
    }
  }

  if (has_work(grad) && saved.is_packed()) {
    launch_backward(grad, saved.unpacked(), kept, act, order, x_type ? grads.unpacked() : grads);
  } else if (has_work(grad)) {
    launch_backward(grad, saved, kept, act, order, grads);
  }
  return {optional(std::move(grads.x)), optional(std::move(grads.bias)),
          optional(std::move(grads.other)), optional(std::move(grads.first)),
          optional(std::move(grads.second))};
}

}  // namespace

Label label_of(const Terms& terms, const BoundFunction& act) {
  if (act.info().name == Identity::name && terms.bias.defined() && !terms.other.defined()) {
    return {"add_bias", ""};
  }
  const bool adds = terms.bias.defined() || terms.other.defined();
  return {terms.gated ? "gated" : adds ? "bias_act" : "activation", act.info().name};
}

std::pair<Tensor, Tensor> forward_pass(const Terms& terms, const BoundFunction& act,
                                       const Tensor& out, const Tensor& onto, bool keep) {
  // The helper op would check the terms again, which shows in the time of a small call.
  if (out.defined() || is_unobserved()) {
    const at::AutoDispatchBelowADInplaceOrView guard;
    return launch_forward(terms, act, out, onto, keep);
  }
  auto [result, kept] = call_helper<forward_op>(
      "torchops::_bias_act", terms.x, optional(terms.bias), optional(terms.other),
      optional(terms.first), optional(terms.second), terms.dim, terms.gated, act.info().name,
      act.params(), optional(onto), keep);
  return {std::move(result), kept.value_or(Tensor())};
}

Tensors backward_pass(const Tensor& grad, const Terms& saved, const Tensor& kept,
                      const BoundFunction& act, at::IntArrayRef order, at::IntArrayRef bias_shape,
                      const GradientTypes& types) {
  return tensors_in(call_helper<backward_op>(
      "torchops::_bias_act_backward", grad, optional(saved.x), optional(saved.bias),
      optional(saved.other), optional(saved.first), optional(saved.second), saved.dim, saved.gated,
      act.info().name, act.params(), optional(kept), order,
      c10::fromIntArrayRefKnownNonNegative(bias_shape), types[0], types[1], types[2], types[3],
      types[4]));
}

TORCH_LIBRARY_FRAGMENT(torchops, m) {
  const std::string terms =
      "Tensor? bias, Tensor? other, Tensor? first, Tensor? second, int? dim, bool gated, str act,"
      " float[] params";
  define_helper<forward_op>(
      m, "_bias_act(Tensor x, " + terms + ", Tensor? onto, bool keep) -> (Tensor, Tensor?)");
  define_helper<backward_op>(
      m, "_bias_act_backward(Tensor grad, Tensor? x, " + terms +
             ", Tensor? kept, int[] order, SymInt[] bias_shape, ScalarType? x_dtype,"
             " ScalarType? bias_dtype, ScalarType? other_dtype, ScalarType? first_dtype,"
             " ScalarType? second_dtype) -> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)");
}

}  // namespace torchops
