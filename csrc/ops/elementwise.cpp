// The op behind @torchops.elementwise, and its autograd node.
#include <ATen/ops/zeros.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/accumulate.h>
#include <torch/csrc/autograd/custom_function.h>

#include "ops/formula_passes.h"
#include "ops/inspection.h"
#include "ops/reference.h"
#include "ops/registration.h"
#include "ops/wrappers.h"

namespace torchops {
namespace {

namespace autograd = torch::autograd;

bool can_fuse(at::TensorList tensors) {
  c10::SmallVector<const Tensor*, kMaxInputs> pointers;
  for (const Tensor& tensor : tensors) pointers.push_back(&tensor);
  return !c10::impl::TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::FAKE) &&
         !needs_reference(pointers);
}

void check_operand(const Formula& formula, const Tensor& tensor, at::ScalarType dtype) {
  check_present(formula.name.c_str(), {"an argument", tensor});
  check_memory(formula.name.c_str(), {"an argument", tensor});
  TORCH_CHECK(tensor.device() == formula.device, formula.name,
              ": the tensors must be on one device, but are on ", formula.device, " and ",
              tensor.device());
  TORCH_CHECK(tensor.scalar_type() == dtype, formula.name, ": expected a tensor of dtype ", dtype,
              ", but got ", tensor.scalar_type());
}

// Autograd sums the gradient of a broadcast value before it goes on, and the kernel sums at the
// end. That is the same only for a backward that is linear, as all of PyTorch's own are.
void check_linear(const FormulaCall& call) {
  const Formula& formula = call.formula;
  for (size_t i = 0; formula.nonlinear >> i; ++i) {
    for (const Formula::Output& output : formula.outputs) {
      if (!has(formula.nonlinear & output.reaches, i)) continue;
      const at::DimVector shape = call.broadcast(output.shaped_by);
      TORCH_CHECK(c10::multiply_integers(call.shapes[i]) == c10::multiply_integers(shape),
                  formula.name,
                  ": a custom backward that is not linear in its gradient cannot be fused for a "
                  "broadcast argument, but one has shape ",
                  call.shapes[i], " and the result ", shape);
    }
  }
}

// Lets autograd differentiate the plain function, so that the result can be differentiated, batched
// or traced in turn.
std::vector<Tensor> backward_by_plain(const FormulaCall& call, at::TensorList grads, Set wanted) {
  report_reference({"elementwise", call.formula.name, /*backward=*/true});
  const bool create_graph = at::GradMode::is_enabled();
  const at::AutoGradMode grad_mode(true);
  std::vector<Tensor> inputs, leaves;
  for (size_t i = 0; i < call.shapes.size(); ++i) {
    // No gradient depends on the values of an input that was not held. The alias keeps apart
    // arguments that are one tensor, or that come from one another.
    const auto options = at::device(call.formula.device).dtype(call.formula.inputs[i]);
    Tensor input = call.inputs[i].defined() ? call.inputs[i].alias()
                                            : at::zeros({}, options).expand(call.shapes[i]);
    if (has(wanted, i)) {
      if (!input.requires_grad()) input = input.detach().set_requires_grad(true);
      leaves.push_back(input);
    }
    inputs.push_back(std::move(input));
  }

  const std::vector<Tensor> outputs = run_plain(call.handle, inputs, call.numbers);
  std::vector<Tensor> roots, incoming, results(inputs.size());
  for (size_t i = 0; i < grads.size(); ++i) {
    if (!grads[i].defined() || !outputs.at(i).requires_grad()) continue;
    roots.push_back(outputs[i]);
    incoming.push_back(grads[i]);
  }
  if (roots.empty()) return results;
  const std::vector<Tensor> found = gradients(roots, leaves, incoming, create_graph);
  for (size_t i = 0, next = 0; i < results.size(); ++i) {
    if (has(wanted, i)) results[i] = found[next++];
  }
  return results;
}

}  // namespace

// Not in the unnamed namespace: its name is what users see as a result's grad_fn.
struct Elementwise : autograd::Function<Elementwise> {
  static constexpr bool is_traceable = true;  // see Note [Compiled autograd]

  // The outputs exist already: whether they can is known only once their kernel has compiled.
  static autograd::variable_list forward(autograd::AutogradContext* ctx, at::TensorList inputs,
                                         const FormulaCall& call, std::vector<Tensor>* outputs) {
    const Formula& formula = call.formula;
    autograd::variable_list held(inputs.size());
    c10::List<int64_t> record;  // the formula's serial, then each input's rank and sizes
    record.reserve(1 + 5 * inputs.size());
    record.push_back(formula.serial);
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (has(formula.held, i)) held[i] = inputs[i];
      record.push_back(inputs[i].dim());
      for (const int64_t size : call.shapes[i]) record.push_back(size);
    }
    ctx->save_for_backward(std::move(held));
    ctx->saved_data["formula"] = call.handle;  // to keep it alive
    ctx->saved_data["record"] = std::move(record);
    if (!call.numbers.empty()) ctx->saved_data["numbers"] = call.numbers.vec();

    ctx->set_materialize_grads(false);
    return std::move(*outputs);
  }

  static autograd::variable_list backward(autograd::AutogradContext* ctx,
                                          autograd::variable_list grads) {
    for (Tensor& grad : grads) await_collectives({&grad});
    const std::vector<int64_t> record = ctx->saved_data.at("record").toIntVector();
    const Tensor handle = Formula::handle_of(record[0]);
    const auto found = ctx->saved_data.find("numbers");
    const std::vector<double> numbers =
        found == ctx->saved_data.end() ? std::vector<double>() : found->second.toDoubleVector();
    const autograd::variable_list inputs = ctx->get_saved_variables();

    FormulaCall call{handle, Formula::of(handle), inputs, {}, numbers};
    Set wanted = 0;
    for (size_t i = 0, at = 1; i < inputs.size(); ++i, at += 1 + record[at]) {
      call.shapes.emplace_back(record.data() + at + 1, record[at]);
      if (ctx->needs_input_grad(i)) wanted |= only(i);
    }

    std::vector<Tensor> results;
    if (!at::GradMode::is_enabled() && can_fuse(inputs) && can_fuse(grads)) {
      check_unchanged(call, grads);
      results = call.backward(grads, wanted);
    }
    if (results.empty()) results = backward_by_plain(call, grads, wanted);
    results.resize(inputs.size() + 2);
    return results;
  }

  // A saved-tensor hook, or an assignment to .data, can hand back anything.
  static void check_unchanged(const FormulaCall& call, at::TensorList grads) {
    const Formula& formula = call.formula;
    const auto check = [&](const Tensor& tensor, at::ScalarType dtype, at::IntArrayRef shape) {
      if (!tensor.defined()) return;
      check_operand(formula, tensor, dtype);
      TORCH_CHECK(tensor.sizes() == shape, formula.name, ": the backward expected shape ", shape,
                  ", but got ", tensor.sizes());
    };
    for (size_t i = 0; i < call.shapes.size(); ++i) {
      check(call.inputs[i], formula.inputs[i], call.shapes[i]);
    }
    for (size_t i = 0; i < grads.size(); ++i) {
      check(grads[i], formula.outputs[i].dtype, call.broadcast(formula.outputs[i].shaped_by));
    }
  }
};

namespace {

// An empty list tells the caller to run the plain function.
std::vector<Tensor> elementwise(const Tensor& handle, std::vector<Tensor> inputs,
                                std::optional<at::ArrayRef<double>> numbers) {
  if (!can_fuse(inputs)) return {};
  Formula& formula = Formula::of(handle);
  FormulaCall call{handle, formula, inputs, {}, numbers.value_or(at::ArrayRef<double>())};
  TORCH_CHECK(inputs.size() == formula.inputs.size() && call.numbers.size() >= formula.params,
              formula.name, ": expected ", formula.inputs.size(), " tensors and ", formula.params,
              " numbers, but got ", inputs.size(), " and ", call.numbers.size());

  Set reached = 0, differentiable = 0;
  for (const Formula::Output& output : formula.outputs) reached |= output.reaches;
  for (size_t i = 0; i < inputs.size(); ++i) {
    Tensor& input = inputs[i];
    // As in PyTorch, a 0-d CPU tensor goes with any device.
    if (input.dim() == 0 && input.is_cpu() && !formula.device.is_cpu()) {
      check_memory(formula.name.c_str(), {"an argument", input});
      input = input.to(formula.device);
    }
    check_operand(formula, input, formula.inputs[i]);
    call.shapes.push_back(input.sizes());
    if (at::GradMode::is_enabled() && input.requires_grad()) differentiable |= only(i);
  }
  if (!(reached & differentiable)) return call.forward();

  check_linear(call);
  std::vector<Tensor> outputs = call.forward();
  if (outputs.empty()) return outputs;
  outputs = Elementwise::apply(at::TensorList(inputs), call, &outputs);
  // Compiled autograd cannot take a node that has used mark_non_differentiable.
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!formula.outputs[i].reaches) outputs[i] = outputs[i].tensor_data();
  }
  return outputs;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, m) {
  define_composite(
      m, "_elementwise(Tensor formula, Tensor[] inputs, float[]? numbers=None) -> Tensor[]",
      TORCH_FN(elementwise));
  define_composite(m, "_can_fuse(Tensor[] inputs) -> bool", TORCH_FN(can_fuse));
}

}  // namespace torchops
