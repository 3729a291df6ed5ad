// The programs of layer norm and RMS norm. A layer norm centres its row, and an RMS norm takes the
// mean to be zero. With u = (x - mean) * rstd, the result is u * (offset + weight) + bias.
#pragma once

#include "row_program.h"

namespace torchops {

struct RowNormProgram : ProgramDefaults {
  static constexpr auto header = "ops/row_norm/programs.h";
  enum : int { kX, kWeight, kMean, kRstd, kNormSlots };
  enum : int { kInverseWidth, kOffset, kEps };  // the params
};

struct NormalizeRowSlots : RowNormProgram {
  enum : int { kBias = kNormSlots, kResidual, kSum, kOut, kSlots };
};

// With kAdds, it first writes x + residual, and normalises that sum as it was stored.
template <bool kCenters, bool kAdds>
struct NormalizeRow : NormalizeRowSlots {
  static constexpr RowUse kRowUse = RowUse::kSeveralSweeps;
  static constexpr int kReadBack = kAdds ? kSum : -1;
  static constexpr Role roles[kSlots] = {
      Role::kInput,
      Role::kBroadcast,
      only_if(kCenters, Role::kRowOutput),
      Role::kRowOutput,
      only_if(kCenters, Role::kBroadcast),
      only_if(kAdds, Role::kInput),
      only_if(kAdds, Role::kOutput),
      Role::kOutput,
  };

  template <class Row>
  static TORCHOPS_INLINE void run(Row& row) {
    using T = typename Row::Scalar;
    constexpr int kValue = kAdds ? kSum : kX;
    if constexpr (kAdds) {
      row.write(Slots<kSum>(), [](auto& f) { f[kSum] = f[kX] + f[kResidual]; });
    }

    const T share = row.param(kInverseWidth);
    T mean = 0, variance;
    if constexpr (kCenters) {
      // The corrected two-pass method: the distances from a first mean also show its own error.
      mean = share * row.sum([](auto& f) { return f[kValue]; });
      const auto sums = row.sum([&](auto& f) {
        const auto distance = f[kValue] - mean;
        return both(distance, distance * distance);
      });
      const T error = share * sums.first;
      mean += error;
      variance = share * sums.second - error * error;
      if (variance < 0) variance = 0;
      row.store(Slot<kMean>(), mean);
    } else {
      variance = share * row.sum([](auto& f) { return f[kValue] * f[kValue]; });
    }
    const T rstd = scalar::rsqrt(variance + row.param(kEps)), offset = row.param(kOffset);
    row.store(Slot<kRstd>(), rstd);

    row.write(Slots<kOut>(), [&](auto& f) {
      if constexpr (kCenters) {
        f[kOut] = fma((f[kValue] - mean) * rstd, f[kWeight] + offset, f[kBias]);
      } else {
        f[kOut] = f[kValue] * rstd * (f[kWeight] + offset);
      }
    });
  }
};

// x is what was normalised. kGradSum is the incoming gradient of the forward's sum.
struct RowNormBackwardSlots : RowNormProgram {
  enum : int { kGrad = kNormSlots, kGradWeight, kGradBias, kParameterSlots };
  enum : int { kGradSum = kParameterSlots, kGradX, kGradResidual, kGradientSlots };

  // The term u of this row.
  template <bool kCenters, class Row>
  static TORCHOPS_INLINE auto normalized(Row& row) {
    const auto rstd = row.read(Slot<kRstd>());
    if constexpr (kCenters) {
      // This product rounds as much as the stored mean did.
      const auto shift = -row.read(Slot<kMean>()) * rstd;
      return [rstd, shift](auto& f) { return fma(f[kX], rstd, shift); };
    } else {
      return [rstd](auto& f) { return f[kX] * rstd; };
    }
  }
};

// With h = grad * (offset + weight), x's gradient is rstd * (h - mean(h) - u * mean(h * u)). An RMS
// norm has no mean(h). The residual's gradient is the same, and has an output of its own only if it
// is of another dtype.
template <bool kCenters, bool kAdds>
struct RowNormGradients : RowNormBackwardSlots {
  static constexpr RowUse kRowUse = RowUse::kSeveralSweeps;
  static constexpr int kSlots = kGradientSlots;
  static constexpr Role roles[kSlots] = {
      Role::kInput,
      Role::kBroadcast,
      only_if(kCenters, Role::kRowInput),
      Role::kRowInput,
      Role::kInput,
      Role::kReduced,
      only_if(kCenters, Role::kReduced),
      only_if(kAdds, Role::kInput),
      Role::kOutput,
      Role::kOutput,
  };

  template <class Row>
  static TORCHOPS_INLINE void run(Row& row) {
    using T = typename Row::Scalar;
    const T rstd = row.read(Slot<kRstd>()), share = row.param(kInverseWidth);
    const auto u = normalized<kCenters>(row);
    const auto h = [offset = row.param(kOffset)](auto& f) {
      return f[kGrad] * (f[kWeight] + offset);
    };
    Both<T> sums;
    if constexpr (kCenters) {
      sums = row.sum([&](auto& f) { return both(h(f) * u(f), h(f)); });
    } else {
      sums.first = row.sum([&](auto& f) { return h(f) * u(f); });
    }
    const T slope = share * sums.first, level = share * sums.second;

    row.write(Slots<kGradX, kGradResidual, kGradWeight, kGradBias>(), [&](auto& f) {
      const auto through_u = fnma(u(f), slope, kCenters ? h(f) - level : h(f));
      f[kGradX] = kAdds ? fma(through_u, rstd, f[kGradSum]) : through_u * rstd;
      f[kGradResidual] = f[kGradX];
      f[kGradWeight] = f[kGrad] * u(f);
      f[kGradBias] = f[kGrad];
    });
  }
};

// The weight's and the bias's gradients alone, for rows that are too wide for a GPU's registers.
template <bool kCenters>
struct RowNormParameterGradients : RowNormBackwardSlots {
  static constexpr RowUse kRowUse = RowUse::kNoTotals;
  static constexpr int kSlots = kParameterSlots;
  static constexpr Role roles[kSlots] = {
      Role::kInput, Role::kUnused,  only_if(kCenters, Role::kRowInput), Role::kRowInput,
      Role::kInput, Role::kReduced, only_if(kCenters, Role::kReduced),
  };

  template <class Row>
  static TORCHOPS_INLINE void run(Row& row) {
    row.write(Slots<kGradWeight, kGradBias>(), [u = normalized<kCenters>(row)](auto& f) {
      f[kGradWeight] = f[kGrad] * u(f);
      f[kGradBias] = f[kGrad];
    });
  }
};

}  // namespace torchops
