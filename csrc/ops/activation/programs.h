// The programs that apply a function of the catalogue. A backward is one more program.
#pragma once

#include "functions/fixed.h"
#include "program.h"

namespace torchops {

// How a second full-size operand, `other`, comes in.
enum class Join : int {
  kNone,
  kResidual,  // f(x + bias + other)
  kGate,      // f(x) * other
  kAny,       // as the call says
};

// Where a call's choices lie among its params, after the function's own.
enum : int { kWhichFunction = kMaxFunctionParams, kIsGated };

// What a forward and its backward share. F is a Fixed, or AnyFunction. With kTensorParams, its
// parameters are broadcast operands, and otherwise numbers.
template <class F, Join kJoin, bool kTensorParams>
struct Applying : ProgramDefaults {
  static constexpr bool kGeneral = kJoin == Join::kAny;
  static constexpr bool kApproximates = F::kMayBeSmooth;

 protected:
  static constexpr bool kBiased = kJoin != Join::kGate, kJoined = kJoin != Join::kNone;
  static constexpr int kParamSlots = kTensorParams ? F::kParams : 0;

  template <class Frame>
  static TORCHOPS_INLINE bool is_gated(const Frame& f) {
    return kGeneral ? f.params[kIsGated] != 0 : kJoin == Join::kGate;
  }
  template <class Frame>
  static TORCHOPS_INLINE int function(const Frame& f) {
    return static_cast<int>(f.params[kWhichFunction]);
  }
  template <class V>
  static TORCHOPS_INLINE V argument(bool gated, V x, const V& bias, const V& other) {
    if constexpr (kBiased) x = x + bias;
    if (kJoined && !gated) x = x + other;
    return x;
  }
  // Parameter i, of those whose slots start at `first`.
  template <class Frame>
  static TORCHOPS_INLINE const auto& param(const Frame& f, int first, int i) {
    if constexpr (kTensorParams) {
      return f.slot[first + (i < kParamSlots ? i : 0)];
    } else {
      return f.params[i];
    }
  }
  template <class V, class P>
  static TORCHOPS_INLINE auto value(int function, const V& x, const P& a, const P& b) {
    return F::template value<V, P>(function, x, a, b);
  }
  template <class V, class P>
  static TORCHOPS_INLINE auto gradients(int function, const V& g, const V& x, const P& a,
                                        const P& b) {
    return F::template gradients<V, P>(function, g, x, a, b);
  }
};

struct ActivationProgram {
  static constexpr auto header = "ops/activation/programs.h";
};

struct ForwardSlots : ActivationProgram {
  enum : int { kX, kBias, kOther, kFirst, kSecond, kOnto, kOut, kCopy, kMask, kSlots };
};

// out = onto + the function, and what the backward will need: a mask, or, when out takes the place
// of x, a copy of x.
template <class F, Join kJoin, bool kTensorParams = false>
struct Forward : ForwardSlots, Applying<F, kJoin, kTensorParams> {
  using Base = Applying<F, kJoin, kTensorParams>;
  static constexpr bool kMasks = F::kMayHaveMask && (Base::kGeneral || !kTensorParams);
  static constexpr bool kNeedsRegisters = Base::kGeneral || F::kNeedsRegisters,
                        kTakesIntegers = Base::kGeneral;
  static constexpr unsigned kOptional = Base::kGeneral ? 1 << kOther | 1 << kOnto : 0;
  static constexpr Role roles[kSlots] = {
      Role::kInput,
      only_if(Base::kBiased, Role::kBroadcast),
      only_if(Base::kJoined, Role::kInput),
      only_if(Base::kParamSlots > 0, Role::kBroadcast),
      only_if(Base::kParamSlots > 1, Role::kBroadcast),
      only_if(Base::kGeneral, Role::kInput),
      Role::kOutput,
      only_if(Base::kBiased && (F::kMayBeSmooth || kTensorParams), Role::kOutput),
      only_if(kMasks, Role::kMaskOut),
  };

  template <class V>
  static TORCHOPS_INLINE void apply(Frame<V, kSlots>& f) {
    const bool gated = Base::is_gated(f);
    const V z = Base::argument(gated, f[kX], f[kBias], f[kOther]);
    auto result =
        Base::value(Base::function(f), z, Base::param(f, kFirst, 0), Base::param(f, kFirst, 1));
    if (gated) result.value = result.value * f[kOther];
    if constexpr (Base::kGeneral) result.value = result.value + f[kOnto];
    f[kOut] = result.value;
    f[kCopy] = f[kX];
    if constexpr (kMasks) f.mask = result.passes;
  }
};

struct BackwardSlots : ActivationProgram {
  enum : int {
    kGrad,
    kX,
    kBias,
    kOther,
    kMask,
    kGradX,
    kGradOther,
    kGradBias,
    kFirst,
    kSecond,
    kGradFirst,
    kGradSecond,
    kAllSlots
  };
  // Kernels take less time to launch with fewer.
  static constexpr int kFewSlots = kFirst;
};

// The gradients of Forward, from its inputs. x and a residual share one, which is written twice
// only when their dtypes differ.
template <class F, Join kJoin, bool kTensorParams = false>
struct Backward : BackwardSlots, Applying<F, kJoin, kTensorParams> {
  using Base = Applying<F, kJoin, kTensorParams>;
  static constexpr int kSlots = kTensorParams ? kAllSlots : kFewSlots;
  static constexpr bool kNeedsRegisters = kTensorParams || F::kNeedsRegisters;
  static constexpr unsigned kOptional = Base::kGeneral ? 1 << kOther : 0;
  static constexpr Role roles[kAllSlots] = {
      Role::kInput,
      Role::kInput,
      only_if(Base::kBiased, Role::kBroadcast),
      only_if(Base::kJoined, Role::kInput),
      Role::kUnused,
      Role::kOutput,
      Role::kOutput,
      only_if(Base::kBiased, Role::kReduced),
      only_if(Base::kParamSlots > 0, Role::kBroadcast),
      only_if(Base::kParamSlots > 1, Role::kBroadcast),
      only_if(Base::kParamSlots > 0, Role::kReduced),
      only_if(Base::kParamSlots > 1, Role::kReduced),
  };

  template <class V>
  static TORCHOPS_INLINE void apply(Frame<V, kSlots>& f) {
    const bool gated = Base::is_gated(f);
    const int function = Base::function(f);
    const auto &a = Base::param(f, kFirst, 0), &b = Base::param(f, kFirst, 1);
    const V z = Base::argument(gated, f[kX], f[kBias], f[kOther]);
    const auto grads = Base::gradients(function, gated ? f[kGrad] * f[kOther] : f[kGrad], z, a, b);
    f[kGradX] = f[kGradBias] = grads.x;
    f[kGradOther] = gated ? f[kGrad] * Base::value(function, z, a, b).value : grads.x;
    if constexpr (kTensorParams) {
      f[kGradFirst] = grads.first;
      f[kGradSecond] = grads.second;
    }
  }
};

// The same from a mask, or from nothing, for all functions with these Slopes.
template <class Slopes>
struct SlopedBackward : BackwardSlots, ProgramDefaults {
  static constexpr bool kMasked = Slopes::form == Derivative::kTwoValued;
  static constexpr bool kOnlySelects =
      Slopes::on != Slope::kFirstParam && Slopes::off != Slope::kFirstParam;
  static constexpr int kSlots = kFewSlots;
  static constexpr bool kIsZero = Slopes::on == Slope::kZero && Slopes::off == Slope::kZero;
  static constexpr Role roles[kSlots] = {
      only_if(!kIsZero, Role::kInput), Role::kUnused, Role::kUnused, Role::kUnused,
      only_if(kMasked, Role::kMaskIn), Role::kOutput, Role::kOutput, Role::kReduced,
  };

  template <class V>
  static TORCHOPS_INLINE void apply(Frame<V, kSlots>& f) {
    const V first(f.params[0]);
    V grad(0);
    if constexpr (!kIsZero) grad = sloped<Slopes::on>(f[kGrad], first);
    if constexpr (kMasked) grad = select(f.mask, grad, sloped<Slopes::off>(f[kGrad], first));
    f[kGradX] = f[kGradOther] = f[kGradBias] = grad;
  }
};

// The same from the forward's output, which takes the slot of x. See
// Note [Derivatives from the output].
template <class F>
struct OutputBackward : BackwardSlots, ProgramDefaults {
  static constexpr int kSlots = kFewSlots;
  static constexpr Role roles[kSlots] = {
      Role::kInput,  Role::kInput,  Role::kUnused, Role::kUnused,
      Role::kUnused, Role::kOutput, Role::kOutput, Role::kReduced,
  };

  template <class V>
  static TORCHOPS_INLINE void apply(Frame<V, kSlots>& f) {
    const V derivative = Fixed<F>::derivative_from_output(f[kX], f.params[0], f.params[1]);
    f[kGradX] = f[kGradOther] = f[kGradBias] = f[kGrad] * derivative;
  }
};

}  // namespace torchops
