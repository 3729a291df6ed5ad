// Each function once, value beside derivative, for CPU vectors and GPU threads alike.
// V is a Lanes; p holds the function's parameters.
#pragma once

#include "functions/distributions.h"

namespace torchops {

// The form of a derivative, which decides what a backward needs from its forward.
enum class Derivative : int {
  kOne,        // nothing
  kTwoValued,  // one bit: the gradient goes through where passes(x), and is damped() elsewhere
  kSmooth,     // the argument, for derivative(x)
};

template <Derivative kForm>
struct Function {
  static constexpr Derivative form = kForm;
  static constexpr int param_count = 0;
  static constexpr double defaults[kMaxParams] = {};
  // Whether passes(value(x)) is passes(x), so that a backward can work from the output.
  static constexpr bool output_tells(const double*) { return kForm == Derivative::kTwoValued; }
};

template <class V>
using Params = const typename V::Scalar*;

// x
struct Identity : Function<Derivative::kOne> {
  static constexpr auto name = "identity";
  template <class V>
  static TORCHOPS_INLINE V value(V x, Params<V>) {
    return x;
  }
};

// max(x, 0)
template <bool kPropagateNan>
struct Rectifier : Function<Derivative::kTwoValued> {
  static constexpr auto name = kPropagateNan ? "relu" : "_relu_dropping_nan";
  template <class V>
  static TORCHOPS_INLINE auto passes(V x) {
    return kPropagateNan ? greater_or_nan(x, V(0)) : x > V(0);
  }
  template <class V>
  static TORCHOPS_INLINE V value(V x, Params<V>) {
    return select(passes(x), x, V(0));
  }
  template <class V>
  static TORCHOPS_INLINE V damped(V, Params<V>) {
    return V(0);
  }
};
using Relu = Rectifier<true>;
using ReluDroppingNan = Rectifier<false>;

// x where x > 0, else slope * x
struct LeakyRelu : Function<Derivative::kTwoValued> {
  static constexpr auto name = "leaky_relu";
  static constexpr int param_count = 1;
  static constexpr double defaults[kMaxParams] = {0.01};
  static constexpr bool output_tells(const double* p) { return p[0] >= 0; }
  template <class V>
  static TORCHOPS_INLINE auto passes(V x) {
    return x > V(0);
  }
  template <class V>
  static TORCHOPS_INLINE V value(V x, Params<V> p) {
    // With a slope of zero, -inf must give the limit, not 0 * -inf.
    const V negative = p[0] == 0 ? at_least(x, V(-1)) : x;
    return select(passes(x), x, negative * V(p[0]));
  }
  template <class V>
  static TORCHOPS_INLINE V damped(V grad, Params<V> p) {
    return grad * V(p[0]);
  }
};

// x * P(X < x), for X of a symmetric distribution. Symmetry gives f(x) = x + f(-x) and
// f'(x) = 1 - f'(-x), so only the side that decays to zero is computed.
template <class Distribution>
struct SelfGated : Function<Derivative::kSmooth> {
  // Each tail has underflowed to zero by 1000; stopping there keeps inf * 0 out of the limits.
  template <class V>
  static TORCHOPS_INLINE V size(V x) {
    return at_most(abs(x), V(1000));
  }
  template <class V>
  static TORCHOPS_INLINE V value(V x, Params<V>) {
    const V a = size(x);
    return fnma(a, Distribution::at(a).mass, at_least(x, V(0)));
  }
  template <class V>
  static TORCHOPS_INLINE V derivative(V x, Params<V>) {
    const V a = size(x);
    const Tail<V> tail = Distribution::at(a);
    const V left = fnma(a, tail.density, tail.mass);
    return select(x > V(0), V(1) - left, left);
  }
};

struct Gelu : SelfGated<Normal> {
  static constexpr auto name = "gelu";
};

struct GeluTanh : SelfGated<TanhNormal> {
  static constexpr auto name = "gelu_tanh";
};

struct Silu : SelfGated<Logistic> {
  static constexpr auto name = "silu";
};

}  // namespace torchops
