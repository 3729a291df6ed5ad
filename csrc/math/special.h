// The derivatives of lgamma, and the inverse of erf, which no platform's library has in full.
#pragma once

#include "math/elementary.h"

namespace torchops::special {

constexpr double kPi = 3.141592653589793;

// How far a recurrence raises an argument before the asymptotic series takes over.
template <class V>
constexpr int kRaise = V::kDouble ? 12 : 5;

// For x < 0 both functions come from their value at 1 - x, by the reflection formula.
template <class V>
TORCHOPS_INLINE V digamma(V x) {
  V z = select(V(0) > x, V(1) - x, x), passed(0);
  for (int i = 0; i < kRaise<V>; ++i, z = z + V(1)) passed = passed + V(1) / z;
  // The coefficients are the Bernoulli numbers B(2k), each over 2k.
  const V w = V(1) / (z * z);
  const V series = polynomial(w, 1.0 / 12, -1.0 / 120, 1.0 / 252, -1.0 / 240, 1.0 / 132,
                              -691.0 / 32760, 1.0 / 12);
  const V result = library_log(z) - V(0.5) / z - w * series - passed;
  if (!any(V(0) > x)) return result;
  const V rest = x - nearest(x);
  const V reflected = result - V(kPi) / library_tan(V(kPi) * rest);
  return select(V(0) > x, select(rest == V(0), V(0 * elementary::infinity()), reflected), result);
}

template <class V>
TORCHOPS_INLINE V trigamma(V x) {
  V z = select(V(0) > x, V(1) - x, x), passed(0);
  for (int i = 0; i < kRaise<V>; ++i, z = z + V(1)) passed = passed + V(1) / (z * z);
  // The coefficients are the Bernoulli numbers B(2k).
  const V w = V(1) / (z * z);
  const V series =
      polynomial(w, 1, 1.0 / 6, -1.0 / 30, 1.0 / 42, -1.0 / 30, 5.0 / 66, -691.0 / 2730, 7.0 / 6);
  const V result = passed + (series / z + V(0.5) * w);
  if (!any(V(0) > x)) return result;
  const V ratio = V(kPi) / elementary::sin(V(kPi) * (x - nearest(x)));
  return select(V(0) > x, ratio * ratio - result, result);
}

// A GPU's library has it. A CPU refines Winitzki's approximation (2008) by Halley's method.
template <class V>
TORCHOPS_INLINE V erfinv(V y) {
#ifdef __CUDACC__
  TORCHOPS_UNROLL
  for (auto& lane : y.part) lane = ::erfinv(lane);
  return y;
#else
  constexpr double kShape = 0.147, kHalfRootPi = 0.886226925452758;
  const V size = abs(y), log = library_log((V(1) - size) * (V(1) + size));
  const V middle = fma(log, V(0.5), V(2 / (kPi * kShape)));
  const V root = library_sqrt(middle * middle - log / V(kShape));
  V x = select(size > V(0.03), library_sqrt(root - middle), size * V(kHalfRootPi));
  for (int i = 0; i < (V::kDouble ? 3 : 2); ++i) {
    // Near 1, only the complements have any digits in which to differ.
    const V excess = select(size > V(0.5), (V(1) - size) - library_erfc(x), library_erf(x) - size);
    const V step = excess * V(kHalfRootPi) * elementary::exp(x * x);
    x = x - step / fma(x, step, V(1));
  }
  return copysign(select(size == V(1), V(elementary::infinity()), x), y);
#endif
}

}  // namespace torchops::special
