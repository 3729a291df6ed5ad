// The op behind @torchops.elementwise.
#include <ATen/ops/zeros.h>
#include <c10/util/accumulate.h>

#include "ops/formula/formula.h"
#include "runtime/autograd.h"
#include "runtime/registration.h"

namespace torchops {

// Note [Outputs made from outputs]
// An LSTM cell returns its state, and a hidden value made from that state. One node differentiates
// both in one kernel, so the hidden value's gradient never arrives at the state's tensor, where a
// hook or autograd.grad would look for it. Such an output therefore gets a second node, a link. Its
// edges lead to the inputs, to the first node's output, and to the outputs that it was made from.
// If nobody watches those, the link hands its gradient to the first node, at no cost. Otherwise it
// differentiates the plain function as far as them.
class Elementwise final : public Differentiable<Elementwise> {
 public:
  Elementwise() = default;
  Elementwise(const Tensor& handle, at::TensorList tensors, const Settings& settings)
      : tensors_(tensors.begin(), tensors.end()),
        numbers_(settings.numbers.vec()),
        views_(settings.views.vec()) {
    take(handle);
    Set reached = 0;
    for (const Formula::Output& output : formula_->outputs) reached |= output.reaches;
    differentiable = formula_->arguments_of(reached);
  }

  // Runs the kernels, and puts in the links. Returns an empty list if there is no kernel.
  Tensors run_and_link() {
    for (Tensor& tensor : tensors_) {
      if (!formula_->device.is_cpu())
        tensor = moved_if_scalar(name, {"an argument", tensor}, formula_->device);
    }
    start();
    Tensors outputs = run_fused();
    if (!wanted || outputs.empty()) return outputs;
    check_linear();
    // An output has more parents than any of its parents has, so those are linked before it.
    for (size_t rank = 1; rank < outputs.size(); ++rank) {
      for (size_t i = 0; i < outputs.size(); ++i) {
        if (size_t(__builtin_popcountll(formula_->outputs[i].made_from)) == rank) link(outputs, i);
      }
    }
    // Compiled autograd cannot take a node that has used mark_non_differentiable.
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (!formula_->outputs[i].reaches) outputs[i] = outputs[i].tensor_data();
    }
    return outputs;
  }

 private:
  void take(const Tensor& handle) {
    handle_ = handle;
    formula_ = &Formula::of(handle);
    name = formula_->name.c_str();
  }
  size_t count() const { return formula_->arguments; }
  Settings settings() const { return {numbers_, views_}; }
  // The outputs that a link's own was made from. Empty for the first node.
  Set parents() const { return link_ ? formula_->outputs[*link_].made_from : 0; }

  void link(Tensors& outputs, size_t output) const {
    Elementwise link(handle_, tensors_, settings());
    link.link_ = output;
    link.differentiable = kEvery;
    link.tensors_.push_back(outputs[output]);
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (has(link.parents(), i)) link.tensors_.push_back(outputs[i]);
    }
    link.start();
    outputs[output] = link.run_fused()[0];
  }

  Inputs inputs() override {
    Inputs all;
    for (Tensor& tensor : tensors_) all.push_back({"an argument", &tensor});
    return all;
  }
  Label label() const override { return {"elementwise", formula_->name}; }
  Set saved_inputs() const override { return formula_->arguments_of(formula_->saved_inputs); }

  void fields(Record& record) override {
    int64_t serial = formula_ ? formula_->serial : 0;
    record(serial, link_, numbers_, views_);
    if (!formula_) take(Formula::handle_of(serial));
    tensors_.resize(dtypes.size());
  }

  // The reference is the user's function, which the caller in Python runs: see elementwise() below.
  Tensors reference(const Tensor& /*onto*/) override { return {}; }

  Tensors fused_forward(const Tensor& /*out*/, const Tensor& /*onto*/) override {
    Tensors outputs = link_ ? Tensors{tensors_[count()].tensor_data()}
                            : forward_pass(handle_, tensors_, settings());
    if (!wanted) return outputs;
    extras.resize(formula_->saved_outputs ? formula_->outputs.size() : 0);
    for (size_t i = 0; i < outputs.size(); ++i) {
      const size_t output = link_.value_or(i);
      if (has(formula_->saved_outputs, output)) extras[output] = outputs[i];
    }
    context->saved_data["formula"] = handle_;  // to keep it alive
    context->set_materialize_grads(false);
    return outputs;
  }

  Tensors gradients_of_edges(variable_list& grads) override {
    if (link_ && !are_parents_watched()) {
      Tensors found(tensors_.size());
      found[count()] = std::move(grads[0]);
      return found;
    }
    has_kernels = !link_ && !torch_private::under_fake_mode();
    Tensors found = Differentiable::gradients_of_edges(grads);
    // Compiled autograd adds up what a link and the first node send along an edge, and cannot add a
    // gradient that is undefined.
    const auto is_linked = [](const Formula::Output& output) { return output.made_from != 0; };
    if (std::any_of(formula_->outputs.begin(), formula_->outputs.end(), is_linked) &&
        !running_node()) {
      for (size_t i = 0; i < found.size(); ++i) {
        if (found[i].defined() || !has(wanted, i) || i == count()) continue;
        found[i] = at::zeros(shapes[i], at::device(formula_->device).dtype(dtypes[i]));
      }
    }
    return found;
  }

  Tensors fused_backward(at::TensorList grads) override {
    const bool has_grad = std::any_of(grads.begin(), grads.end(), std::mem_fn(&Tensor::defined));
    if (!has_grad || !wanted) return Tensors(count());
    Tensors saved = tensors_;
    saved.append(extras.begin(), extras.end());
    return backward_pass(handle_, saved, grads, shapes, settings(), wanted);
  }

  // Python differentiates the plain function. A link's parents keep the gradients that reach them,
  // and do not pass them on.
  Tensors reference_backward(at::TensorList incoming) override {
    const bool create_graph = at::GradMode::is_enabled();
    // Either would send such a backward its gradient in two parts, where autograd sends the sum.
    TORCH_CHECK(
        !(formula_->arguments_of(formula_->nonlinear) & wanted) || !(create_graph || link_), name,
        ": a custom backward that is not linear in its gradient cannot be fused ",
        create_graph ? "with create_graph=True" : "with a hook on a result that makes another",
        ". Apply its autograd.Function outside the formula");
    // The new graph would pass through a recomputed output, and not through the caller's.
    TORCH_CHECK(
        !(create_graph && link_), name,
        ": create_graph=True cannot be fused while a hook, retain_grad or autograd.grad looks "
        "at a result that another is made from. Make that other in a formula of its own");
    fill_unsaved_inputs(formula_->device);
    Tensors grads(incoming.begin(), incoming.end());
    grads.resize(formula_->outputs.size());
    std::swap(grads[0], grads[link_.value_or(0)]);
    Tensors found = tensors_in(call_python(
        "torchops::_formula_gradients", handle_, at::TensorList(tensors_).slice(0, count()),
        numbers_, optionals(extras), optionals(grads), wanted & (only(count()) - 1), parents()));
    if (link_) found.insert(found.begin() + count(), Tensor());  // for the first node's output
    return found;
  }

  // Whether anyone looks at the gradients of a link's parents. They count as watched under compiled
  // autograd, which does not say.
  bool are_parents_watched() const {
    const auto node = running_node();
    if (!node) return true;
    const auto& edges = node->next_edges();
    return std::any_of(edges.begin() + count() + 1, edges.end(), [](const auto& edge) {
      return edge.is_valid() && torch_private::is_watched(*edge.function);
    });
  }

  // Refuses a custom backward that is not linear, for a broadcast input. Autograd sums that input's
  // gradient before it goes on, and the kernel sums at the end, which is otherwise the same.
  void check_linear() const {
    if (!formula_->nonlinear) return;
    const Views views = formula_->views(shapes, views_);
    for (size_t i = 0; i < views.size(); ++i) {
      for (const Formula::Output& output : formula_->outputs) {
        if (!has(formula_->nonlinear & output.reaches, i)) continue;
        const at::DimVector shape = formula_->broadcast(views, output.shaped_by);
        TORCH_CHECK(c10::multiply_integers(views[i].shape()) == c10::multiply_integers(shape), name,
                    ": a custom backward that is not linear in its gradient cannot be fused for a "
                    "broadcast argument, but ",
                    formula_->inputs[i].name, " has shape ", views[i].shape(), " and the result ",
                    shape, ". Expand it before the call");
      }
    }
  }

  Tensor handle_;
  Formula* formula_ = nullptr;
  Tensors tensors_;  // the formula's arguments; for a link, then its output and that one's parents
  std::vector<double> numbers_;
  std::vector<int64_t> views_;
  std::optional<size_t> link_;  // the output that a link stands before
};

namespace {

// An empty list tells the caller in Python to run the plain function.
variable_list elementwise(const Tensor& handle, at::TensorList arguments,
                          std::optional<at::ArrayRef<double>> numbers,
                          at::OptionalIntArrayRef views) {
  // This comes before the handle is read, since torch.func may have wrapped that too.
  if (!can_fuse_formula(arguments)) return {};
  TORCH_CHECK(arguments.size() <= kMaxInputs, "torchops._elementwise: ", arguments.size(),
              " tensors are too many");
  const Settings settings{numbers.value_or(at::ArrayRef<double>()),
                          views.value_or(at::IntArrayRef())};
  return as_vector(Elementwise(handle, arguments, settings).run_and_link());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, m) {
  define_composite(
      m,
      "_elementwise(Tensor formula, Tensor[] arguments, float[]? numbers=None, int[]? views=None)"
      " -> Tensor[]",
      TORCH_FN(elementwise));
  define_composite(m, "_can_fuse(Tensor[] arguments) -> bool", TORCH_FN(can_fuse_formula));
}

}  // namespace torchops
