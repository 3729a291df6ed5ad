// A norm's input as its loops see it: [N, sets of a sample, channels of a set, *spatial]. A batch
// norm has one channel in a set, and the same sets in every sample.
#pragma once

#include "ops/norm/norm.h"
#include "ops/norm/programs.h"
#include "runtime/launch.h"

namespace torchops {

class Sets {
 public:
  // `order` is that in which the loops take the axes of x, which must have elements.
  Sets(const Norm& norm, at::IntArrayRef order)
      : count(norm.sets().expect_int()),
        size(norm.x.numel() / count),
        channels(norm.x.size(1)),
        channels_in_set(norm.groups ? channels / *norm.groups : 1),
        samples(norm.groups ? norm.x.size(0) : 1),
        norm_(norm),
        shape_(norm.x.sizes()) {
    shape_[1] /= channels_in_set;
    shape_.insert(shape_.begin() + 2, channels_in_set);
    for (const int64_t axis : order) {
      order_.push_back(axis + (axis > 1));
      if (axis == 1) order_.push_back(2);
    }
  }

  const int64_t count, size;  // how many sets there are, and the elements of each
  const int64_t channels, channels_in_set;
  const int64_t samples;  // that have sets of their own

  // Each of these gives a stride for each axis of the loops.

  at::DimVector full(const Tensor& tensor) const {
    if (!tensor.defined()) return {};
    at::DimVector strides(tensor.strides());
    strides.insert(strides.begin() + 1, strides[1] * channels_in_set);
    return strides;
  }
  at::DimVector per_channel(const Tensor& vector) const {
    const int64_t stride = vector.defined() ? vector.stride(0) : 0;
    return leading(0, stride * channels_in_set, stride);
  }
  at::DimVector per_set() const { return leading(norm_.groups.value_or(0), 1, 0); }
  at::DimVector per_channel_of_set() const {
    return leading(norm_.groups ? channels : 0, channels_in_set, 1);
  }
  at::DimVector mask() const {
    at::DimVector strides(shape_.size());
    int64_t dense = 1;
    for (auto axis = order_.rbegin(); axis != order_.rend(); dense *= shape_[*axis++]) {
      strides[*axis] = dense;
    }
    return strides;
  }

  // See Note [Bands]. The bands are the slowest axes along which the sets differ, as far as they
  // come in the order of the sets' numbers. For an input of [N, C, H, W] in G groups:
  //
  //                              repeats    count    length
  //   group norm, contiguous     1          N * G    C / G * H * W
  //   group norm, channels_last  1          N        C * H * W
  //   batch norm, contiguous     N          C        H * W
  Bands bands() const {
    Bands bands{1, 1, norm_.x.numel()};
    int64_t next = norm_.groups ? 0 : 1;  // the next axis along which the sets differ
    for (const int64_t axis : order_) {
      while (next < 2 && shape_[next] == 1) ++next;
      if (shape_[axis] == 1) continue;
      const bool has_sets = axis == next && next < 2;
      if (!has_sets && (norm_.groups || bands.count > 1)) break;
      (has_sets ? bands.count : bands.repeats) *= shape_[axis];
      bands.length /= shape_[axis];
      next += has_sets;
    }
    return bands;
  }

  // A pass that has been given x, which is the first slot of all these programs.
  Launch pass(const Label& label, const ProgramInfo& program) const {
    const BoundFunction& act = norm_.act;
    Launch launch(label, program, {act.values[0], act.values[1], double(act.function)}, norm_.x,
                  shape_, order_);
    launch.with_strides(NormProgram::kX, norm_.x, full(norm_.x));
    return launch;
  }
  // The same with all the slots of z. `statistics` has a row of means, and one of rstds.
  Launch pass(const Label& label, const ProgramInfo& program, const Tensor& statistics) const {
    using S = NormProgram;
    Launch launch = pass(label, program);
    launch.with_strides(S::kMean, statistics, per_set())
        .with_strides(S::kRstd, statistics, per_set(), count)
        .with(S::kWeight, {}, kNoDim, /*number=*/1)
        .with_strides(S::kWeight, norm_.weight, per_channel(norm_.weight))
        .with_strides(S::kBias, norm_.bias, per_channel(norm_.bias));
    return launch;
  }

 private:
  at::DimVector leading(int64_t sample, int64_t set, int64_t channel) const {
    at::DimVector strides{sample, set, channel};
    strides.resize(shape_.size());
    return strides;
  }

  const Norm& norm_;
  at::DimVector shape_, order_;
};

}  // namespace torchops
