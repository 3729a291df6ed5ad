// A mask as a tensor: one bit for each element of another. See Note [Mask layout].
#pragma once

#include "runtime/checks.h"

namespace torchops {

// Memory for x's mask.
Tensor empty_mask(const Tensor& x);
// That a backward's mask fits its incoming gradient, `x`.
void check_mask(const char* op, const Tensor& mask, const Tensor& x);
// That an order of axes, which a mask's bits follow, names each of `rank` axes once.
void check_order(const char* op, at::IntArrayRef order, int64_t rank);
// In stock ops, 1 where a mask's bit is set and -1 elsewhere.
Tensor signs_of(const Tensor& mask, const Tensor& like, at::IntArrayRef order);

}  // namespace torchops
