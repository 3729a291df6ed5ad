// The op behind @torchops.elementwise, and its autograd node.
#include <ATen/ops/zeros.h>
#include <c10/util/accumulate.h>
#include <torch/csrc/autograd/custom_function.h>

#include "ops/formula/passes.h"
#include "runtime/collectives.h"
#include "runtime/inspection.h"
#include "runtime/path.h"
#include "runtime/registration.h"
#include "runtime/torch_private.h"
#include "runtime/versions.h"

namespace torchops {
namespace {

namespace autograd = torch::autograd;

bool can_fuse(at::TensorList tensors) {
  c10::SmallVector<const Tensor*, kMaxInputs> pointers;
  for (const Tensor& tensor : tensors) pointers.push_back(&tensor);
  return !torch_private::under_fake_mode() && !needs_reference(pointers);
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
// or traced in turn. Returns the gradient of each input, and then of each output in `stops`, which
// keeps its gradient and does not pass it on.
std::vector<Tensor> backward_by_plain(const FormulaCall& call, at::TensorList grads, Set wanted,
                                      Set stops = 0) {
  const Formula& formula = call.formula;
  const bool create_graph = at::GradMode::is_enabled();
  // Either would send such a backward its gradient in two parts, where autograd sends the sum.
  TORCH_CHECK(
      !(formula.nonlinear & wanted) || !(create_graph || stops), formula.name,
      ": a custom backward that is not linear in its gradient cannot be fused ",
      create_graph ? "with create_graph=True" : "with a hook on a result that makes another",
      ". Apply its autograd.Function outside the formula");
  // The new graph would pass through a recomputed output, and not through the caller's.
  TORCH_CHECK(
      !(create_graph && stops), formula.name,
      ": create_graph=True cannot be fused while a hook, retain_grad or autograd.grad looks "
      "at a result that another is made from. Make that other in a formula of its own");
  report_reference({"elementwise", formula.name, /*backward=*/true});
  std::vector<Tensor> inputs;
  for (size_t i = 0; i < call.shapes.size(); ++i) {
    // No gradient depends on the values of an input that was not held.
    const auto options = at::device(formula.device).dtype(formula.inputs[i]);
    inputs.push_back(call.inputs[i].defined() ? call.inputs[i]
                                              : at::zeros({}, options).expand(call.shapes[i]));
  }
  return tensors_in(call_python("torchops::_formula_gradients", call.handle, inputs,
                                call.numbers.vec(), optionals(call.outputs), optionals(grads),
                                wanted, stops));
}

bool has_links(const Formula& formula) {
  return std::any_of(formula.outputs.begin(), formula.outputs.end(),
                     [](const Formula::Output& output) { return output.made_from != 0; });
}

}  // namespace

// Note [Outputs made from outputs]
// An LSTM cell returns its state, and a hidden value made from that state. One node differentiates
// both in one kernel, so the hidden value's gradient never arrives at the state's tensor, where a
// hook or autograd.grad would look for it. Such an output therefore gets a second node, a link. Its
// edges lead to the inputs, to the first node's output, and to the outputs that it was made from.
// If nobody watches those, the link hands its gradient to the first node, at no cost. Otherwise it
// differentiates the plain function as far as them.
//
// Not in the unnamed namespace: its name is what users see as a result's grad_fn.
struct Elementwise : autograd::Function<Elementwise> {
  static constexpr bool is_traceable = true;  // see Note [Compiled autograd]
  static constexpr int64_t kNoLink = -1;

  // The outputs exist already: whether they can is known only once their kernel has compiled. The
  // tensor list has one tensor for each edge. `link` is the output that a link stands before.
  static autograd::variable_list forward(autograd::AutogradContext* ctx, at::TensorList,
                                         const FormulaCall& call, std::vector<Tensor>* outputs,
                                         int64_t link) {
    const Formula& formula = call.formula;
    const size_t count = call.inputs.size();
    autograd::variable_list held(count + (formula.saved ? formula.outputs.size() : 0));
    c10::List<int64_t> record;  // the formula's serial, the link, then each input's rank and sizes
    record.reserve(2 + 5 * count);
    record.push_back(formula.serial);
    record.push_back(link);
    for (size_t i = 0; i < count; ++i) {
      if (has(formula.held, i)) held[i] = call.inputs[i];
      record.push_back(call.shapes[i].size());
      for (const int64_t size : call.shapes[i]) record.push_back(size);
    }
    for (size_t i = 0; i < outputs->size(); ++i) {
      const size_t output = link == kNoLink ? i : link;
      if (has(formula.saved, output)) held[count + output] = (*outputs)[i];
    }
    save_versioned(*ctx, std::move(held));
    ctx->saved_data["formula"] = call.handle;  // to keep it alive
    ctx->saved_data["record"] = std::move(record);
    if (!call.numbers.empty()) ctx->saved_data["numbers"] = call.numbers.vec();

    ctx->set_materialize_grads(false);
    return std::move(*outputs);
  }

  static autograd::variable_list backward(autograd::AutogradContext* ctx,
                                          autograd::variable_list grads) {
    const std::vector<int64_t> record = ctx->saved_data.at("record").toIntVector();
    const Tensor handle = Formula::handle_of(record[0]);
    Formula& formula = Formula::of(handle);
    const int64_t link = record[1];
    const size_t count = formula.inputs.size();
    const Set parents = link == kNoLink ? 0 : formula.outputs[link].made_from;
    // One for each edge, and for each of the forward's three other arguments.
    const size_t returned = count + (parents ? 1 + __builtin_popcountll(parents) : 0) + 3;
    if (parents && !are_parents_watched(ctx, count + 1)) {
      autograd::variable_list results(returned);
      results[count] = std::move(grads[0]);
      return results;
    }

    for (Tensor& grad : grads) await_collectives({&grad});
    const auto found = ctx->saved_data.find("numbers");
    const std::vector<double> numbers =
        found == ctx->saved_data.end() ? std::vector<double>() : found->second.toDoubleVector();
    const autograd::variable_list unpacked = ctx->get_saved_variables();
    check_versions(*ctx, unpacked, formula.name.c_str());
    const at::TensorList held = unpacked;
    FormulaCall call{handle, formula, held.slice(0, count), {}, numbers, held.slice(count)};
    Set wanted = 0;
    for (size_t i = 0, at = 2; i < count; ++i, at += 1 + record[at]) {
      call.shapes.emplace_back(record.data() + at + 1, record[at]);
      if (ctx->needs_input_grad(i)) wanted |= only(i);
    }

    std::vector<Tensor> results;
    if (parents) {
      grads.resize(formula.outputs.size());
      std::swap(grads[0], grads[link]);
      results = backward_by_plain(call, grads, wanted, parents);
      results.insert(results.begin() + count, Tensor());  // nothing for the first node's output
    } else if (!at::GradMode::is_enabled() && can_fuse(held) && can_fuse(grads)) {
      check_unchanged(call, grads);
      results = call.backward(grads, wanted);
    }
    if (results.empty()) results = backward_by_plain(call, grads, wanted);
    results.resize(returned);
    if (has_links(formula) && !torch_private::running_node<Elementwise>(ctx))
      fill_in_zeros(call, wanted, parents, results);
    return results;
  }

  // Puts a link before each output that was made from others.
  static void link_outputs(const FormulaCall& call, std::vector<Tensor>& outputs) {
    const auto parents = [&](size_t i) { return call.formula.outputs[i].made_from; };
    // An output has more parents than any of its parents has, so those are linked before it.
    for (size_t rank = 1; rank < outputs.size(); ++rank) {
      for (size_t i = 0; i < outputs.size(); ++i) {
        if (size_t(__builtin_popcountll(parents(i))) != rank) continue;
        std::vector<Tensor> edges = call.inputs.vec(), alias{outputs[i].tensor_data()};
        edges.push_back(outputs[i]);
        for (size_t parent = 0; parent < outputs.size(); ++parent) {
          if (has(parents(i), parent)) edges.push_back(outputs[parent]);
        }
        outputs[i] = apply(at::TensorList(edges), call, &alias, int64_t(i))[0];
      }
    }
  }

  // Compiled autograd adds up what a link and the first node send along an edge, and cannot add a
  // gradient that is undefined.
  static void fill_in_zeros(const FormulaCall& call, Set wanted, Set parents,
                            std::vector<Tensor>& results) {
    const Formula& formula = call.formula;
    const auto fill = [&](Tensor& grad, at::IntArrayRef shape, at::ScalarType dtype) {
      if (!grad.defined()) grad = at::zeros(shape, at::device(formula.device).dtype(dtype));
    };
    size_t edge = formula.inputs.size() + 1;
    for (size_t i = 0; i < formula.outputs.size(); ++i) {
      const Formula::Output& output = formula.outputs[i];
      if (has(parents, i)) fill(results[edge++], call.broadcast(output.shaped_by), output.dtype);
    }
    for (size_t i = 0; i < formula.inputs.size(); ++i) {
      if (has(wanted, i)) fill(results[i], call.shapes[i], formula.inputs[i]);
    }
  }

  // For the link that owns `ctx`, whose edges from `first` on lead to its parents. They count as
  // watched under compiled autograd, which does not say.
  static bool are_parents_watched(const autograd::AutogradContext* ctx, size_t first) {
    const autograd::Node* link = torch_private::running_node<Elementwise>(ctx).get();
    if (!link) return true;
    const autograd::edge_list& edges = link->next_edges();
    return std::any_of(edges.begin() + first, edges.end(), [](const autograd::Edge& edge) {
      return edge.is_valid() && torch_private::is_watched(*edge.function);
    });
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
      const at::DimVector shape = call.broadcast(formula.outputs[i].shaped_by);
      check(grads[i], formula.outputs[i].dtype, shape);
      if (formula.saved) check(call.outputs[i], formula.outputs[i].dtype, shape);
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
  outputs = Elementwise::apply(at::TensorList(inputs), call, &outputs, Elementwise::kNoLink);
  Elementwise::link_outputs(call, outputs);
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
