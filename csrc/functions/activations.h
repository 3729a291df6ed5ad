// The activations that curve, each value beside its derivatives.
#pragma once

#include "functions/function.h"
#include "math/pieces.h"

namespace torchops {

// abs(x), up to 1000. Each tail has underflowed to zero by then, and stopping there keeps inf * 0
// out of the limits.
template <class V>
TORCHOPS_INLINE V tail_size(V x) {
  return at_most(abs(x), V(1000));
}

// x * P(X < x), for X of a symmetric distribution. Symmetry gives f(x) = x + f(-x) and
// f'(x) = 1 - f'(-x), so only the side that decays to zero is computed.
template <class Distribution, bool kIsHot = true>
struct SelfGated : Smooth {
  static constexpr bool kHot = kIsHot;
  TORCHOPS_FORMULA V value(V x) {
    const V a = tail_size(x);
    return fnma(a, Distribution::at(a).mass, at_least(x, V(0)));
  }
  TORCHOPS_FORMULA V derivative(V x) {
    const V a = tail_size(x);
    const Tail<V> tail = Distribution::at(a);
    return mirrored(x, fnma(a, tail.density, tail.mass));
  }
  // The derivative at x, from that at -abs(x).
  TORCHOPS_FORMULA V mirrored(V x, V left) { return select(x > V(0), V(1) - left, left); }
};

// x * (1 + erf(x / sqrt(2))) / 2
struct Gelu : SelfGated<Normal> {
  static constexpr auto name = "gelu";
  // Where one shuffle can read a table, short polynomials take the place of two exponentials.
  template <class V>
  static constexpr bool kByPieces = !V::kDouble && V::Unit::kWidth >= 8;

  TORCHOPS_FORMULA V value(V x) {
    if constexpr (kByPieces<V>) {
      using Pieces = GeluPieces<V::Unit::kWidth>;
      return at_least(x, V(0)) - piecewise(abs(x) * V(Pieces::scale), Pieces::drop);
    } else {
      return SelfGated::value(x);
    }
  }
  TORCHOPS_FORMULA V derivative(V x) {
    if constexpr (kByPieces<V>) {
      using Pieces = GeluPieces<V::Unit::kWidth>;
      return mirrored(x, piecewise(abs(x) * V(Pieces::scale), Pieces::slope));
    } else {
      return SelfGated::derivative(x);
    }
  }
};
TORCHOPS_REGISTER(Gelu);

// x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))) / 2
struct GeluTanh : SelfGated<TanhNormal> {
  static constexpr auto name = "gelu_tanh";
};
TORCHOPS_REGISTER(GeluTanh);

// x * sigmoid(1.702 * x)
struct QuickGelu : SelfGated<LogisticNormal, /*kIsHot=*/false> {
  static constexpr auto name = "quick_gelu";
};
TORCHOPS_REGISTER(QuickGelu);

// x * sigmoid(x)
struct Silu : SelfGated<Logistic> {
  static constexpr auto name = "silu";
};
TORCHOPS_REGISTER(Silu);

// 1 / (1 + exp(-x))
struct Sigmoid : Smooth {
  static constexpr auto name = "sigmoid";
  static constexpr FromOutput from_output = FromOutput::kAlways;
  TORCHOPS_FORMULA V value(V x) {
    const V mass = Logistic::at(abs(x)).mass;
    return select(x > V(0), V(1) - mass, mass);
  }
  TORCHOPS_FORMULA V derivative(V x) { return Logistic::at(abs(x)).density; }
  TORCHOPS_FORMULA V derivative_from_output(V y) { return (V(1) - y) * y; }
};
TORCHOPS_REGISTER(Sigmoid);

// x * sigmoid(a * x)
struct Swish : Smooth {
  static constexpr auto name = "swish";
  static constexpr Param params[2] = {{"a", 1}};
  TORCHOPS_FORMULA V value(V x, V a) {
    const V gate = Sigmoid::value(a * finite(x));
    return gate * finite_beside(gate, x);
  }
  TORCHOPS_FORMULA V derivative(V x, V a) { return Silu::derivative(a * finite(x)); }
  TORCHOPS_FORMULA V by_first(V x, V a) {
    x = finite(x);
    return x * (x * Logistic::at(tail_size(a * x)).density);
  }
};
TORCHOPS_REGISTER(Swish);

// log(sigmoid(x))
struct Logsigmoid : Smooth {
  static constexpr auto name = "logsigmoid";
  TORCHOPS_FORMULA V value(V x) { return at_most(x, V(0)) - Logistic::minus_log_cdf(abs(x)); }
  TORCHOPS_FORMULA V derivative(V x) { return Sigmoid::value(-x); }
};
TORCHOPS_REGISTER(Logsigmoid);

// x where beta * x > threshold, else log(1 + exp(beta * x)) / beta
struct Softplus : Smooth {
  static constexpr auto name = "softplus";
  static constexpr Param params[2] = {{"beta", 1}, {"threshold", 20}};
  TORCHOPS_FORMULA V value(V x, V beta, V threshold) {
    const V z = beta * x;
    const V soft = fma(Logistic::minus_log_cdf(abs(z)), V(1) / beta, select(z > V(0), x, V(0)));
    return select(z > threshold, x, soft);
  }
  TORCHOPS_FORMULA V derivative(V x, V beta, V threshold) {
    return select(beta * x > threshold, V(1), Sigmoid::value(beta * x));
  }
  // (x * sigmoid(z) - value) / beta, with the terms that cancel left out.
  TORCHOPS_FORMULA V by_first(V x, V beta, V threshold) {
    const V z = beta * x, scale = V(1) / beta;
    const V entropy = fma(tail_size(z), Logistic::at(abs(z)).mass, Logistic::minus_log_cdf(abs(z)));
    return select(z > threshold, V(0), -entropy * scale * scale);
  }
};
TORCHOPS_REGISTER(Softplus);

// x * tanh(softplus(x))
// With e = exp(x) and n = e * (e + 2), that tanh is n / (n + 2), so one exponential serves.
struct Mish : Smooth {
  static constexpr auto name = "mish";
  static constexpr bool kHot = true;
  // By 40 the function is x, and n is still finite.
  TORCHOPS_FORMULA V clamped(V x) { return at_most(at_least(x, V(-1000)), V(40)); }
  TORCHOPS_FORMULA V value(V x) {
    const V e = exp2(clamped(x) * V(kLog2e)), n = e * (e + V(2));
    // A gate rounded past 1 would overflow the largest x.
    return at_least(x, V(-1000)) * at_most(n * reciprocal(n + V(2)), V(1));
  }
  TORCHOPS_FORMULA V derivative(V x) {
    const V e = exp2(clamped(x) * V(kLog2e)), n = e * (e + V(2)), r = reciprocal(n + V(2));
    const V gate = select(x > V(0), fnma(V(2), r, V(1)), n * r);
    return fma(V(4) * clamped(x) * (fma(e, e, e) * r), r, gate);
  }
};
TORCHOPS_REGISTER(Mish);

// (exp(x) - exp(-x)) / (exp(x) + exp(-x))
struct Tanh : Smooth {
  static constexpr auto name = "tanh";
  static constexpr FromOutput from_output = FromOutput::kAlways;
  TORCHOPS_FORMULA V value(V x) { return elementary::tanh(x); }
  TORCHOPS_FORMULA V derivative(V x) { return V(4) * Sigmoid::derivative(x + x); }
  TORCHOPS_FORMULA V derivative_from_output(V y) { return fnma(y, y, V(1)); }
};
TORCHOPS_REGISTER(Tanh);

// x - tanh(x)
struct Tanhshrink : Smooth {
  static constexpr auto name = "tanhshrink";
  // The difference cancels, so a coarse tanh will not do.
  TORCHOPS_FORMULA V value(V x) { return x - V(elementary::tanh(typename V::Fine(x))); }
  TORCHOPS_FORMULA V derivative(V x) {
    const V t = elementary::tanh(x);
    return t * t;
  }
};
TORCHOPS_REGISTER(Tanhshrink);

// x / (1 + abs(x))
struct Softsign : Smooth {
  static constexpr auto name = "softsign";
  TORCHOPS_FORMULA V value(V x) {
    x = at_most(at_least(x, V(-0x1p60)), V(0x1p60));
    return x * reciprocal(V(1) + abs(x));
  }
  TORCHOPS_FORMULA V derivative(V x) {
    const V r = reciprocal(V(1) + abs(x));
    return r * r;
  }
};
TORCHOPS_REGISTER(Softsign);

// max(x, 0)^2
struct Relu2 : Smooth {
  static constexpr auto name = "relu2";
  static constexpr bool kHasFlat = true;
  TORCHOPS_FORMULA V value(V x) { return at_least(x, V(0)) * at_least(x, V(0)); }
  TORCHOPS_FORMULA V derivative(V x) { return V(2) * at_least(x, V(0)); }
};
TORCHOPS_REGISTER(Relu2);

// x * relu6(x + 3) / 6
struct Hardswish : Smooth {
  static constexpr auto name = "hardswish";
  static constexpr bool kHasFlat = true;
  TORCHOPS_FORMULA V value(V x) {
    x = at_least(x, V(-3));
    return x * (at_most(x + V(3), V(6)) * V(1.0 / 6));
  }
  TORCHOPS_FORMULA V derivative(V x) {
    return select(V(-3) >= x, V(0), select(x >= V(3), V(1), fma(x, V(1.0 / 3), V(0.5))));
  }
};
TORCHOPS_REGISTER(Hardswish);

// x where x > 0, else alpha * (exp(x) - 1)
struct Elu : Smooth {
  static constexpr auto name = "elu";
  static constexpr FromOutput from_output = FromOutput::kIfAsked;
  static constexpr Param params[2] = {{"alpha", 1}};
  TORCHOPS_FORMULA V value(V x, V alpha) { return select(x > V(0), x, alpha * by_first(x, alpha)); }
  TORCHOPS_FORMULA V derivative(V x, V alpha) {
    return select(x > V(0), V(1), alpha * exp2(at_most(x, V(0)) * V(kLog2e)));
  }
  // For an alpha of 0 or more, so that y is positive only where x is.
  TORCHOPS_FORMULA V derivative_from_output(V y, V alpha) {
    return select(y > V(0), V(1), y + alpha);
  }
  TORCHOPS_FORMULA V by_first(V x, V) { return elementary::expm1(at_most(x, V(0))); }
};
TORCHOPS_REGISTER(Elu);

// scale * elu(x, alpha)
struct Selu : Smooth {
  static constexpr auto name = "selu";
  static constexpr FromOutput from_output = FromOutput::kIfAsked;
  static constexpr Param params[2] = {{"alpha", 1.6732632423543772}, {"scale", 1.0507009873554805}};
  TORCHOPS_FORMULA V value(V x, V alpha, V scale) {
    return scale * finite_beside(scale, Elu::value(x, alpha));
  }
  TORCHOPS_FORMULA V derivative(V x, V alpha, V scale) { return scale * Elu::derivative(x, alpha); }
  TORCHOPS_FORMULA V derivative_from_output(V y, V alpha, V scale) {
    return select(y > V(0), scale, y + alpha * scale);
  }
  TORCHOPS_FORMULA V by_first(V x, V alpha, V scale) { return scale * Elu::by_first(x, alpha); }
  TORCHOPS_FORMULA V by_second(V x, V alpha, V) { return Elu::value(x, alpha); }
};
TORCHOPS_REGISTER(Selu);

// x where x > 0, else alpha * (exp(x / alpha) - 1)
struct Celu : Smooth {
  static constexpr auto name = "celu";
  static constexpr FromOutput from_output = FromOutput::kIfAsked;
  static constexpr Param params[2] = {{"alpha", 1}};
  static constexpr const char* refuses(const double* p) {
    return p[0] == 0 ? "alpha must not be 0" : nullptr;
  }
  TORCHOPS_FORMULA V exponent(V x, V alpha) { return finite(at_most(x, V(0)) * (V(1) / alpha)); }
  TORCHOPS_FORMULA V value(V x, V alpha) {
    return select(x > V(0), x, alpha * elementary::expm1(exponent(x, alpha)));
  }
  TORCHOPS_FORMULA V derivative(V x, V alpha) { return elementary::exp(exponent(x, alpha)); }
  TORCHOPS_FORMULA V derivative_from_output(V y, V alpha) {
    return select(y > V(0), V(1), (y + alpha) * (V(1) / alpha));
  }
  TORCHOPS_FORMULA V by_first(V x, V alpha) {
    const V u = exponent(x, alpha);
    return fnma(u, elementary::exp(u), elementary::expm1(u));
  }
};
TORCHOPS_REGISTER(Celu);

// x + sin(a * x)^2 / a; x where a is 0
struct Snake : Smooth {
  static constexpr auto name = "snake";
  static constexpr Param params[2] = {{"a", 1}};
  TORCHOPS_FORMULA V angle(V x, V a) {
    const V z = a * x;
    const bool is_unusual = any(greater_or_nan(abs(z), V(elementary::kLargestAngle)));
    return __builtin_expect(is_unusual, 0) ? elementary::small_angle(finite(a * finite(x))) : z;
  }
  // sin(a * x) / a, which tends to x.
  TORCHOPS_FORMULA V over_a(V sine, V x, V a) {
    const auto divides = abs(a) > V(V::kDouble ? 0x1p-1022 : 0x1p-126);
    const V ratio = sine * (V(1) / a);
    return any(~divides) ? select(divides, ratio, finite(x)) : ratio;
  }
  TORCHOPS_FORMULA V value(V x, V a) {
    const V sine = elementary::sin(angle(x, a));
    return fma(sine, over_a(sine, x, a), x);
  }
  TORCHOPS_FORMULA V derivative(V x, V a) {
    const V z = angle(x, a);
    return fma(V(2) * elementary::sin(z), elementary::cos(z), V(1));
  }
  TORCHOPS_FORMULA V by_first(V x, V a) {
    const V z = angle(x, a), ratio = over_a(elementary::sin(z), x, a);
    return V(2) * (ratio * fma(x, elementary::cos(z), V(-0.5) * ratio));
  }
};
TORCHOPS_REGISTER(Snake);

}  // namespace torchops
