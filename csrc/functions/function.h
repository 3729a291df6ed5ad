// What a function of the catalogue is made of. Each is written once, for CPU vectors and GPU
// threads alike: V is a Lanes, and so is each parameter, which may differ from lane to lane.
//
// The first line of the comment above a function is its formula in docs/functions.md.
#pragma once

#include "math/elementary.h"

#define TORCHOPS_FORMULA \
  template <class V>     \
  static TORCHOPS_INLINE

namespace torchops {

// The form of a derivative, which decides what a backward needs from its forward.
enum class Derivative : int {
  kConstant,   // nothing
  kTwoValued,  // one bit, passes(x)
  kSmooth,     // the argument, for derivative(x)
};

// A value of a derivative that is constant in pieces.
enum class Slope : int { kZero, kOne, kMinusOne, kFirstParam };

// When a two-valued function's output gives its mask, as passes(value(x)) is passes(x).
enum class MaskFromOutput : int { kNever, kUnlessRounded, kUnlessUnderflown };

// Note [Derivatives from the output]
// A sigmoid's result p is often followed by a loss that divides by p * (1 - p), of p as it was
// stored. The loss counts on the backward to multiply by the same number. Where p has been rounded
// to 1 that number is 0, and the exact derivative in its place would give a gradient of 1e9. So
// sigmoid and tanh are differentiated from their stored output, as in PyTorch. A gate's sigmoid is
// never stored, and keeps the exact derivative.
//
// FromOutput says when a smooth function's backward uses derivative_from_output(y, params...).
enum class FromOutput : int { kNever, kIfAsked, kAlways };

constexpr int kMaxFunctionParams = 2;
constexpr double kRequired = -1e308;

struct Param {
  const char* name;
  double fallback;
};

// A function has a `name` and value(x, params...). For each parameter it has by_first() or
// by_second(), the derivative in that one, unless this is zero.
struct Function {
  static constexpr Param params[kMaxFunctionParams] = {};
  // Whether a CPU has loops of this function alone for every common use: see Note [Shared loops].
  static constexpr bool kHot = false;
  // Whether it needs more of a GPU's registers than most, as it has a rare path that makes a call.
  static constexpr bool kNeedsRegisters = false;
  static constexpr Slope on = Slope::kOne, off = Slope::kZero;
  static constexpr FromOutput from_output = FromOutput::kNever;

  // The rule that these numbers break, if any.
  static constexpr const char* refuses(const double*) { return nullptr; }
  static constexpr MaskFromOutput mask_from_output(const double*) { return MaskFromOutput::kNever; }

  template <class V, class... Params>
  static TORCHOPS_INLINE V by_first(V, Params...) {
    return V(0);
  }
  template <class V>
  static TORCHOPS_INLINE V by_second(V, V, V) {
    return V(0);
  }
};

// It has derivative(x, params...).
struct Smooth : Function {
  static constexpr Derivative form = Derivative::kSmooth;
  // Whether it has a flat part, where its backward selects as relu's does.
  static constexpr bool kHasFlat = false;
};

// It has passes(x, params...). The derivative is kOn there, and kOff elsewhere.
template <Slope kOn = Slope::kOne, Slope kOff = Slope::kZero>
struct TwoValued : Function {
  using Slopes = TwoValued;
  static constexpr Derivative form = Derivative::kTwoValued;
  static constexpr Slope on = kOn, off = kOff;
};

template <Slope kSlope>
struct Constant : Function {
  using Slopes = Constant;
  static constexpr Derivative form = Derivative::kConstant;
  static constexpr Slope on = kSlope, off = kSlope;
};

template <class F>
constexpr int kParamCount = (F::params[0].name != nullptr) + (F::params[1].name != nullptr);

// The catalogue, in the order of registration. functions/fixed.h includes all of it.
#ifdef __CUDACC_RTC__  // NVRTC has no __COUNTER__, and finds a function by its type
#define TORCHOPS_REGISTER(F) struct F
#else
template <int kIndex>
struct Entry;
constexpr int kFirstCount = __COUNTER__ + 1;
#define TORCHOPS_REGISTER(F) \
  template <>                \
  struct Entry<__COUNTER__ - kFirstCount> : Tag<F> {}
#endif

// The nearest finite number. A NaN passes through.
template <class V>
TORCHOPS_INLINE V finite(V x) {
  const V largest(V::kDouble ? 0x1.fffffffffffffp1023 : 0x1.fffffep127);
  return at_most(at_least(x, -largest), largest);
}

// x, but finite where `factor` is zero, so that their product at an infinite x is its limit.
template <class V>
TORCHOPS_INLINE V finite_beside(V factor, V x) {
  return select(factor == V(0), finite(x), x);
}

// A NaN in either passes through.
template <class V>
TORCHOPS_INLINE V maximum(V a, V b) {
  return V::Unit::kLimitPassesNan ? at_least(a, b) : select(b == b, at_least(a, b), b);
}
template <class V>
TORCHOPS_INLINE V minimum(V a, V b) {
  return V::Unit::kLimitPassesNan ? at_most(a, b) : select(b == b, at_most(a, b), b);
}

template <class V>
TORCHOPS_INLINE V one_where(const typename V::Mask& mask) {
  return select(mask, V(1), V(0));
}

// 0 for a NaN, as in PyTorch.
template <class V>
TORCHOPS_INLINE V sign(V x) {
  return select(x > V(0), V(1), select(V(0) > x, V(-1), V(0)));
}

}  // namespace torchops
