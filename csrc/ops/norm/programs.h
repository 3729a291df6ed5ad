// The programs of batch and group norm. Both normalise sets of elements: a batch norm's set is a
// channel, and a group norm's is a group of one sample. With z = (x - mean) * rstd * weight + bias,
// the result is act(z + residual).
//
//              first pass      finishing launch    second pass
//   forward    Moments         FinishStatistics    Normalize
//   backward   GradientSums    FinishGradients     InputGradient
#pragma once

#include "functions/fixed.h"
#include "program.h"

namespace torchops {

// The slots of z. The mean and rstd have a value for each set, and the next two for each channel.
struct NormProgram : ProgramDefaults {
  static constexpr auto header = "ops/norm/programs.h";
  static constexpr bool kSlowToStart = true;
  enum : int { kX, kMean, kRstd, kWeight, kBias, kNormSlots };
  // After the function's own params comes its place in the catalogue.
  static constexpr int kFunctionParam = kMaxFunctionParams;

  template <class F>
  static TORCHOPS_INLINE auto centered(F& f) {
    return f[kX] - f[kMean];
  }
  template <class F>
  static TORCHOPS_INLINE auto scale(F& f) {
    return f[kRstd] * f[kWeight];
  }
  // The mean is not folded into the bias, where a large one would cancel.
  template <class F>
  static TORCHOPS_INLINE auto z(F& f) {
    return fma(centered(f), scale(f), f[kBias]);
  }
  template <class F>
  static TORCHOPS_INLINE int function(const F& f) {
    return static_cast<int>(f.params[kFunctionParam]);
  }
};

struct NormalizeSlots : NormProgram {
  enum : int { kResidual = kNormSlots, kOut, kMask, kSlots };
  // The first of the two slots whose values the finisher solves for.
  static constexpr int kSolved = kMean;
};

// F is a Fixed, or AnyFunction. Only beside a residual does a backward need a mask.
template <class F, bool kHasResidual>
struct Normalize : NormalizeSlots {
  static constexpr bool kApproximates = F::kMayBeSmooth, kNeedsRegisters = F::kNeedsRegisters;
  static constexpr bool kMasks = kHasResidual && F::kMayHaveMask;
  static constexpr Role roles[kSlots] = {
      Role::kInput,     Role::kBroadcast,
      Role::kBroadcast, Role::kBroadcast,
      Role::kBroadcast, only_if(kHasResidual, Role::kInput),
      Role::kOutput,    only_if(kMasks, Role::kMaskOut),
  };

  template <class V>
  static TORCHOPS_INLINE void apply(Frame<V, kSlots>& f) {
    V argument = z(f);
    if constexpr (kHasResidual) argument = argument + f[kResidual];
    const auto result = F::value(function(f), argument, f.params[0], f.params[1]);
    f[kOut] = result.value;
    if constexpr (kMasks) f.mask = result.passes;
  }
};

// kKept is the residual or the forward's output. Each program has only some of the later slots.
struct NormBackwardSlots : NormProgram {
  enum : int { kGrad = kNormSlots, kGradX, kKept, kMask, kGradZ, kSum, kDot, kAllSlots };
  enum : int { kSlope = kKept, kOffset, kInputGradientSlots };
};

// The ways from the incoming gradient to z's. This one makes the function's argument again.
template <class F, bool kHasResidual>
struct ByArgument : NormBackwardSlots {
  static constexpr bool kApproximates = F::kMayBeSmooth;
  static constexpr bool kReadsZ = F::kMayBeSmooth || F::kMayHaveMask;
  static constexpr bool kReadsKept = kHasResidual, kReadsMask = false;

  template <class Frame>
  static TORCHOPS_INLINE auto grad_z(Frame& f) {
    auto argument = kReadsZ ? z(f) : f[kGrad];
    if constexpr (kHasResidual) argument = argument + f[kKept];
    return F::gradients(function(f), f[kGrad], argument, f.params[0], f.params[1]).x;
  }
};

template <class Slopes>
struct ByMask : NormBackwardSlots {
  static constexpr bool kReadsZ = false, kReadsKept = false, kReadsMask = true;

  template <class Frame>
  static TORCHOPS_INLINE auto grad_z(Frame& f) {
    const typename Frame::V first(f.params[0]);
    return select(f.mask, sloped<Slopes::on>(f[kGrad], first),
                  sloped<Slopes::off>(f[kGrad], first));
  }
};

// relu's output can stand for its argument. For the others, see Note [Derivatives from the output].
template <class F>
struct ByOutput : NormBackwardSlots {
  static constexpr bool kReadsZ = false, kReadsKept = true, kReadsMask = false;

  template <class Frame>
  static TORCHOPS_INLINE auto grad_z(Frame& f) {
    if constexpr (F::form == Derivative::kTwoValued) {
      return Fixed<F>::gradients(0, f[kGrad], f[kKept], f.params[0], f.params[1]).x;
    } else {
      return f[kGrad] * Fixed<F>::derivative_from_output(f[kKept], f.params[0], f.params[1]);
    }
  }
};

// Sums z's gradient, and its product with x - mean. It can also write that gradient, which is the
// residual's; and x's, which is complete if the statistics were the running ones.
template <class Way>
struct GradientSums : Way {
  using S = NormBackwardSlots;
  static constexpr int kSlots = S::kAllSlots;
  static constexpr Role roles[kSlots] = {
      Role::kInput,
      Role::kBroadcast,
      Role::kBroadcast,
      Role::kBroadcast,
      only_if(Way::kReadsZ, Role::kBroadcast),
      Role::kInput,
      Role::kOutput,
      only_if(Way::kReadsKept, Role::kInput),
      only_if(Way::kReadsMask, Role::kMaskIn),
      Role::kOutput,
      Role::kReduced,
      Role::kReduced,
  };

  template <class V>
  static TORCHOPS_INLINE void apply(Frame<V, kSlots>& f) {
    const V grad = Way::grad_z(f);
    f[S::kGradZ] = f[S::kSum] = grad;
    f[S::kDot] = grad * S::centered(f);
    f[S::kGradX] = grad * S::scale(f);
  }
};

// x's gradient, where the statistics are x's own. What reaches x through them is a line in x for
// each set, whose slope and offset FinishGradients has found.
template <class F>
struct InputGradient : ByArgument<F, false> {
  using S = NormBackwardSlots;
  using Way = ByArgument<F, false>;
  static constexpr int kSlots = S::kInputGradientSlots, kSolved = S::kSlope;
  static constexpr Role roles[kSlots] = {
      Role::kInput,
      Role::kBroadcast,
      Role::kBroadcast,
      Role::kBroadcast,
      only_if(Way::kReadsZ, Role::kBroadcast),
      Role::kInput,
      Role::kOutput,
      Role::kBroadcast,
      Role::kBroadcast,
  };

  template <class V>
  static TORCHOPS_INLINE void apply(Frame<V, kSlots>& f) {
    const V through_statistics = fma(S::centered(f), f[S::kSlope], f[S::kOffset]);
    f[S::kGradX] = fma(Way::grad_z(f), S::scale(f), through_statistics);
  }
};

}  // namespace torchops
