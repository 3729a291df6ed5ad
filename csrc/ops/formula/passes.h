// The forward and the backward of a user's formula, below autograd. Each checks its tensors, and
// returns an empty list if a kernel cannot be compiled.
#pragma once

#include "ops/formula/formula.h"
#include "runtime/registration.h"

namespace torchops {

// The helper op `_elementwise_forward`, for the formula with this serial.
std::vector<Tensor> formula_forward(int64_t serial, at::TensorList inputs,
                                    c10::ArrayRef<double> numbers);

// The helper op `_elementwise_backward`. `saved` has each input, and then each output if any was
// saved. Those that were not are None, as is a gradient that does not exist, in `grads` and in the
// result. `shapes` are the inputs'.
MaybeTensors formula_backward(int64_t serial, const MaybeTensors& saved, const MaybeTensors& grads,
                              std::vector<std::vector<int64_t>> shapes,
                              c10::ArrayRef<double> numbers, Set wanted);

}  // namespace torchops
