// The built-in programs. A backward is one more program.
#pragma once

#include "functions/activations.h"
#include "functions/frame.h"

namespace torchops {

template <bool kUsed, Role kRole>
constexpr Role only_if = kUsed ? kRole : Role::kUnused;

struct ForwardSlots : ProgramDefaults {
  enum : int { kX, kBias, kResidual, kOut, kCopy, kMask, kSlots };
};

// out = F(x + bias + residual), and what the backward will need: a mask, or, when out takes the
// place of x, a copy of x.
template <class F, bool kHasResidual>
struct Forward : ForwardSlots {
  static constexpr bool kTwoValued = F::form == Derivative::kTwoValued;
  static constexpr bool kApproximates = F::form == Derivative::kSmooth;
  static constexpr Role roles[kSlots] = {
      Role::kInput,
      Role::kSide,
      only_if<kHasResidual, Role::kInput>,
      Role::kOutput,
      only_if<F::form == Derivative::kSmooth, Role::kOutput>,
      only_if<kTwoValued, Role::kMaskOut>,
  };

  template <class V>
  static TORCHOPS_INLINE void apply(Frame<V, kSlots>& f) {
    V z = f[kX] + f[kBias];
    if constexpr (kHasResidual) z = z + f[kResidual];
    f[kOut] = F::value(z, f.params);
    f[kCopy] = f[kX];
    if constexpr (kTwoValued) f.mask = F::passes(z);
  }
};

// What a backward reads to find the derivative.
enum class Saved : int { kNothing, kMask, kOutput, kInputs };

struct BackwardSlots : ProgramDefaults {
  // With Saved::kOutput, slot kX holds the output.
  enum : int { kGrad, kX, kBias, kResidual, kMask, kGradX, kGradResidual, kGradBias, kSlots };
};

// The gradients of Forward. x and the residual share one, which is written twice only when their
// dtypes differ.
template <class F, Saved kSaved, bool kHasResidual = false>
struct Backward : BackwardSlots {
  static constexpr bool kApproximates = F::form == Derivative::kSmooth;
  static constexpr Role roles[kSlots] = {
      Role::kInput,
      only_if < kSaved == Saved::kOutput || kSaved == Saved::kInputs,
      Role::kInput >,
      only_if<kSaved == Saved::kInputs, Role::kSide>,
      only_if<kHasResidual, Role::kInput>,
      only_if<kSaved == Saved::kMask, Role::kMaskIn>,
      Role::kOutput,
      Role::kOutput,
      Role::kReduced,
  };

  template <class V>
  static TORCHOPS_INLINE void apply(Frame<V, kSlots>& f) {
    V grad = f[kGrad];
    if constexpr (kSaved == Saved::kInputs) {
      V z = f[kX] + f[kBias];
      if constexpr (kHasResidual) z = z + f[kResidual];
      grad = grad * F::derivative(z, f.params);
    } else if constexpr (kSaved != Saved::kNothing) {
      if constexpr (kSaved == Saved::kOutput) f.mask = F::passes(f[kX]);
      grad = select(f.mask, grad, F::damped(grad, f.params));
    }
    f[kGradX] = f[kGradResidual] = f[kGradBias] = grad;
  }
};

// Adds up the partial sums that another program's loop left.
struct Sum : ProgramDefaults {
  enum : int { kTerms, kTotal, kSlots };
  static constexpr Role roles[kSlots] = {Role::kInput, Role::kReduced};

  template <class V>
  static TORCHOPS_INLINE void apply(Frame<V, kSlots>& f) {
    f[kTotal] = f[kTerms];
  }
};

}  // namespace torchops
