// The functions that are straight in pieces. Kinks and NaN fall on the side where PyTorch puts
// them.
#pragma once

#include "functions/function.h"

namespace torchops {

// x
struct Identity : Constant<Slope::kOne> {
  static constexpr auto name = "identity";
  static constexpr bool kHot = true;
  TORCHOPS_FORMULA V value(V x) { return x; }
};
TORCHOPS_REGISTER(Identity);

// max(x, 0)
struct Relu : TwoValued<> {
  static constexpr auto name = "relu";
  static constexpr bool kHot = true;
  static constexpr MaskFromOutput mask_from_output(const double*) {
    return MaskFromOutput::kUnlessUnderflown;
  }
  TORCHOPS_FORMULA auto passes(V x) { return greater_or_nan(x, V(0)); }
  TORCHOPS_FORMULA V value(V x) { return select(passes(x), x, V(0)); }
};
TORCHOPS_REGISTER(Relu);

// max(x, 0), and 0 for a NaN
struct ReluDroppingNan : TwoValued<> {
  static constexpr auto name = "_relu_dropping_nan";
  static constexpr MaskFromOutput mask_from_output(const double*) {
    return MaskFromOutput::kUnlessUnderflown;
  }
  TORCHOPS_FORMULA auto passes(V x) { return x > V(0); }
  TORCHOPS_FORMULA V value(V x) { return select(passes(x), x, V(0)); }
};
TORCHOPS_REGISTER(ReluDroppingNan);

// x clamped to [0, 6]
struct Relu6 : TwoValued<> {
  static constexpr auto name = "relu6";
  static constexpr MaskFromOutput mask_from_output(const double*) {
    return MaskFromOutput::kUnlessRounded;
  }
  TORCHOPS_FORMULA auto passes(V x) { return greater_or_nan(x, V(0)) & greater_or_nan(V(6), x); }
  TORCHOPS_FORMULA V value(V x) { return at_most(at_least(x, V(0)), V(6)); }
};
TORCHOPS_REGISTER(Relu6);

// x where x > 0, else slope * x
struct LeakyRelu : TwoValued<Slope::kOne, Slope::kFirstParam> {
  static constexpr auto name = "leaky_relu";
  static constexpr Param params[2] = {{"slope", 0.01}};
  static constexpr bool kHot = true;
  static constexpr MaskFromOutput mask_from_output(const double* p) {
    return p[0] >= 0 ? MaskFromOutput::kUnlessUnderflown : MaskFromOutput::kNever;
  }
  TORCHOPS_FORMULA auto passes(V x, V) { return x > V(0); }
  TORCHOPS_FORMULA V value(V x, V slope) {
    // With a slope of zero, -inf must give the limit, not 0 * -inf.
    const V lowest = select(slope == V(0), V(-1), V(-elementary::infinity()));
    return select(x > V(0), x, slope * at_least(x, lowest));
  }
  TORCHOPS_FORMULA V by_first(V x, V) { return at_most(x, V(0)); }
};
TORCHOPS_REGISTER(LeakyRelu);

// x clamped to [low, high]; the derivative at either is 1
struct Clamp : TwoValued<> {
  static constexpr auto name = "clamp";
  static constexpr Param params[2] = {{"low", kRequired}, {"high", kRequired}};
  TORCHOPS_FORMULA auto passes(V x, V low, V high) { return (x >= low) & (high >= x); }
  TORCHOPS_FORMULA V value(V x, V low, V high) { return minimum(maximum(x, low), high); }
  TORCHOPS_FORMULA V by_first(V x, V low, V high) { return one_where<V>((low > x) & (high > low)); }
  TORCHOPS_FORMULA V by_second(V x, V low, V high) { return one_where<V>(at_least(x, low) > high); }
};
TORCHOPS_REGISTER(Clamp);

// x clamped to [low, high]; the derivative at either is 0
struct Hardtanh : TwoValued<> {
  static constexpr auto name = "hardtanh";
  static constexpr Param params[2] = {{"low", -1}, {"high", 1}};
  static constexpr const char* refuses(const double* p) {
    return p[0] > p[1] ? "low must not be above high" : nullptr;
  }
  static constexpr MaskFromOutput mask_from_output(const double*) {
    return MaskFromOutput::kUnlessRounded;
  }
  TORCHOPS_FORMULA auto passes(V x, V low, V high) {
    return greater_or_nan(x, low) & greater_or_nan(high, x);
  }
  TORCHOPS_FORMULA V value(V x, V low, V high) { return Clamp::value(x, low, high); }
  TORCHOPS_FORMULA V by_first(V x, V low, V high) {
    return one_where<V>((low >= x) & (high > low));
  }
  TORCHOPS_FORMULA V by_second(V x, V low, V high) {
    return one_where<V>(at_least(x, low) >= high);
  }
};
TORCHOPS_REGISTER(Hardtanh);

// a * x + b clamped to [0, 1]
struct Hardsigmoid : TwoValued<Slope::kFirstParam> {
  static constexpr auto name = "hardsigmoid";
  static constexpr Param params[2] = {{"a", 1.0 / 6}, {"b", 0.5}};
  // The product is rounded by itself, which puts the kinks for a = 1/6 at exactly -3 and 3.
  TORCHOPS_FORMULA auto passes(V x, V a, V b) {
    const V product = a * finite(x);
    return (product > -b) & (V(1) - b > product);
  }
  TORCHOPS_FORMULA V value(V x, V a, V b) {
    return at_most(at_least(a * finite(x) + b, V(0)), V(1));
  }
  TORCHOPS_FORMULA V by_first(V x, V a, V b) { return select(passes(x, a, b), x, V(0)); }
  TORCHOPS_FORMULA V by_second(V x, V a, V b) { return one_where<V>(passes(x, a, b)); }
};
TORCHOPS_REGISTER(Hardsigmoid);

// x where x > threshold, else value
struct Threshold : TwoValued<> {
  static constexpr auto name = "threshold";
  static constexpr Param params[2] = {{"threshold", kRequired}, {"value", kRequired}};
  static constexpr MaskFromOutput mask_from_output(const double* p) {
    return p[1] <= p[0] ? MaskFromOutput::kUnlessRounded : MaskFromOutput::kNever;
  }
  TORCHOPS_FORMULA auto passes(V x, V threshold, V) { return greater_or_nan(x, threshold); }
  TORCHOPS_FORMULA V value(V x, V threshold, V other) { return select(threshold >= x, other, x); }
  TORCHOPS_FORMULA V by_second(V x, V threshold, V) { return one_where<V>(threshold >= x); }
};
TORCHOPS_REGISTER(Threshold);

// x where abs(x) > lambd, else 0
struct Hardshrink : TwoValued<> {
  static constexpr auto name = "hardshrink";
  static constexpr Param params[2] = {{"lambd", 0.5}};
  static constexpr MaskFromOutput mask_from_output(const double*) {
    return MaskFromOutput::kUnlessRounded;
  }
  TORCHOPS_FORMULA auto passes(V x, V lambd) { return greater_or_nan(abs(x), lambd); }
  TORCHOPS_FORMULA V value(V x, V lambd) { return select(passes(x, lambd), x, V(0)); }
};
TORCHOPS_REGISTER(Hardshrink);

// x - sign(x) * lambd where abs(x) > lambd, else 0
struct Softshrink : TwoValued<> {
  static constexpr auto name = "softshrink";
  static constexpr Param params[2] = {{"lambd", 0.5}};
  static constexpr const char* refuses(const double* p) {
    return p[0] >= 0 ? nullptr : "lambd must be 0 or more";
  }
  TORCHOPS_FORMULA auto passes(V x, V lambd) { return greater_or_nan(abs(x), lambd); }
  TORCHOPS_FORMULA V value(V x, V lambd) {
    return select(passes(x, lambd), fnma(sign(x), lambd, x), V(0));
  }
  TORCHOPS_FORMULA V by_first(V x, V lambd) { return select(passes(x, lambd), -sign(x), V(0)); }
};
TORCHOPS_REGISTER(Softshrink);

// a * x + b
struct Linear : Constant<Slope::kFirstParam> {
  static constexpr auto name = "linear";
  static constexpr Param params[2] = {{"a", kRequired}, {"b", kRequired}};
  TORCHOPS_FORMULA V value(V x, V a, V b) { return fma(a, finite_beside(a, x), b); }
  TORCHOPS_FORMULA V by_first(V x, V, V) { return x; }
  TORCHOPS_FORMULA V by_second(V, V, V) { return V(1); }
};
TORCHOPS_REGISTER(Linear);

// -x
struct Neg : Constant<Slope::kMinusOne> {
  static constexpr auto name = "neg";
  TORCHOPS_FORMULA V value(V x) { return -x; }
};
TORCHOPS_REGISTER(Neg);

// max(x, -x)
// Its derivative has a third value, at 0.
struct Abs : Smooth {
  static constexpr auto name = "abs";
  TORCHOPS_FORMULA V value(V x) { return abs(x); }
  TORCHOPS_FORMULA V derivative(V x) { return sign(x); }
};
TORCHOPS_REGISTER(Abs);

// the largest whole number that is at most x
struct Floor : Constant<Slope::kZero> {
  static constexpr auto name = "floor";
  TORCHOPS_FORMULA V value(V x) { return library_floor(x); }
};
TORCHOPS_REGISTER(Floor);

// the smallest whole number that is at least x
struct Ceil : Constant<Slope::kZero> {
  static constexpr auto name = "ceil";
  TORCHOPS_FORMULA V value(V x) { return library_ceil(x); }
};
TORCHOPS_REGISTER(Ceil);

// the nearest whole number, the even one on a tie
struct Round : Constant<Slope::kZero> {
  static constexpr auto name = "round";
  TORCHOPS_FORMULA V value(V x) { return nearest(x); }
};
TORCHOPS_REGISTER(Round);

// 1 where x > 0, -1 where x < 0, else 0
struct Sign : Constant<Slope::kZero> {
  static constexpr auto name = "sign";
  TORCHOPS_FORMULA V value(V x) { return sign(x); }
};
TORCHOPS_REGISTER(Sign);

// 1 where x is 0, else 0
struct LogicalNot : Constant<Slope::kZero> {
  static constexpr auto name = "logical_not";
  TORCHOPS_FORMULA V value(V x) { return one_where<V>(x == V(0)); }
};
TORCHOPS_REGISTER(LogicalNot);

}  // namespace torchops
