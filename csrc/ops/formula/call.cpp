#include "ops/formula/call.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include <numeric>

#include "runtime/allocation.h"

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

// Whether a tensor can give the order of axes to a launch of this shape.
bool can_lead(const Tensor& tensor, at::IntArrayRef shape) {
  if (!tensor.defined() || tensor.sizes() != shape) return false;
  const at::IntArrayRef strides = tensor.strides();
  return tensor.is_non_overlapping_and_dense() ||
         std::find(strides.begin(), strides.end(), 0) == strides.end();
}

}  // namespace

c10::SmallVector<at::DimVector, 8> shapes_of(at::TensorList tensors) {
  c10::SmallVector<at::DimVector, 8> shapes;
  for (const Tensor& tensor : tensors) shapes.push_back(fixed(tensor.sym_sizes()));
  return shapes;
}

FormulaCall::FormulaCall(const Tensor& handle, c10::ArrayRef<at::DimVector> shapes,
                         const Settings& settings, bool is_meta)
    : formula(Formula::of(handle)),
      device(is_meta ? c10::kMeta : formula.device),
      views(formula.views(shapes, settings.views)),
      handle_(handle),
      shapes_(shapes),
      numbers_(settings.numbers),
      tensors_(saved + formula.outputs.size()) {
  TORCH_CHECK(numbers_.size() >= formula.params, formula.name, ": expected ", formula.params,
              " numbers, but got ", numbers_.size());
}

Tensor FormulaCall::checked(Named given, at::ScalarType dtype, at::IntArrayRef shape) const {
  const auto& [name, tensor] = given;
  check_memory(formula.name.c_str(), given);
  // The dispatcher resolves a lazy negation, but not within a list of optional tensors.
  TORCH_CHECK(!tensor.is_neg(), formula.name, ": ", name, " is a lazily negated view");
  TORCH_CHECK(tensor.device() == device, formula.name, ": the tensors must be on one device, but ",
              name, " is on ", tensor.device(), " and another on ", device);
  TORCH_CHECK(tensor.scalar_type() == dtype, formula.name, ": expected ", name, " of dtype ", dtype,
              ", but got ", tensor.scalar_type());
  Tensor taken = device.is_meta() ? at::empty_strided(fixed(tensor.sym_sizes()),
                                                      fixed(tensor.sym_strides()), tensor.options())
                                  : tensor;
  TORCH_CHECK(taken.sizes() == shape, formula.name, ": the backward expected ", name, " of shape ",
              shape, ", but got ", taken.sizes());
  return taken;
}

void FormulaCall::take_arguments(at::TensorList arguments) {
  for (size_t i = 0; i < inputs; ++i) {
    const auto& [name, dtype, argument] = formula.inputs[i];
    if (!arguments[argument].defined()) continue;
    tensors_[i] = checked({name.c_str(), arguments[argument]}, dtype, shapes_[argument]);
    if (!views[i].is_whole()) tensors_[i] = views[i].of(tensors_[i]);
  }
}

void FormulaCall::take(size_t slot, const Tensor& tensor, const Formula::Output& like) {
  if (!tensor.defined()) return;
  tensors_[slot] = checked({"a result or its gradient", tensor}, like.dtype,
                           formula.broadcast(views, like.shaped_by));
}

Groups FormulaCall::group(Set outputs) const {
  Groups groups;
  for (size_t i = 0; i < formula.outputs.size(); ++i) {
    if (!has(outputs, i)) continue;
    at::DimVector shape = formula.broadcast(views, formula.outputs[i].shaped_by);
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

// The first full-size tensor that is not expanded, among the inputs, the saved outputs and then the
// incoming gradients. Undefined if there is none.
Tensor FormulaCall::lead_of(at::IntArrayRef shape) const {
  const at::TensorList all = tensors_;
  for (const at::TensorList list :
       {all.slice(0, inputs), all.slice(saved), all.slice(inputs, gradients - inputs)}) {
    for (const Tensor& tensor : list) {
      if (can_lead(tensor, shape)) return tensor;
    }
  }
  return {};
}

bool FormulaCall::launch(const Group& group, Set wanted, Tensors& written, Batch* batch) const {
  const Request request{group.outputs, wanted};
  const auto [reads, writes] = formula.effects(handle_, request);
  const at::IntArrayRef shape = group.shape;
  const int64_t numel = c10::multiply_integers(shape);

  Set broadcast = 0;  // the inputs that are smaller than the loop
  for (size_t i = 0; i < inputs; ++i) {
    if (!has(reads, i) && !(wanted && has(writes, gradients + i))) continue;
    const at::IntArrayRef own = views[i].own_shape();
    // A custom backward may use an input that its forward did not.
    TORCH_CHECK(at::is_expandable_to(own, shape), formula.name, ": the backward uses ",
                formula.inputs[i].name, " of shape ", own,
                ", which does not broadcast to the result's, ", shape);
    const bool lacks_axes = own.size() < shape.size() && numel <= kSmallCall;
    if ((numel ? c10::multiply_integers(own) != numel : own != shape) || lacks_axes)
      broadcast |= only(i);
  }

  const Tensor lead = formula.contiguous && !wanted ? Tensor() : lead_of(shape);
  at::DimVector order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  if (lead.defined()) order = axis_order(lead);
  const auto allocate = [&](at::IntArrayRef own, at::ScalarType dtype, bool is_reduced) {
    const at::TensorOptions options = at::device(device).dtype(dtype);
    if (is_reduced) return at::empty(own, options);
    const Tensor dense =
        lead.defined() && lead.is_non_overlapping_and_dense()
            ? unfilled_like(lead, dtype)
            : unfilled(c10::fromIntArrayRefKnownNonNegative(shape), order, options);
    return own.size() == shape.size() ? dense : dense.view(own);
  };

  const size_t first_written = wanted ? gradients : inputs;
  const size_t slots = first_written + written.size() +
                       (wanted && formula.saved_outputs ? formula.outputs.size() : 0);
  std::array<Role, kMaxSlots> roles;
  for (size_t slot = 0; slot < slots; ++slot) {
    const bool is_smaller = has(broadcast | broadcast << gradients, slot);
    roles[slot] = Role::kUnused;
    if (has(reads, slot)) {
      TORCH_CHECK(tensors_[slot].defined(), formula.name, ": a tensor that it reads is None");
      roles[slot] = is_smaller ? Role::kBroadcast : Role::kInput;
    } else if (const size_t i = slot - first_written; has(writes, slot)) {
      roles[slot] = is_smaller ? Role::kReduced : Role::kOutput;
      if (!written[i].defined()) {
        written[i] = wanted ? allocate(views[i].own_shape(), formula.inputs[i].dtype, is_smaller)
                            : allocate(shape, formula.outputs[i].dtype, false);
      }
      if (is_smaller && numel == 0) written[i].zero_();
    }
  }
  if (numel == 0 || !writes || device.is_meta()) return true;

  const at::ScalarType of_first = formula.outputs[__builtin_ctzll(group.outputs)].dtype;
  const at::ScalarType narrowest = is_float(of_first) ? of_first : at::kFloat;
  Launch launch({"elementwise", formula.name, wanted != 0}, {roles.data(), slots},
                numbers_.slice(0, formula.params), formula.in_float64 ? at::kDouble : narrowest,
                device, shape, order);
  for (size_t slot = 0; slot < slots; ++slot) {
    launch.with(slot, has(writes, slot) ? written[slot - first_written] : tensors_[slot]);
  }
  const Set pairs = launch.join_pairs();
  const auto find = [&](KernelKind kind, const RowShape& rows, DType dtype) {
    return formula.kernel(handle_, request, broadcast, pairs, kind, rows, dtype);
  };
  return batch ? batch->add(launch, formula.params, find) : launch.run(find);
}

}  // namespace torchops
