#include "ops/formula/views.h"

#include <c10/util/safe_numerics.h>

namespace torchops {

View::View(const char* op, at::IntArrayRef& words, at::IntArrayRef argument) {
  const auto next = [&] {
    TORCH_CHECK(!words.empty(), op, ": a view's description is cut short");
    const int64_t word = words[0];
    words = words.slice(1);
    return word;
  };
  const int64_t rank = next(), axes = argument.size();
  if (rank < 0) {
    shape_ = argument;
    return;
  }
  Parts& parts = parts_.emplace();
  at::DimVector reach(axes);  // how far past its start it goes
  bool fits = true, is_empty = false;
  for (int64_t axis = 0; axis < rank; ++axis) {
    const int64_t size = next(), along = next(), step = next();
    int64_t span = 0;
    fits &= size >= 0 && along >= -1 && along < axes && step >= 0;
    fits = fits && !c10::mul_overflows(std::max<int64_t>(size - 1, 0), step, &span);
    if (fits && along >= 0) fits = span < argument[along] - reach[along];
    if (fits && along >= 0) reach[along] += span;
    is_empty |= size == 0;
    shape_.push_back(size);
    parts.own_shape.push_back(along < 0 ? std::min<int64_t>(size, 1) : size);
    parts.along.push_back(along);
    parts.steps.push_back(step);
  }
  for (int64_t axis = 0; axis < axes; ++axis) {
    const int64_t start = parts.starts.emplace_back(next());
    fits &= is_empty ? start == 0 : start >= 0 && start < argument[axis] - reach[axis];
  }
  TORCH_CHECK(fits, op, ": a view of shape ", shape(), " does not fit an argument of shape ",
              argument);
}

Tensor View::of(const Tensor& tensor) const {
  if (!parts_) return tensor;
  const auto& [own_shape, along, steps, starts] = *parts_;
  const at::IntArrayRef given = tensor.strides();
  int64_t offset = tensor.storage_offset();
  for (size_t axis = 0; axis < starts.size(); ++axis) offset += starts[axis] * given[axis];
  // An axis of one element takes the stride that it would have in a contiguous tensor.
  at::DimVector strides(along.size());
  for (int64_t axis = along.size(), dense = 1; axis-- > 0;) {
    strides[axis] = along[axis] < 0 ? dense : steps[axis] * given[along[axis]];
    dense = std::max<int64_t>(strides[axis] * own_shape[axis], 1);
  }
  return tensor.as_strided(own_shape, strides, offset);
}

}  // namespace torchops
