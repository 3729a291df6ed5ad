#include "ops/activation/op.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/custom_function.h>

#include "ops/activation/passes.h"
#include "runtime/collectives.h"
#include "runtime/launch.h"
#include "runtime/path.h"
#include "runtime/torch_private.h"
#include "runtime/versions.h"

namespace torchops {
namespace {

namespace autograd = torch::autograd;

// What a backward reads to find the derivative.
enum class Saved : int { kNothing, kMask, kOutput, kTerms };

// Whether a positive sum can be too small for the result's dtype, so that the output is 0 where the
// derivative is 1. bfloat16 reaches as low as a normal float32.
bool can_underflow(const Terms& terms, at::ScalarType result) {
  const auto differs = [&](const Tensor& term) {
    return term.defined() && term.scalar_type() != result;
  };
  if (result == at::kHalf) return differs(terms.bias) || differs(terms.other);
  return result != at::kDouble && terms.result_type() == at::kDouble;
}

// Whether the store can round a value onto a kink, or a kink to another value.
bool can_round(const Terms& terms, const BoundFunction& act, at::ScalarType result) {
  if (result == c10::promoteTypes(terms.result_type(), at::kFloat)) return false;
  const auto fits = [&](float value) {
    return value == (result == at::kHalf ? float(at::Half(value)) : float(at::BFloat16(value)));
  };
  return terms.bias.defined() || terms.other.defined() ||
         !std::all_of(act.values.begin(), act.values.end(), fits);
}

Saved choose_saved(const Terms& terms, const BoundFunction& act, Keep keep, at::ScalarType result) {
  if (derives_from_output(terms, act, keep)) return Saved::kOutput;
  if (needs_terms(terms, act)) return Saved::kTerms;
  if (act.info().form == Derivative::kConstant) return Saved::kNothing;
  const MaskFromOutput tells = keep == Keep::kOutput
                                   ? act.info().mask_from_output(act.values.data())
                                   : MaskFromOutput::kNever;
  const bool by_output =
      tells == MaskFromOutput::kUnlessRounded
          ? !can_round(terms, act, result)
          : tells == MaskFromOutput::kUnlessUnderflown && !can_underflow(terms, result);
  return by_output ? Saved::kOutput : Saved::kMask;
}

// What a backward knows of its forward, tensors aside.
struct Record {
  BoundFunction act;
  Saved saved;
  std::optional<int64_t> dim;
  bool gated;
  at::DimVector order;
  Wanted terms;  // the dtype of each term that is present

  // Two flat lists, as a context holds only IValues, and each costs an allocation.
  void store(autograd::AutogradContext& ctx) const {
    c10::List<int64_t> list;
    list.reserve(kFixed + Terms::kCount + order.size() + terms.bias_shape.size());
    for (const int64_t value : std::array<int64_t, kFixed>{
             act.function, int64_t(saved), dim.value_or(-1), gated, int64_t(order.size())}) {
      list.push_back(value);
    }
    for (const MaybeType type : terms.types) list.push_back(type ? int64_t(*type) : -1);
    for (const int64_t axis : order) list.push_back(axis);
    for (const int64_t size : terms.bias_shape) list.push_back(size);
    ctx.saved_data["record"] = std::move(list);
    if (!act.params().empty()) ctx.saved_data["params"] = act.params().vec();
  }

  static Record load(const autograd::AutogradContext& ctx) {
    const std::vector<int64_t> list = ctx.saved_data.at("record").toIntVector();
    const auto types = list.begin() + kFixed, order = types + Terms::kCount,
               shape = order + list[4];
    Record record{{int(list[0])},
                  Saved(list[1]),
                  list[2] < 0 ? std::nullopt : std::optional(list[2]),
                  list[3] != 0,
                  at::DimVector(order, shape),
                  {{}, at::DimVector(shape, list.end())}};
    for (int i = 0; i < Terms::kCount; ++i) {
      if (types[i] >= 0) record.terms.types[i] = at::ScalarType(types[i]);
    }
    for (size_t i = 0; i < record.act.params().size(); ++i) {
      record.act.values[i] = ctx.saved_data.at("params").toListRef()[i].toDouble();
    }
    return record;
  }

  static constexpr int kFixed = 5;
};

Terms backward_fused(const Tensor& grad, const Terms& saved, const Tensor& kept,
                     const Record& record, const Wanted& wanted) {
  // A gradient that already exists in the right dtype is not written again.
  const bool passes_through =
      record.saved == Saved::kNothing && record.act.slope(record.act.info().on) == 1;
  const MaybeType x = wanted.types[Terms::kX], other = wanted.types[Terms::kOther];
  const bool shared = !record.gated && other == x;
  Wanted missing = wanted;
  if (shared) missing.types[Terms::kOther].reset();
  for (const int i : {Terms::kX, Terms::kOther}) {
    if (passes_through && missing.types[i] == grad.scalar_type()) missing.types[i].reset();
  }

  Terms grads;
  if (missing.types != Wanted().types) {
    const bool follow_grad = record.saved == Saved::kNothing && grad.is_non_overlapping_and_dense();
    grads = fused_backward(grad, saved, kept, record.act,
                           follow_grad ? axis_order(grad) : record.order, missing);
  }
  if (x && !grads.x.defined()) grads.x = grad;
  if (other && !grads.other.defined()) grads.other = shared ? grads.x : grad;
  return grads;
}

// 1 where a mask's bit is set and -1 elsewhere.
Tensor signs_of(const Tensor& mask, const Tensor& like, at::IntArrayRef order) {
  const Tensor bits = mask.unsqueeze(1).bitwise_right_shift(at::arange(8, mask.options()));
  c10::SymDimVector strides(order.size());
  c10::SymInt dense = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    strides[*axis] = dense;
    dense *= like.sym_size(*axis);
  }
  const Tensor set = bits.bitwise_and(1).as_strided_symint(like.sym_sizes(), strides);
  return set.to(like.scalar_type()).mul(2).sub(1);
}

// The gradients of the reference formula. That of its argument, x + bias + residual, is given as
// x's.
Terms differentiate(const Tensor& grad, Terms terms, const BoundFunction& act,
                    const Wanted& wanted) {
  const bool create_graph = at::GradMode::is_enabled();
  const at::AutoGradMode grad_mode(true);
  const at::ScalarType compute = c10::promoteTypes(terms.result_type(), at::kFloat);
  Terms sum{terms.x.to(compute), std::exchange(terms.bias, {}),
            terms.gated ? Tensor() : std::exchange(terms.other, {})};
  sum.dim = terms.dim;
  terms.x = reference(sum, BoundFunction::find("torchops", Identity::name));

  std::vector<Tensor> leaves;
  std::vector<int> places;
  for (int i = 0; i < Terms::kCount; ++i) {
    if (!terms[i].defined() || (i != Terms::kX && !wanted.types[i])) continue;
    // The alias keeps apart terms that are one tensor, or that come from one another.
    terms[i] = terms[i].to(compute).alias();
    if (!terms[i].requires_grad()) terms[i] = terms[i].detach().set_requires_grad(true);
    leaves.push_back(terms[i]);
    places.push_back(i);
  }
  const std::vector<Tensor> found =
      gradients({reference(terms, act)}, leaves, {grad.to(compute)}, create_graph);
  Terms grads;
  for (size_t i = 0; i < found.size(); ++i) grads[places[i]] = found[i];
  return grads;
}

// In stock ops, so that the result can be differentiated, batched or traced in turn. The engine
// casts each gradient to its term's dtype.
Terms backward_by_reference(const Tensor& grad, const Terms& saved, const Tensor& kept,
                            const Record& record, const Wanted& wanted, autograd::Edge output) {
  const BoundFunction& act = record.act;
  Label label = label_of(saved, act);
  label.backward = true;
  report_reference(label);

  const at::ScalarType compute = c10::promoteTypes(grad.scalar_type(), at::kFloat);
  const double on = act.slope(act.info().on), off = act.slope(act.info().off);
  const auto sloped = [&] {
    return on == 1 ? grad : on == 0 ? at::zeros_like(grad) : grad.to(compute).mul(on);
  };
  Terms grads;
  if (record.saved == Saved::kNothing) {
    grads.x = sloped();
  } else if (record.saved == Saved::kMask) {
    // At these, relu or leaky_relu has the function's derivative, up to the factor `on`.
    const Tensor signs = signs_of(kept, grad, record.order);
    // The next derivative is zero, but as with stock ops it must find the inputs in the graph.
    if (at::GradMode::is_enabled() && output.is_valid()) {
      torch_private::set_gradient_edge(signs, std::move(output));
    }
    const BoundFunction like = off == 0 ? BoundFunction::find("torchops", Relu::name)
                                        : BoundFunction::find("torchops", LeakyRelu::name, off);
    grads = differentiate(sloped(), {signs}, like, {});
  } else if (kept.defined()) {
    grads.x = gradient_from_output(grad.to(compute), kept.to(compute), act);
  } else {
    grads = differentiate(grad, saved, act, wanted);
  }

  if (!record.gated) grads.other = grads.x;
  if (wanted.types[Terms::kBias]) {
    at::DimVector laid = wanted.bias_shape;
    if (record.dim) {
      laid.assign(grad.dim() - *record.dim, 1);
      laid[0] = c10::multiply_integers(wanted.bias_shape);
    }
    const Tensor terms = grads.x.to(c10::promoteTypes(grads.x.scalar_type(), compute));
    grads.bias = at::sum_to(terms, at::IntArrayRef(laid)).reshape(wanted.bias_shape);
  }
  for (int i = 0; i < Terms::kCount; ++i) {
    if (!wanted.types[i]) grads[i] = Tensor();
  }
  return grads;
}

}  // namespace

bool derives_from_output(const Terms& terms, const BoundFunction& act, Keep keep) {
  return can_use_output(terms, act) &&
         (act.info().from_output == FromOutput::kAlways || keep == Keep::kRoundedOutput);
}

// Not in the unnamed namespace: its name is what users see as a result's grad_fn.
struct BiasAct : autograd::Function<BiasAct> {
  static constexpr bool is_traceable = true;  // see Note [Compiled autograd]

  // The five tensors repeat `terms`, for autograd to see.
  static Tensor forward(autograd::AutogradContext* ctx, const Tensor& x, const MaybeTensor&,
                        const MaybeTensor&, const MaybeTensor&, const MaybeTensor&,
                        const Terms& terms, const BoundFunction& act, Keep keep, bool in_place) {
    const Saved saved =
        choose_saved(terms, act, keep, in_place ? x.scalar_type() : terms.result_type());
    const bool copies = saved == Saved::kTerms && (in_place || keep == Keep::kCopy);
    // With x's history, the copy lets the next order of derivative reach what x came from.
    const bool links = copies && x.requires_grad();
    autograd::Edge history = links ? torch_private::gradient_edge(x) : autograd::Edge();
    const bool keeps = copies || saved == Saved::kMask;
    Tensor out, kept;
    if (in_place) {
      kept = fused_forward_into(x, terms, act, /*accumulate=*/false, keeps);
      out = x.tensor_data();
    } else {
      std::tie(out, kept) = fused_forward(terms, act, keeps);
    }
    if (links) torch_private::set_gradient_edge(kept, std::move(history));

    if (saved == Saved::kMask) ctx->save_for_backward({kept});
    if (saved == Saved::kOutput) save_versioned(*ctx, {out});
    if (saved == Saved::kTerms) {
      autograd::variable_list held{copies ? kept : x, terms.bias, terms.other, terms.first,
                                   terms.second};
      while (!held.back().defined()) held.pop_back();
      save_versioned(*ctx, std::move(held));
    }
    Record record{act, saved, terms.dim, terms.gated, axis_order(out)};
    for (int i = 0; i < Terms::kCount; ++i) {
      if (terms[i].defined()) record.terms.types[i] = terms[i].scalar_type();
    }
    if (terms.bias.defined()) record.terms.bias_shape = terms.bias.sizes();
    record.store(*ctx);
    return out;
  }

  static autograd::variable_list backward(autograd::AutogradContext* ctx,
                                          const autograd::variable_list& incoming) {
    const Record record = Record::load(*ctx);
    Wanted wanted = record.terms;
    size_t edge = 0;  // only the terms that are present have one
    for (MaybeType& type : wanted.types) {
      if (type && !ctx->needs_input_grad(edge++)) type.reset();
    }

    autograd::variable_list held = ctx->get_saved_variables();
    check_versions(*ctx, held, "torchops");
    Terms saved{.dim = record.dim, .gated = record.gated};
    for (size_t i = 0; i < held.size(); ++i) saved[i] = std::move(held[i]);
    Tensor grad = incoming[0];
    await_collectives({&grad});
    const bool fused =
        !at::GradMode::is_enabled() &&
        !needs_reference({&grad, &saved.x, &saved.bias, &saved.other, &saved.first, &saved.second});
    // A two-valued function's output can stand for x. A mask or a smooth function's cannot.
    const bool stands_for_x =
        record.saved == Saved::kTerms ||
        (record.saved == Saved::kOutput && record.act.info().form == Derivative::kTwoValued);
    const Tensor kept = stands_for_x ? Tensor() : std::exchange(saved.x, Tensor());

    const Terms grads =
        fused ? backward_fused(grad, saved, kept, record, wanted)
              : backward_by_reference(grad, saved, kept, record, wanted, output_edge(ctx));
    return {grads.x, grads.bias, grads.other, grads.first, grads.second, {}, {}, {}, {}};
  }

  // The edge to the node that owns `ctx`; none if someone other than the engine has called it.
  static autograd::Edge output_edge(const autograd::AutogradContext* ctx) {
    const auto node = torch_private::running_node<BiasAct>(ctx);
    return node ? autograd::Edge(node, 0) : autograd::Edge();
  }
};

Tensor record_bias_act(const Terms& terms, const BoundFunction& act, Keep keep, bool in_place) {
  return BiasAct::apply(terms.x, optional(terms.bias), optional(terms.other), optional(terms.first),
                        optional(terms.second), terms, act, keep, in_place);
}

}  // namespace torchops
