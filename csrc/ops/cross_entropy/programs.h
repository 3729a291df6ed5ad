// The programs of cross-entropy. A row has V logits x and a target t. With p = softmax(x), the
// classes' weights w and the label smoothing s, its loss is
//
//   -(1 - s) * w[t] * log(p[t]) - s / V * sum(w * log(p))
#pragma once

#include "math/distributions.h"
#include "row_program.h"

namespace torchops {

struct LossProgram : ProgramDefaults {
  static constexpr auto header = "ops/cross_entropy/programs.h";
  static constexpr RowUse kRowUse = RowUse::kOneSweep;
  // Both weight slots have the same tensor: one gives all its elements, and one the target's.
  // A backward finds p from the row's largest logit, and from a factor that has 1 / sum(exp) in it.
  // Their sum as one logarithm would lose the second beside large logits.
  enum : int { kLogits, kTarget, kWeights, kWeightOfTarget, kLargest, kFactor, kLossSlots };
  // The params: 1 - s, s / V, and ignore_index in three parts that a float holds exactly.
  enum : int { kSharpness, kSmoothing, kIgnored, kIgnoredParts = 3, kIgnoredBits = 22 };

  // Whether the row has a loss. A target that is out of range is not used.
  template <class Row>
  static TORCHOPS_INLINE bool counts(Row& row, Index target) {
    unsigned long long ignored = 0;
    TORCHOPS_UNROLL
    for (int i = 0; i < kIgnoredParts; ++i) {
      ignored = ignored << kIgnoredBits | static_cast<int>(row.param(kIgnored + i));
    }
    if (target == static_cast<Index>(ignored)) return false;
    const bool is_class = target >= 0 && target < row.width();
    row.require(is_class, "torchops.cross_entropy: a target is out of bounds");
    return is_class;
  }

  template <class V>
  static TORCHOPS_INLINE V exp_of_gap(const V& logits, typename V::Scalar largest) {
    return exp2((logits - largest) * V(kLog2e));
  }
};

// What some logits add to their row's softmax: the sum of exp(x - largest). With smoothing, also
// the sums of w, and of w * (largest - x).
template <class T, bool kSmooths>
struct Exponentials {
  // It is finite even if all logits are -inf, so that their gaps from it are not NaN.
  T largest = scalar::kLowest<T>, sum = 0;
  T weight = 0, gaps = 0;

  friend TORCHOPS_INLINE Exponentials operator+(const Exponentials& a, const Exponentials& b) {
    const bool is_ordered = a.largest >= b.largest;
    const Exponentials high = is_ordered ? a : b, low = is_ordered ? b : a;
    const T gap = high.largest - low.largest;
    Exponentials total{high.largest, high.sum + low.sum * scalar::exp(-gap)};
    if constexpr (kSmooths) {
      total.weight = a.weight + b.weight;
      total.gaps = a.gaps + b.gaps + (low.weight == 0 ? 0 : low.weight * gap);
    }
    return total;
  }
};

struct RowLossSlots : LossProgram {
  // A row's count is what it adds to the divisor of a mean.
  enum : int { kLoss = kLossSlots, kCount, kSlots };
};

template <bool kSmooths>
struct RowLoss : RowLossSlots {
  static constexpr Role roles[kSlots] = {
      Role::kInput,     Role::kRowInput,  only_if(kSmooths, Role::kBroadcast),
      Role::kRowInput,  Role::kRowOutput, Role::kRowOutput,
      Role::kRowOutput, Role::kRowOutput,
  };

  template <class Row>
  static TORCHOPS_INLINE void run(Row& row) {
    using T = typename Row::Scalar;
    T largest = 0, factor = 0, loss = 0, count = 0;
    if (const Index target = row.read_index(Slot<kTarget>()); counts(row, target)) {
      count = row.read(Slot<kWeightOfTarget>(), target);
      const T logit = row.read(Slot<kLogits>(), target);
      const auto all = row.reduce([](auto& piece) {
        Exponentials<T, kSmooths> part{piece.largest([](auto& f) { return f[kLogits]; })};
        part.sum = piece.sum([&](auto& f) { return exp_of_gap(f[kLogits], part.largest); });
        if constexpr (kSmooths) {
          const auto sums = piece.sum([&](auto& f) {
            return both(f[kWeights], f[kWeights] * (part.largest - f[kLogits]));
          });
          part.weight = sums.first, part.gaps = sums.second;
        }
        return part;
      });
      const T log_sum = scalar::log(all.sum), smoothing = row.param(kSmoothing);
      T weight = row.param(kSharpness) * count;  // of all the logarithms together
      largest = all.largest;
      loss = weight * ((largest - logit) + log_sum);
      if constexpr (kSmooths) {
        loss += smoothing * (all.gaps + all.weight * log_sum);
        weight += smoothing * all.weight;
      }
      factor = weight / all.sum;
    }
    row.store(Slot<kLargest>(), largest);
    row.store(Slot<kFactor>(), factor);
    row.store(Slot<kLoss>(), loss);
    row.store(Slot<kCount>(), count);
  }
};

// The sum or the mean of the rows' losses, which are its one row.
struct TotalLoss : ProgramDefaults {
  static constexpr auto header = "ops/cross_entropy/programs.h";
  static constexpr RowUse kRowUse = RowUse::kOneSweep;
  enum : int { kLosses, kCounts, kTotal, kDivisor, kSlots };
  enum : int { kIsMean };  // the param
  static constexpr Role roles[kSlots] = {Role::kInput, Role::kInput, Role::kRowOutput,
                                         Role::kRowOutput};

  template <class Row>
  static TORCHOPS_INLINE void run(Row& row) {
    const auto sums = row.reduce([](auto& piece) {
      const auto part = piece.sum([](auto& f) { return both(f[kLosses], f[kCounts]); });
      return Both<double>{part.first, part.second};
    });
    const double divisor = row.param(kIsMean) ? sums.second : 1;
    row.store(Slot<kTotal>(), sums.first / divisor);
    row.store(Slot<kDivisor>(), divisor);
  }
};

struct LogitGradientSlots : LossProgram {
  enum : int { kGrad = kLossSlots, kDivisor, kGradLogits, kSlots };
};

// A logit's gradient is factor * exp(x - largest) - s / V * w, less (1 - s) * w[t] at the target.
template <bool kSmooths>
struct LogitGradients : LogitGradientSlots {
  static constexpr Role roles[kSlots] = {
      Role::kInput,    Role::kRowInput, only_if(kSmooths, Role::kBroadcast),
      Role::kRowInput, Role::kRowInput, Role::kRowInput,
      Role::kRowInput, Role::kRowInput, Role::kOutput,
  };

  template <class Row>
  static TORCHOPS_INLINE void run(Row& row) {
    using T = typename Row::Scalar;
    const Index target = row.read_index(Slot<kTarget>());
    const T scale = row.read(Slot<kGrad>()) / row.read(Slot<kDivisor>());
    const T largest = row.read(Slot<kLargest>()), factor = row.read(Slot<kFactor>());
    if (!counts(row, target)) {
      return row.write(Slots<kGradLogits>(), [](auto& f) { f[kGradLogits] = T(0); });
    }
    const T logit = row.read(Slot<kLogits>(), target), smoothing = row.param(kSmoothing);
    const T weight = row.read(Slot<kWeightOfTarget>(), target);

    row.write(Slots<kGradLogits>(), [&](auto& f) {
      const auto exponential = exp_of_gap(f[kLogits], largest);
      if constexpr (kSmooths) {
        f[kGradLogits] = fnma(f[kWeights], smoothing, exponential * factor) * scale;
      } else {
        f[kGradLogits] = exponential * (factor * scale);
      }
    });
    const T pull = (row.param(kSharpness) + smoothing) * weight;
    row.replace(Slot<kGradLogits>(), target,
                (factor * scalar::exp(logit - largest) - pull) * scale);
  }
};

}  // namespace torchops
