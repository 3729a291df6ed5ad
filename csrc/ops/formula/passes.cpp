// The forward and the backward of a user's formula, below autograd. Each checks its tensors.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include <numeric>

#include "ops/formula/formula.h"
#include "runtime/allocation.h"
#include "runtime/launch.h"
#include "runtime/registration.h"

namespace torchops {
namespace {

// Up to this size, a [D] beside a [1, D] is taken as broadcast, which it is for any other batch
// size, and so needs no kernel of its own.
constexpr int64_t kSmallCall = 1 << 16;

// Sizes or strides as numbers, which fixes any that are symbolic.
at::DimVector fixed(c10::SymIntArrayRef values) {
  at::DimVector numbers;
  for (const c10::SymInt& value : values) {
    numbers.push_back(value.is_heap_allocated() ? value.guard_int(__FILE__, __LINE__)
                                                : value.as_int_unchecked());
  }
  return numbers;
}

// The arguments of a pass. It checks each tensor as it takes it.
struct FormulaCall {
  const Tensor& handle;
  const c10::ArrayRef<double> numbers;
  const bool is_meta;  // then results are allocated, and nothing is launched
  Formula& formula = Formula::of(handle);
  const c10::Device device = is_meta ? c10::kMeta : formula.device;
  c10::SmallVector<at::DimVector, kMaxInputs> shapes = {};  // of the inputs
  std::array<Tensor, kMaxSlots> tensors = {};               // those that may be read, by slot

  // The first slot after the inputs, after the outputs, and after the gradients of the inputs.
  const size_t inputs = formula.inputs.size(), gradients = inputs + formula.outputs.size(),
               saved = gradients + inputs;

  at::DimVector shape_of(size_t output) const {
    return formula.broadcast(shapes, formula.outputs[output].shaped_by);
  }

  void take(size_t slot, const Tensor& tensor, at::ScalarType dtype, at::IntArrayRef shape) {
    if (!tensor.defined()) return;
    check_memory(formula.name.c_str(), {"an argument", tensor});
    // The dispatcher resolves a lazy negation, but not within a list of optional tensors.
    TORCH_CHECK(!tensor.is_neg(), formula.name, ": a tensor is a lazily negated view");
    TORCH_CHECK(tensor.device() == device, formula.name,
                ": the tensors must be on one device, but are on ", device, " and ",
                tensor.device());
    TORCH_CHECK(tensor.scalar_type() == dtype, formula.name, ": expected a tensor of dtype ", dtype,
                ", but got ", tensor.scalar_type());
    tensors[slot] = is_meta ? at::empty_strided(fixed(tensor.sym_sizes()),
                                                fixed(tensor.sym_strides()), tensor.options())
                            : tensor;
    TORCH_CHECK(tensors[slot].sizes() == shape, formula.name, ": the backward expected shape ",
                shape, ", but got ", tensors[slot].sizes());
  }

  void take_inputs(at::TensorList given) {
    TORCH_CHECK(
        given.size() == inputs && shapes.size() == inputs && numbers.size() >= formula.params,
        formula.name, ": expected ", inputs, " tensors and ", formula.params, " numbers, but got ",
        given.size(), " and ", numbers.size());
    for (size_t i = 0; i < inputs; ++i) take(i, given[i], formula.inputs[i], shapes[i]);
  }
};

bool any_is_meta(at::TensorList tensors) {
  return std::any_of(tensors.begin(), tensors.end(), std::mem_fn(&Tensor::is_meta));
}

// The outputs of one shape, which one launch computes. Most formulas have a single group.
struct Group {
  at::DimVector shape;
  Set outputs;
};

c10::SmallVector<Group, 1> group(const FormulaCall& call, Set outputs) {
  c10::SmallVector<Group, 1> groups;
  for (size_t i = 0; i < call.formula.outputs.size(); ++i) {
    if (!has(outputs, i)) continue;
    at::DimVector shape = call.shape_of(i);
    const auto same = std::find_if(groups.begin(), groups.end(),
                                   [&](const Group& other) { return other.shape == shape; });
    if (same == groups.end()) {
      groups.push_back({std::move(shape), only(i)});
    } else {
      same->outputs |= only(i);
    }
  }
  return groups;
}

// Whether a tensor can give the order of axes to a launch of this shape.
bool can_lead(const Tensor& tensor, at::IntArrayRef shape) {
  if (!tensor.defined() || tensor.sizes() != shape) return false;
  const at::IntArrayRef strides = tensor.strides();
  return tensor.is_non_overlapping_and_dense() ||
         std::find(strides.begin(), strides.end(), 0) == strides.end();
}

// The first full-size tensor that is not expanded, among the inputs, the saved outputs and then the
// incoming gradients. Undefined if there is none.
Tensor lead_of(const FormulaCall& call, at::IntArrayRef shape) {
  const at::TensorList all = call.tensors;
  for (const at::TensorList list : {all.slice(0, call.inputs), all.slice(call.saved),
                                    all.slice(call.inputs, call.gradients - call.inputs)}) {
    for (const Tensor& tensor : list) {
      if (can_lead(tensor, shape)) return tensor;
    }
  }
  return {};
}

// Runs the program for one group: its forward, or if any gradient is `wanted`, its backward. What
// it writes is allocated here, and is put in `results`, or added to a part that is there already.
// Returns false if there is no kernel.
bool launch_group(const FormulaCall& call, const Group& group, Set wanted, Tensors& results) {
  Formula& formula = call.formula;
  const Request request{group.outputs, wanted};
  const auto [reads, writes] = formula.effects(call.handle, request);
  const at::IntArrayRef shape = group.shape;
  const int64_t numel = c10::multiply_integers(shape);

  Set broadcast = 0;  // the inputs that are smaller than the loop
  for (size_t i = 0; i < call.inputs; ++i) {
    if (!has(reads, i) && !has(writes, call.gradients + i)) continue;
    const at::IntArrayRef own = call.shapes[i];
    // A custom backward may use an input that its forward did not.
    TORCH_CHECK(at::is_expandable_to(own, shape), formula.name,
                ": the backward uses an argument of shape ", own,
                ", which does not broadcast to the result's, ", shape);
    const bool lacks_axes = own.size() < shape.size() && numel <= kSmallCall;
    if ((numel ? c10::multiply_integers(own) != numel : own != shape) || lacks_axes)
      broadcast |= only(i);
  }

  const Tensor lead = formula.contiguous && !wanted ? Tensor() : lead_of(call, shape);
  at::DimVector order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  if (lead.defined()) order = axis_order(lead);
  const auto allocate = [&](at::IntArrayRef own, at::ScalarType dtype, bool is_reduced) {
    const at::TensorOptions options = at::device(call.device).dtype(dtype);
    if (is_reduced) return numel ? at::empty(own, options) : at::empty(own, options).zero_();
    const Tensor dense =
        lead.defined() && lead.is_non_overlapping_and_dense()
            ? unfilled_like(lead, dtype)
            : unfilled(c10::fromIntArrayRefKnownNonNegative(shape), order, options);
    return own.size() == shape.size() ? dense : dense.view(own);
  };

  const size_t first_written = wanted ? call.gradients : call.inputs;
  const size_t slots = first_written + results.size() +
                       (wanted && formula.saved_outputs ? formula.outputs.size() : 0);
  std::array<Role, kMaxSlots> roles{};
  Tensors written(results.size());
  for (size_t slot = 0; slot < slots; ++slot) {
    const bool is_smaller = has(broadcast | broadcast << call.gradients, slot);
    if (has(reads, slot)) {
      TORCH_CHECK(call.tensors[slot].defined(), formula.name, ": a tensor that it reads is None");
      roles[slot] = is_smaller ? Role::kBroadcast : Role::kInput;
    } else if (const size_t i = slot - first_written; has(writes, slot)) {
      roles[slot] = is_smaller ? Role::kReduced : Role::kOutput;
      written[i] = wanted ? allocate(call.shapes[i], formula.inputs[i], is_smaller)
                          : allocate(shape, formula.outputs[i].dtype, false);
    }
  }

  if (numel > 0 && writes && !call.is_meta) {
    const at::ScalarType of_first = formula.outputs[__builtin_ctzll(group.outputs)].dtype;
    Launch launch({"elementwise", formula.name, wanted != 0}, {roles.data(), slots},
                  call.numbers.slice(0, formula.params),
                  formula.in_float64 ? at::kDouble : of_first, call.device, shape, order);
    for (size_t slot = 0; slot < slots; ++slot) {
      launch.with(slot, has(writes, slot) ? written[slot - first_written] : call.tensors[slot]);
    }
    const auto find = [&](KernelKind kind, DType dtype) {
      return formula.kernel(call.handle, request, broadcast, kind, dtype);
    };
    if (!launch.run(find)) return false;
  }
  for (size_t i = 0; i < results.size(); ++i) {
    Tensor& part = written[i];
    if (part.defined()) results[i] = results[i].defined() ? results[i].add_(part) : std::move(part);
  }
  return true;
}

// A launch for each group of these outputs. Empty if there is no kernel.
Tensors launch_groups(const FormulaCall& call, Set outputs, Set wanted) {
  Tensors results(wanted ? call.inputs : call.formula.outputs.size());
  for (const Group& same : group(call, outputs)) {
    if (!launch_group(call, same, wanted, results)) return {};
  }
  return results;
}

std::vector<Tensor> forward_op(int64_t serial, at::TensorList inputs,
                               c10::ArrayRef<double> numbers) {
  const Tensor handle = Formula::handle_of(serial);
  FormulaCall call{handle, numbers, any_is_meta(inputs)};
  for (const Tensor& input : inputs) call.shapes.push_back(fixed(input.sym_sizes()));
  call.take_inputs(inputs);
  return as_vector(launch_groups(call, only(call.formula.outputs.size()) - 1, 0));
}

Tensors run_backward(const Tensor& handle, at::TensorList saved, at::TensorList grads,
                     c10::ArrayRef<at::DimVector> shapes, c10::ArrayRef<double> numbers,
                     Set wanted) {
  FormulaCall call{handle, numbers, any_is_meta(grads)};
  const Formula& formula = call.formula;
  const size_t outputs = formula.outputs.size();
  TORCH_CHECK(wanted && grads.size() == outputs &&
                  saved.size() == call.inputs + (formula.saved_outputs ? outputs : 0),
              formula.name, ": the backward's arguments do not fit the formula");
  call.shapes.append(shapes.begin(), shapes.end());
  call.take_inputs(saved.slice(0, call.inputs));
  Set present = 0;
  for (size_t i = 0; i < outputs; ++i) {
    const Formula::Output& output = formula.outputs[i];
    const at::DimVector shape = call.shape_of(i);
    call.take(call.inputs + i, grads[i], output.dtype, shape);
    if (formula.saved_outputs)
      call.take(call.saved + i, saved[call.inputs + i], output.dtype, shape);
    if (grads[i].defined() && (output.reaches & wanted)) present |= only(i);
  }
  return launch_groups(call, present, wanted);
}

MaybeTensors backward_op(int64_t serial, const MaybeTensors& saved, const MaybeTensors& grads,
                         std::vector<std::vector<int64_t>> sizes, c10::ArrayRef<double> numbers,
                         Set wanted) {
  std::vector<at::DimVector> shapes;
  for (const auto& each : sizes) shapes.emplace_back(each.begin(), each.end());
  return optionals(run_backward(Formula::handle_of(serial), tensors_in(saved), tensors_in(grads),
                                shapes, numbers, wanted));
}

}  // namespace

Tensors forward_pass(const Tensor& handle, at::TensorList inputs, c10::ArrayRef<double> numbers) {
  auto outputs = call_helper<forward_op>("torchops::_elementwise_forward",
                                         Formula::of(handle).serial, inputs, numbers);
  return Tensors(std::make_move_iterator(outputs.begin()), std::make_move_iterator(outputs.end()));
}

Tensors backward_pass(const Tensor& handle, at::TensorList saved, at::TensorList grads,
                      c10::ArrayRef<at::DimVector> shapes, c10::ArrayRef<double> numbers,
                      Set wanted) {
  // Making the helper op's lists shows in the time of a small call.
  if (is_unobserved()) return run_backward(handle, saved, grads, shapes, numbers, wanted);
  std::vector<std::vector<int64_t>> sizes;
  for (const at::DimVector& shape : shapes) sizes.emplace_back(shape.begin(), shape.end());
  return tensors_in(call_helper<backward_op>("torchops::_elementwise_backward",
                                             Formula::of(handle).serial, optionals(saved),
                                             optionals(grads), sizes, numbers, wanted));
}

TORCH_LIBRARY_FRAGMENT(torchops, m) {
  define_helper<forward_op>(
      m, "_elementwise_forward(int formula, Tensor[] inputs, float[] numbers) -> Tensor[]");
  define_helper<backward_op>(
      m,
      "_elementwise_backward(int formula, Tensor?[] saved, Tensor?[] grads, int[][] shapes,"
      " float[] numbers, int wanted) -> Tensor?[]");
}

}  // namespace torchops
