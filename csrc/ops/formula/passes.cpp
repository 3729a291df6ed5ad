#include "ops/formula/passes.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>

#include <numeric>

#include "runtime/allocation.h"
#include "runtime/launch.h"

namespace torchops {
namespace {

// Up to this size, a [D] beside a [1, D] is taken as broadcast, which it is for any other batch
// size, and so needs no kernel of its own.
constexpr int64_t kSmallCall = 1 << 16;

// The outputs of one shape, which one launch computes. Most formulas have a single group.
struct Group {
  at::DimVector shape;
  Set outputs;
};

c10::SmallVector<Group, 1> group(const FormulaCall& call, Set outputs) {
  c10::SmallVector<Group, 1> groups;
  for (size_t i = 0; i < call.formula.outputs.size(); ++i) {
    if (!has(outputs, i)) continue;
    at::DimVector shape = call.broadcast(call.formula.outputs[i].shaped_by);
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

// The launch for one group. It allocates what the program writes.
class FormulaLaunch {
 public:
  FormulaLaunch(const FormulaCall& call, const Group& group, Set wanted, at::TensorList grads)
      : call_(call),
        inputs_(call.shapes.size()),
        gradients_(inputs_ + call.formula.outputs.size()),
        saved_(gradients_ + inputs_),
        shape_(group.shape),
        numel_(c10::multiply_integers(shape_)),
        request_{group.outputs, wanted},
        effects_(call.formula.effects(call.handle, request_)) {
    for (size_t slot = 0; slot < gradients_; ++slot) {
      if (!has(effects_.reads, slot)) continue;
      tensors_[slot] = slot < inputs_ ? call.inputs[slot] : grads[slot - inputs_];
    }
    for (size_t i = 0; i < call.outputs.size(); ++i) {
      if (has(effects_.reads, saved_ + i)) tensors_[saved_ + i] = call.outputs[i];
    }
    for (size_t i = 0; i < inputs_; ++i) {
      const bool used = has(effects_.reads, i) || has(effects_.writes, gradients_ + i);
      if (!used) continue;
      // A custom backward may use an input that its forward did not.
      TORCH_CHECK(at::is_expandable_to(call.shapes[i], shape_), call.formula.name,
                  ": the backward uses an argument of shape ", call.shapes[i],
                  ", which does not broadcast to the result's, ", shape_);
      if (is_broadcast(call.shapes[i])) sides_ |= only(i);
    }
    choose_order(grads);
  }

  bool run() {
    const Formula& formula = call_.formula;
    const size_t slots = request_.wanted ? saved_ + call_.outputs.size() : gradients_;
    std::array<Role, kMaxSlots> roles{};
    for (size_t slot = 0; slot < slots; ++slot) {
      const bool side = has(sides_ | sides_ << gradients_, slot);
      if (has(effects_.reads, slot)) roles[slot] = side ? Role::kBroadcast : Role::kInput;
      if (has(effects_.writes, slot)) {
        roles[slot] = side ? Role::kReduced : Role::kOutput;
        tensors_[slot] = allocate(slot, side);
        if (numel_ == 0) tensors_[slot].zero_();
      }
    }
    if (numel_ == 0 || !effects_.writes) return true;

    size_t first = 0;
    while (!has(request_.outputs, first)) ++first;
    Launch launch({"elementwise", formula.name, request_.wanted != 0}, {roles.data(), slots},
                  call_.numbers.slice(0, formula.params),
                  formula.in_float64 ? at::kDouble : formula.outputs[first].dtype, formula.device,
                  shape_, order_);
    for (size_t slot = 0; slot < slots; ++slot) {
      const bool side = roles[slot] == Role::kBroadcast || roles[slot] == Role::kReduced;
      side ? launch.side(slot, tensors_[slot], std::nullopt) : launch.full(slot, tensors_[slot]);
    }
    return launch.run([&](KernelKind kind, DType dtype) {
      return call_.formula.kernel(call_.handle, request_, sides_, kind, dtype);
    });
  }

  Tensor& output(size_t i) { return tensors_[inputs_ + i]; }
  Tensor& gradient(size_t i) { return tensors_[gradients_ + i]; }

 private:
  bool is_broadcast(at::IntArrayRef shape) const {
    return c10::multiply_integers(shape) != numel_ ||
           (shape.size() < shape_.size() && numel_ <= kSmallCall);
  }

  // That of the first full-size operand that is not expanded, unless the outputs must be
  // contiguous.
  void choose_order(at::TensorList grads) {
    order_.resize(shape_.size());
    std::iota(order_.begin(), order_.end(), 0);
    if (call_.formula.contiguous && !request_.wanted) return;
    for (const at::TensorList list : {call_.inputs, call_.outputs, grads}) {
      for (const Tensor& tensor : list) {
        if (!tensor.defined() || tensor.sizes() != at::IntArrayRef(shape_)) continue;
        if (tensor.is_non_overlapping_and_dense()) {
          lead_ = &tensor;
          order_ = axis_order(tensor);
          return;
        }
        const at::IntArrayRef strides = tensor.strides();
        if (std::find(strides.begin(), strides.end(), 0) != strides.end()) continue;
        order_ = axis_order(tensor);
        return;
      }
    }
  }

  Tensor allocate(size_t slot, bool side) const {
    const Formula& formula = call_.formula;
    const bool is_output = slot < gradients_;
    const at::TensorOptions options = at::device(formula.device)
                                          .dtype(is_output ? formula.outputs[slot - inputs_].dtype
                                                           : formula.inputs[slot - gradients_]);
    const at::IntArrayRef shape = is_output ? shape_ : call_.shapes[slot - gradients_];
    if (side) return at::empty(shape, options);
    const Tensor dense =
        lead_ ? unfilled_strided(shape_, lead_->strides(), options)
              : unfilled(c10::fromIntArrayRefKnownNonNegative(shape_), order_, options);
    return shape.size() == shape_.size() ? dense : dense.view(shape);
  }

  const FormulaCall& call_;
  // The first slot after the inputs, after the outputs, and after the gradients of the inputs.
  const size_t inputs_, gradients_, saved_;
  const at::IntArrayRef shape_;
  const int64_t numel_;
  const Request request_;
  const Effects effects_;
  std::array<Tensor, kMaxSlots> tensors_;
  Set sides_ = 0;
  at::DimVector order_;
  const Tensor* lead_ = nullptr;  // a dense tensor of the loop's shape and order
};

}  // namespace

at::DimVector FormulaCall::broadcast(Set members) const {
  at::DimVector result;
  for (size_t i = 0; i < shapes.size(); ++i) {
    if (!has(members, i)) continue;
    const at::IntArrayRef shape = shapes[i];
    if (shape.size() > result.size())
      result.insert(result.begin(), shape.size() - result.size(), 1);
    int64_t* last = result.end() - shape.size();
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (last[axis] == 1) last[axis] = shape[axis];
      TORCH_CHECK(shape[axis] == 1 || shape[axis] == last[axis], formula.name,
                  ": the tensor arguments must broadcast together, but one of shape ", shape,
                  " meets earlier ones of shape ", broadcast(members & (only(i) - 1)));
    }
  }
  return result;
}

std::vector<Tensor> FormulaCall::forward() const {
  std::vector<Tensor> outputs(formula.outputs.size());
  for (const Group& same : group(*this, only(outputs.size()) - 1)) {
    FormulaLaunch launch(*this, same, 0, {});
    if (!launch.run()) return {};
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (has(same.outputs, i)) outputs[i] = std::move(launch.output(i));
    }
  }
  return outputs;
}

std::vector<Tensor> FormulaCall::backward(at::TensorList grads, Set wanted) const {
  Set present = 0;
  for (size_t i = 0; i < grads.size(); ++i) {
    if (grads[i].defined() && (formula.outputs[i].reaches & wanted)) present |= only(i);
  }
  std::vector<Tensor> results(shapes.size());
  for (const Group& same : group(*this, present)) {
    FormulaLaunch launch(*this, same, wanted, grads);
    if (!launch.run()) return {};
    for (size_t i = 0; i < results.size(); ++i) {
      Tensor& part = launch.gradient(i);
      if (part.defined())
        results[i] = results[i].defined() ? results[i].add_(part) : std::move(part);
    }
  }
  return results;
}

}  // namespace torchops
