// One pass of a formula, below autograd: its checked tensors, and the launches that they make.
#pragma once

#include "ops/formula/formula.h"
#include "runtime/launch.h"

namespace torchops {

// The outputs of one shape, which one launch computes. Most formulas have a single group.
struct Group {
  at::DimVector shape;
  Set outputs;
};
using Groups = c10::SmallVector<Group, 1>;

class FormulaCall {
 public:
  // `shapes` are the arguments'. On the meta device results are allocated, and nothing is launched.
  FormulaCall(const Tensor& handle, c10::ArrayRef<at::DimVector> shapes, const Settings& settings,
              bool is_meta);

  Formula& formula;
  const c10::Device device;
  const Views views;  // one for each input
  // The first slot after the inputs, after the outputs, and after the gradients of the inputs.
  const size_t inputs = views.size(), gradients = inputs + formula.outputs.size(),
               saved = gradients + inputs;

  // Each checks what it is given, and puts it in its slots. An undefined tensor is passed over.
  void take_arguments(at::TensorList arguments);
  void take(size_t slot, const Tensor& tensor, const Formula::Output& like);
  const Tensor& operator[](size_t slot) const { return tensors_[slot]; }

  Groups group(Set outputs) const;
  // Runs the program for one group: its forward, or if any gradient is `wanted`, its backward.
  // `written` has a place for each output, or for each input's gradient. Where the program writes
  // one that is undefined, it is allocated. With a `batch`, the launch waits there. Returns false
  // if there is no kernel.
  bool launch(const Group& group, Set wanted, Tensors& written, Batch* batch = nullptr) const;

 private:
  Tensor checked(Named tensor, at::ScalarType dtype, at::IntArrayRef shape) const;
  Tensor lead_of(at::IntArrayRef shape) const;

  const Tensor& handle_;
  const c10::ArrayRef<at::DimVector> shapes_;
  const c10::ArrayRef<double> numbers_;
  c10::SmallVector<Tensor, 16> tensors_;  // those that may be read, by slot
};

// The shapes of tensors as numbers, which fixes any that are symbolic.
c10::SmallVector<at::DimVector, 8> shapes_of(at::TensorList tensors);

}  // namespace torchops
