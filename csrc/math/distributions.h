// Distributions that are symmetric about zero, at a finite a >= 0. The upper tail is small where
// the CDF is near 0 or 1, so formulas built on it neither cancel nor overflow.
#pragma once

#include "math/coefficients.h"

namespace torchops {

constexpr double kLog2e = 1.4426950408889634, kLn2 = 0.6931471805599453;

template <class V>
struct Tail {
  V mass;     // P(X > a)
  V density;  // at a
};

struct Normal {
  template <class V>
  static TORCHOPS_INLINE Tail<V> at(V a) {
    constexpr double kLog2Peak = -1.3257480647361595;  // log2(1 / sqrt(2 pi))
    const V density = exp2(fma(a * a, V(-kLog2e / 2), V(kLog2Peak)));
    if constexpr (V::kDouble && V::Unit::kWidth == 1) {
      // A GPU's erfc costs twice this, and has an exponential of its own.
      const V r = reciprocal(a + V(4));
      return {density * (r * mills_ratio_double(fma(V(4), r, V(-0.75)))), density};
    } else if constexpr (V::kDouble) {
      return {V(0.5) * library_erfc(a * V(0.7071067811865476)), density};
    } else if constexpr (V::kCoarse) {
      return {exp2(log2_normal_tail_coarse(a)), density};
    } else {
      return {exp2(log2_normal_tail_fine(a)), density};
    }
  }
};

// The CDF is sigmoid(a).
struct Logistic {
  // From e^-a.
  template <class V>
  static TORCHOPS_INLINE Tail<V> with_odds(V odds) {
    const V cdf = reciprocal(V(1) + odds);
    const V mass = odds * cdf;
    return {mass, mass * cdf};
  }
  template <class V>
  static TORCHOPS_INLINE Tail<V> at(V a) {
    return with_odds(exp2(a * V(-kLog2e)));
  }
  // log(1 + e^-a)
  template <class V>
  static TORCHOPS_INLINE V minus_log_cdf(V a) {
    const V odds = exp2(a * V(-kLog2e));
    if constexpr (V::kDouble) {
      return library_log1p(odds);
    } else {
      return odds * (V::kCoarse ? log1p_over_x_coarse(odds) : log1p_over_x_fine(odds));
    }
  }
};

// The CDF is sigmoid(1.702 a).
struct LogisticNormal {
  template <class V>
  static TORCHOPS_INLINE Tail<V> at(V a) {
    constexpr double kScale = 1.702;
    const Tail<V> tail = Logistic::with_odds(exp2(a * V(-kLog2e * kScale)));
    return {tail.mass, tail.density * V(kScale)};
  }
};

// The CDF is (1 + tanh(u)) / 2 = sigmoid(2u), with u = sqrt(2 / pi) (a + 0.044715 a^3).
struct TanhNormal {
  template <class V>
  static TORCHOPS_INLINE Tail<V> at(V a) {
    constexpr double kLinear = 2 * 0.7978845608028654;
    constexpr double kCubic = kLinear * 0.044715;
    const V square = a * a;
    const V log2_odds = a * fma(square, V(-kLog2e * kCubic), V(-kLog2e * kLinear));
    const Tail<V> tail = Logistic::with_odds(exp2(log2_odds));
    return {tail.mass, tail.density * fma(square, V(3 * kCubic), V(kLinear))};
  }
};

}  // namespace torchops
