#include "ops/autograd.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/arange.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/functions/tensor.h>

#include "ops/kernels.h"
#include "ops/launch.h"
#include "ops/reference.h"

namespace torchops {
namespace {

namespace autograd = torch::autograd;

// Whether a positive sum can be too small for the result's dtype, so that the output is 0 where the
// derivative is 1. bfloat16 reaches as low as a normal float32.
bool can_underflow(const Terms& terms, at::ScalarType result) {
  const auto differs = [&](const Tensor& term) {
    return term.defined() && term.scalar_type() != result;
  };
  if (result == at::kHalf) return differs(terms.bias) || differs(terms.residual);
  return result != at::kDouble && terms.result_type() == at::kDouble;
}

Saved choose_saved(const Terms& terms, const Activation& act, Keep keep, at::ScalarType result) {
  if (act.info().form == Derivative::kOne) return Saved::kNothing;
  if (act.info().form == Derivative::kSmooth) return Saved::kInputs;
  const bool by_output = keep == Keep::kOutput && act.info().output_tells(act.values.data()) &&
                         !can_underflow(terms, result);
  return by_output ? Saved::kOutput : Saved::kMask;
}

// What a backward knows of its forward, tensors aside.
struct Record {
  Activation act;
  Saved saved;
  std::optional<int64_t> dim;
  at::DimVector order;
  Wanted terms;  // the dtype of each term that is present

  // Two flat lists, as a context holds only IValues, and each costs an allocation.
  void store(autograd::AutogradContext& ctx) const {
    const auto code = [](std::optional<at::ScalarType> type) { return type ? int64_t(*type) : -1; };
    c10::List<int64_t> list;
    list.reserve(kFixed + order.size() + terms.bias_shape.size());
    for (const int64_t value : std::initializer_list<int64_t>{
             act.function, int64_t(saved), dim.value_or(-1), code(terms.x), code(terms.bias),
             code(terms.residual), int64_t(order.size())}) {
      list.push_back(value);
    }
    for (const int64_t axis : order) list.push_back(axis);
    for (const int64_t size : terms.bias_shape) list.push_back(size);
    ctx.saved_data["record"] = std::move(list);
    if (!act.params().empty()) ctx.saved_data["params"] = act.params().vec();
  }

  static Record load(const autograd::AutogradContext& ctx) {
    const std::vector<int64_t> list = ctx.saved_data.at("record").toIntVector();
    const auto type = [](int64_t code) {
      return code < 0 ? std::nullopt : std::optional(at::ScalarType(code));
    };
    const auto order = list.begin() + kFixed, shape = order + list[6];
    Record record{{int(list[0])},
                  Saved(list[1]),
                  list[2] < 0 ? std::nullopt : std::optional(list[2]),
                  at::DimVector(order, shape),
                  {type(list[3]), type(list[4]), type(list[5]), at::DimVector(shape, list.end())}};
    for (size_t i = 0; i < record.act.params().size(); ++i) {
      record.act.values[i] = ctx.saved_data.at("params").toListRef()[i].toDouble();
    }
    return record;
  }

  static constexpr int kFixed = 7;
};

Terms backward_fused(const Tensor& grad, const Terms& saved, const Tensor& mask,
                     const Record& record, const Wanted& wanted) {
  // A gradient that already exists in the right dtype is not written again.
  const bool passes_through = record.saved == Saved::kNothing;
  Wanted missing = wanted;
  if (wanted.residual == wanted.x) missing.residual.reset();
  for (auto* type : {&missing.x, &missing.residual}) {
    if (passes_through && *type == grad.scalar_type()) type->reset();
  }

  Terms grads;
  if (missing.x || missing.bias || missing.residual) {
    const bool follow_grad = passes_through && grad.is_non_overlapping_and_dense();
    grads = fused_backward(grad, saved, mask, record.act,
                           follow_grad ? axis_order(grad) : record.order, missing);
  }
  if (wanted.x && !missing.x) grads.x = grad;
  if (wanted.residual && !missing.residual) {
    grads.residual = wanted.residual == wanted.x ? grads.x : grad;
  }
  return grads;
}

// 1 where a mask's bit is set and -1 elsewhere: arguments with the same derivative as the real
// ones.
Tensor signs_of(const Tensor& mask, const Tensor& like, at::IntArrayRef order) {
  const Tensor bits = mask.unsqueeze(1).bitwise_right_shift(at::arange(8, mask.options()));
  at::DimVector strides(order.size());
  int64_t dense = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    strides[*axis] = dense;
    dense *= like.size(*axis);
  }
  const Tensor set = bits.bitwise_and(1).as_strided(like.sizes(), strides);
  return set.to(like.scalar_type()).mul(2).sub(1);
}

// Lets autograd differentiate the reference formula, so that the result can be differentiated,
// batched or traced in turn. The engine casts each gradient to its term's dtype.
Terms backward_by_reference(const Tensor& grad, Terms saved, const Tensor& mask,
                            const Record& record, const Wanted& wanted, autograd::Edge output) {
  const bool create_graph = at::GradMode::is_enabled();
  if (record.saved == Saved::kMask) {
    saved.x = signs_of(mask, grad, record.order);
    // The next derivative is zero, but as with stock ops it must find the inputs in the graph.
    if (create_graph && output.is_valid()) {
      autograd::impl::set_gradient_edge(saved.x, std::move(output));
    }
  }

  const at::ScalarType compute = c10::promoteTypes(grad.scalar_type(), at::kFloat);
  Tensor grad_sum = grad;
  if (record.saved != Saved::kNothing) {
    saved.x = saved.x.to(compute);
    Tensor sum = reference(saved, Activation::find("torchops", Identity::name));
    const at::AutoGradMode grad_mode(true);
    if (!sum.requires_grad()) sum.set_requires_grad(true);
    const Tensor out = reference({sum}, record.act);
    grad_sum =
        autograd::grad({out}, {sum}, {grad.to(out.scalar_type())}, create_graph, create_graph)[0];
  }

  Terms grads;
  if (wanted.x) grads.x = grad_sum;
  if (wanted.residual) grads.residual = grad_sum;
  if (wanted.bias) {
    at::DimVector laid = wanted.bias_shape;
    if (record.dim) {
      laid.assign(grad.dim() - *record.dim, 1);
      laid[0] = c10::multiply_integers(wanted.bias_shape);
    }
    const Tensor terms = grad_sum.to(c10::promoteTypes(grad_sum.scalar_type(), compute));
    grads.bias = at::sum_to(terms, at::IntArrayRef(laid)).reshape(wanted.bias_shape);
  }
  return grads;
}

}  // namespace

// Not in the unnamed namespace: its name is what users see as a result's grad_fn.
struct BiasAct : autograd::Function<BiasAct> {
  // The three tensors repeat `terms`, for autograd to see.
  static Tensor forward(autograd::AutogradContext* ctx, const Tensor& x,
                        const std::optional<Tensor>& bias, const std::optional<Tensor>& residual,
                        const Terms& terms, const Activation& act, Keep keep, bool in_place) {
    const Saved saved =
        choose_saved(terms, act, keep, in_place ? x.scalar_type() : terms.result_type());
    Tensor out, kept;
    if (in_place) {
      kept = fused_forward_(terms, act, saved == Saved::kMask || saved == Saved::kInputs);
      // With x's history, the copy lets the next order of derivative reach what x came from.
      if (saved == Saved::kInputs && x.requires_grad()) {
        autograd::impl::set_gradient_edge(kept, autograd::impl::gradient_edge(x));
      }
      out = x.tensor_data();  // see Note [In place]
    } else {
      std::tie(out, kept) = fused_forward(terms, act, saved == Saved::kMask);
    }

    if (saved == Saved::kMask) ctx->save_for_backward({kept});
    if (saved == Saved::kOutput) ctx->save_for_backward({out});
    if (saved == Saved::kInputs) {
      ctx->save_for_backward({in_place ? kept : x, terms.bias, terms.residual});
    }
    Record record{act, saved, terms.dim, axis_order(out), {x.scalar_type()}};
    if (bias) {
      record.terms.bias = bias->scalar_type();
      record.terms.bias_shape = bias->sizes();
    }
    if (residual) record.terms.residual = residual->scalar_type();
    record.store(*ctx);
    return out;
  }

  static autograd::variable_list backward(autograd::AutogradContext* ctx,
                                          const autograd::variable_list& incoming) {
    const Record record = Record::load(*ctx);
    Wanted wanted = record.terms;
    size_t edge = 0;  // only the terms that are present have one
    for (auto* type : {&wanted.x, &wanted.bias, &wanted.residual}) {
      if (*type && !ctx->needs_input_grad(edge++)) type->reset();
    }

    autograd::variable_list tensors = ctx->get_saved_variables();
    tensors.resize(3);
    Terms saved{tensors[0], tensors[1], tensors[2], record.dim};
    const Tensor mask = record.saved == Saved::kMask ? std::exchange(saved.x, Tensor()) : Tensor();

    const Tensor& grad = incoming[0];
    const bool fused = !at::GradMode::is_enabled() &&
                       !needs_reference({&grad, &tensors[0], &tensors[1], &tensors[2]});
    const Terms grads =
        fused ? backward_fused(grad, saved, mask, record, wanted)
              : backward_by_reference(grad, saved, mask, record, wanted, output_edge(ctx));
    return {grads.x, grads.bias, grads.residual, Tensor(), Tensor(), Tensor(), Tensor()};
  }

  // The edge to the node that owns `ctx`; none if someone other than the engine has called it.
  static autograd::Edge output_edge(const autograd::AutogradContext* ctx) {
    auto node = autograd::get_current_node();
    if (auto* view = dynamic_cast<autograd::CopySlices*>(node.get())) node = view->fn;
    const auto* own = dynamic_cast<autograd::CppNode<BiasAct>*>(node.get());
    return own && &own->ctx_ == ctx ? autograd::Edge(node, 0) : autograd::Edge();
  }
};

Tensor record_bias_act(const Terms& terms, const Activation& act, Keep keep) {
  return BiasAct::apply(terms.x, optional(terms.bias), optional(terms.residual), terms, act, keep,
                        /*in_place=*/false);
}

// Note [In place]
// mark_dirty would overwrite a leaf before it raised, and fails under compiled autograd. So x is
// checked first, the Function returns an alias that shares x's memory and version counter, and x
// then takes over the alias's history.
void record_bias_act_(const char* op, const Terms& terms, const Activation& act, Keep keep) {
  try {
    autograd::check_inplace(terms.x, true);
  } catch (const c10::Error& error) {
    TORCH_CHECK(false, op, ": ", error.what_without_backtrace());
  }
  const Tensor alias = BiasAct::apply(terms.x, optional(terms.bias), optional(terms.residual),
                                      terms, act, keep, /*in_place=*/true);
  autograd::impl::rebase_history(terms.x, {alias.grad_fn(), 0});
}

}  // namespace torchops
