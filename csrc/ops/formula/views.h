// The views that a formula makes of its arguments, such as `x[:, None]` or a part of `x.chunk(4)`.
#pragma once

#include <ATen/core/DimVector.h>

#include "runtime/checks.h"

namespace torchops {

// A view in terms of its argument's indices, and not of its strides. So it can be laid over the
// argument in any layout, and over the argument's gradient too.
class View {
 public:
  // Reads one from the front of `words`, as torchops/_elementwise/shapes.py wrote it: its rank,
  // three words for each axis, and where it starts along each axis of the argument. A rank of -1
  // stands for the argument itself.
  View(const char* op, at::IntArrayRef& words, at::IntArrayRef argument);
  explicit View(at::IntArrayRef argument) : shape_(argument) {}

  bool is_whole() const { return !parts_; }
  // Its shape in the formula.
  at::IntArrayRef shape() const { return shape_; }
  // The same before any `expand`. A gradient is summed down to this.
  at::IntArrayRef own_shape() const { return parts_ ? parts_->own_shape : shape_; }
  // The view, of own_shape(), of a tensor that has the argument's shape.
  Tensor of(const Tensor& tensor) const;

 private:
  struct Parts {
    at::DimVector own_shape;
    at::DimVector along;  // for each axis, the argument's that it runs along; -1 if expanded
    at::DimVector steps;  // and how many of that one's positions it moves at a time
    at::DimVector starts;
  };

  at::DimVector shape_;
  std::optional<Parts> parts_;
};

using Views = c10::SmallVector<View, 4>;

}  // namespace torchops
