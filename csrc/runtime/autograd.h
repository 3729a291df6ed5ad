// The autograd node of every op. It is a template so that each family's node has the family's name,
// which users see as a result's grad_fn.
#pragma once

#include <torch/csrc/autograd/custom_function.h>

#include "runtime/op.h"
#include "runtime/torch_private.h"

namespace torchops {

using torch::autograd::AutogradContext, torch::autograd::variable_list;

// The base of a family's class, which must have a default constructor, for the backward.
template <class Family>
class Differentiable : public Op, public torch::autograd::Function<Family> {
 public:
  static constexpr bool is_traceable = true;  // see Note [Compiled autograd]

  // Autograd makes an edge for each tensor of the list, and does not look into the two pointers.
  static variable_list forward(AutogradContext* ctx, at::TensorList, Family* family,
                               const Tensor* out) {
    Differentiable& op = *family;
    op.context = ctx;
    Tensors results = op.fused_forward(*out, {});
    if (out->defined()) torch_private::bump_version(*out);
    ctx->save_for_backward(as_vector(op.save(ctx->saved_data)));
    return as_vector(std::move(results));
  }

  static variable_list backward(AutogradContext* ctx, variable_list& grads) {
    Family family;
    Differentiable& op = family;
    op.context = ctx;
    op.load(ctx->saved_data, [&](size_t edge) { return ctx->needs_input_grad(edge); });
    Tensors found = op.gradients_of_edges(grads);
    found.resize(found.size() + 2);  // for the two pointers
    return as_vector(std::move(found));
  }

 protected:
  AutogradContext* context = nullptr;  // set while the node runs

  virtual Tensors gradients_of_edges(variable_list& grads) {
    return run_backward(grads, context->get_saved_variables(), context->saved_data);
  }
  // In a backward, the node itself. Null if it was not the engine that called it.
  auto running_node() const { return torch_private::running_node<Family>(context); }

 private:
  // Note [In place]
  // mark_dirty would overwrite a leaf before it raised, and fails under compiled autograd. So x is
  // checked first, the node writes to and returns an alias with x's memory and version counter, and
  // x then takes over the alias's history.
  Tensors run_under_node(at::TensorList present, const Tensor& x) final {
    try {
      if (x.defined()) torch_private::check_inplace(x, true);
    } catch (const c10::Error& error) {
      TORCH_CHECK(false, name, ": ", error.what_without_backtrace());
    }
    const Tensor alias = x.defined() ? x.tensor_data() : x;
    variable_list results = Family::apply(present, static_cast<Family*>(this), &alias);
    if (x.defined()) torch_private::rebase_history(x, {results[0].grad_fn(), 0});
    return Tensors(std::make_move_iterator(results.begin()),
                   std::make_move_iterator(results.end()));
  }
};

}  // namespace torchops
