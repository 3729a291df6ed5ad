// The arguments of cross_entropy, and its fused forward and backward below autograd.
#pragma once

#include <ATen/core/Reduction.h>

#include "runtime/checks.h"

namespace torchops {

struct Loss {
  Tensor logits, target, weight;  // the weight may be undefined
  int64_t ignore_index = -100;
  int64_t reduction = at::Reduction::Mean;
  double smoothing = 0;

  // Checks what the kernels take: logits of [N, V], and N class indices of int64.
  void check(const char* op) const;
};

// Returns the loss, and the statistics: two values for each row, and then any divisor of the total.
Tensors loss_forward(const Loss& loss, at::ScalarType dtype);

// Returns the logits' gradient.
Tensor loss_backward(const Tensor& grad, const Loss& saved, const Tensor& statistics);

}  // namespace torchops
