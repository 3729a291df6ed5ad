// The finishing launches of batch and group norm, between the two passes of programs.h.
#pragma once

#include "finisher.h"
#include "program.h"

namespace torchops {

// Finds each set's mean and rstd, which is 1 / sqrt(variance + eps), and updates the running
// statistics. With no partial sums, it takes both from the running statistics.
struct FinishStatistics : Finishing {
  static constexpr auto header = "ops/norm/finishers.h";
  static constexpr int kFields = Moments::kFields;

  AnyVector mean, rstd;
  AnyVector running_mean, running_var;
  double set_size, momentum, eps;

  template <class Device>
  TORCHOPS_INLINE void prefetch(int, Index set) const {
    Device::prefetch(running_mean, set);
    Device::prefetch(running_var, set);
  }

  // That of the set's first task. See Note [Origins].
  template <class T>
  TORCHOPS_INLINE double origin(Index set) const {
    return partials.terms ? partials.at<T, kFields>(set, 0).field[Moments::kOriginField] : 0;
  }

  // Moves a task's sums from its own origin to the set's.
  template <class T>
  static TORCHOPS_INLINE Sums term(double origin, const Partial<T, kFields>& task) {
    const double shift = task.field[Moments::kOriginField] - origin;
    const double own = task.field[Moments::kSumField];
    const double sum = own + task.field[Moments::kCountField] * shift;
    return {sum, task.field[Moments::kSquaresField] + (own + sum) * shift};
  }

  template <class Device>
  TORCHOPS_INLINE Sums weighted(int, Index, Index, Sums sums) const {
    return sums;
  }

  // The mean and rstd.
  template <class Device>
  TORCHOPS_INLINE TwoValues solve(Index set, double origin, Sums sums) const {
    const auto [center, variance] = mean_and_variance<Device>(set, origin, sums);
    return {center, rstd_of<Device>(variance)};
  }

  template <class Device>
  TORCHOPS_INLINE void finish(int, Index set, double origin, Sums sums) const {
    const auto [center, variance] = mean_and_variance<Device>(set, origin, sums);
    Device::store(mean, set, center);
    Device::store(rstd, set, rstd_of<Device>(variance));
    if (partials.terms == 0 || !running_mean.data) return;
    update<Device>(running_mean, set, center);
    update<Device>(running_var, set, variance * set_size / (set_size - 1));
  }

 private:
  template <class Device>
  TORCHOPS_INLINE double rstd_of(double variance) const {
    return 1 / Device::sqrt(variance + eps);
  }
  template <class Device>
  TORCHOPS_INLINE TwoValues mean_and_variance(Index set, double origin, Sums sums) const {
    if (partials.terms == 0) {
      return {Device::load(running_mean, set), Device::load(running_var, set)};
    }
    const double distance = sums.first / set_size;
    const double rounded = sums.second / set_size - distance * distance;
    return {origin + distance, rounded < 0 ? 0 : rounded};
  }
  template <class Device>
  TORCHOPS_INLINE void update(const AnyVector& running, Index set, double value) const {
    Device::store(running, set, (1 - momentum) * Device::load(running, set) + momentum * value);
  }
};

// GradientSums leaves a total for each channel of each set. The first job adds up a set's channels,
// for the slope and the offset of InputGradient. The second adds up a channel's sets, for the
// gradients of the weight and the bias.
struct FinishGradients : Finishing {
  static constexpr auto header = "ops/norm/finishers.h";
  static constexpr int kFields = 2;
  enum : int { kOfSets, kOfChannels };

  AnyVector rstd, weight;
  AnyVector slope, offset, grad_weight, grad_bias;
  double set_size;
  Index sets_in_sample, channels_in_set;

  // The loop before has just read the weight and the rstds.
  template <class Device>
  static TORCHOPS_INLINE void prefetch(int, Index) {}

  template <class T>
  static TORCHOPS_INLINE double origin(Index) {
    return 0;
  }

  template <class T>
  static TORCHOPS_INLINE Sums term(double, const Partial<T, kFields>& task) {
    return {task.field[0], task.field[1]};
  }

  template <class Device>
  TORCHOPS_INLINE Sums weighted(int job, Index result, Index member, Sums sums) const {
    if (job == kOfChannels) {
      const Index set = member * sets_in_sample + result / channels_in_set;
      return {sums.first, sums.second * Device::load(rstd, set)};
    }
    const Index channel = result % sets_in_sample * channels_in_set + member;
    const double factor = weight.data ? Device::load(weight, channel) : 1;
    return {sums.first * factor, sums.second * factor};
  }

  // The slope and the offset.
  template <class Device>
  TORCHOPS_INLINE TwoValues solve(Index set, double, Sums sums) const {
    const double r = Device::load(rstd, set);
    return {-sums.second / set_size * r * r * r, -sums.first / set_size * r};
  }

  template <class Device>
  TORCHOPS_INLINE void finish(int job, Index i, double origin, Sums sums) const {
    if (job == kOfChannels) {
      if (grad_bias.data) Device::store(grad_bias, i, sums.first);
      if (grad_weight.data) Device::store(grad_weight, i, sums.second);
      return;
    }
    const TwoValues line = solve<Device>(i, origin, sums);
    Device::store(slope, i, line.first);
    Device::store(offset, i, line.second);
  }
};

}  // namespace torchops
