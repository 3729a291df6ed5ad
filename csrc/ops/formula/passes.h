// The forward and the backward of a user's formula, below autograd.
#pragma once

#include "ops/formula/formula.h"

namespace torchops {

using Shapes = c10::SmallVector<at::IntArrayRef, kMaxInputs>;

// A call whose inputs have the formula's dtypes and device.
struct FormulaCall {
  const Tensor& handle;
  Formula& formula;
  at::TensorList inputs;  // in a backward, undefined unless held
  Shapes shapes;          // of all inputs
  c10::ArrayRef<double> numbers;
  at::TensorList outputs;  // in a backward, undefined unless saved; empty if none is

  // Each gives an empty list if a kernel cannot be compiled.
  std::vector<Tensor> forward() const;
  // A gradient that does not exist is undefined, in `grads` and in the result.
  std::vector<Tensor> backward(at::TensorList grads, Set wanted) const;

  // The shape that these inputs broadcast to.
  at::DimVector broadcast(Set members) const;
};

}  // namespace torchops
