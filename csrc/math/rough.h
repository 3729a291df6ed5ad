// Functions for 16-bit results on a GPU, built on its special function unit. With the maths
// library's, arithmetic would take longer than memory. These are good to about 1/50 of a float16
// ulp.
//
// The unit's logarithm has a small absolute error, not a small relative one. So where a result is
// near zero, a short series takes over.
#pragma once

#include "math/elementary.h"

namespace torchops::rough {

// Whether V may use these.
template <class V>
constexpr bool kSuits = V::kCoarse && V::Unit::kWidth == 1;

constexpr double kHalfPi = 1.5707963267948966;

// log2(x), for a subnormal x too. `scale` is 2^24, or a NaN to pass over those and zero.
template <class V>
TORCHOPS_INLINE V any_log2(V x, V scale = V(0x1p24)) {
  const auto tiny = V(0x1p-126) > x;
  return rough_log2(select(tiny, x * scale, x)) - select(tiny, V(24), V(0));
}

// factor * log(x)
template <class V>
TORCHOPS_INLINE V log(V x, float factor = 1) {
  const V t = x - V(1), near = t * polynomial(t, factor, -factor / 2, factor / 3);
  return select(abs(t) > V(0x1p-5), any_log2(x) * V(factor * kLn2), near);
}

// log2(x^(p - less)), or a NaN in the lanes that this cannot do: a negative x, a large p, which
// would magnify the logarithm's error, and a p of 0 to 3, which is left to exact products.
template <class V>
TORCHOPS_INLINE V log2_of_power(V x, V p, float less) {
  const V nan(0 * elementary::infinity());
  const auto whole = nearest(p) == p;
  const auto never = (abs(p) > V(32)) | (whole & (p >= V(0)) & (V(3) >= p));
  // A whole power may keep the sign of a -0.0.
  return select(never, nan, p - V(less)) * any_log2(x, select(whole, nan, V(0x1p24)));
}
template <class V>
TORCHOPS_INLINE V pow(V x, V p) {
  return exp2(log2_of_power(x, p, 0));
}
// p * x^(p - 1). The power alone may overflow where the product does not.
template <class V>
TORCHOPS_INLINE V pow_slope(V x, V p) {
  return copysign(V(1), p) * exp2(log2_of_power(x, p, 1) + any_log2(abs(p)));
}

// `quick`, with the lanes of slow() in place of its NaNs. One sum shows whether there are any,
// and is cheaper than a comparison of each lane.
template <class V, class Slow>
TORCHOPS_INLINE V or_else(V quick, const Slow& slow) {
  float sum = 0;
  TORCHOPS_UNROLL
  for (int i = 0; i < V::kParts; ++i) sum += abs(quick).part[i];
  if (sum == sum) return quick;
  const V rest = slow();
  return select(quick == quick, quick, rest);
}

template <class V>
TORCHOPS_INLINE V tan(V x) {
  // r is x less the nearest multiple of pi / 2. Past an odd one, tan(x) is -1 / tan(r).
  const V shifted = fma(x, V(elementary::kPerPi), V(kShifter / 2));
  using Fine = typename V::Fine;  // near a pole, the result is as accurate as r is
  const V r(elementary::less_half_turns(Fine(x), Fine(shifted - V(kShifter / 2))));
  const V t = r * tan_over_x_coarse(r * r), result = select(is_odd(shifted), reciprocal(-t), t);
  const auto large = abs(x) > V(elementary::kLargestAngle);
  return __builtin_expect(any(large), 0) ? select(large, library_tan(x), result) : result;
}

// acos(abs(x))
template <class V>
TORCHOPS_INLINE V acos_of_size(V x) {
  return rough_sqrt(V(1) - abs(x)) * acos_over_root_coarse(abs(x));
}

template <class V>
TORCHOPS_INLINE V acos(V x) {
  const V angle = acos_of_size(x);
  return select(V(0) > x, V(2 * kHalfPi) - angle, angle);
}

template <class V>
TORCHOPS_INLINE V asin(V x) {
  const V far = copysign(V(kHalfPi) - acos_of_size(x), x);
  return select(abs(x) > V(0.11), far, x * polynomial(x * x, 1, 1.0 / 6));
}

template <class V>
TORCHOPS_INLINE V atan(V x) {
  const auto steep = abs(x) > V(1);
  const V slope = select(steep, reciprocal(abs(x)), abs(x));
  const V angle = slope * atan_over_x_coarse(slope * slope);
  return copysign(select(steep, V(kHalfPi) - angle, angle), x);
}

// The t >= 0 that has this sinh and cosh: the logarithm of their sum, halved so as not to overflow.
template <class V>
TORCHOPS_INLINE V area(V sinh, V cosh) {
  const V far = fma(rough_log2(fma(V(0.5), sinh, V(0.5) * cosh)), V(kLn2), V(kLn2));
  return select(sinh > V(0x1p-4), far, sinh * polynomial(sinh * sinh, 1, -1.0 / 6));
}

// In these two, at_most() takes over where the square under the root has overflowed.
template <class V>
TORCHOPS_INLINE V asinh(V x) {
  return copysign(area(abs(x), at_most(rough_sqrt(fma(x, x, V(1))), abs(x) + V(1))), x);
}
template <class V>
TORCHOPS_INLINE V acosh(V x) {
  return area(at_most(rough_sqrt((x - V(1)) * (abs(x) + V(1))), x), x);
}

template <class V>
TORCHOPS_INLINE V atanh(V x) {
  const V far = V(kLn2 / 2) * (rough_log2(V(1) + x) - rough_log2(V(1) - x));
  return select(abs(x) > V(0x1p-4), far, x * polynomial(x * x, 1, 1.0 / 3));
}

template <class V>
TORCHOPS_INLINE V erf(V x) {
  const V tail = exp2(log2_normal_tail_coarse(at_most(abs(x) * V(1.4142135623730951), V(8))));
  const V near = x * polynomial(x * x, 1.12837917, -0.376126389, 0.112837917);
  return select(abs(x) > V(0.25), copysign(fnma(V(2), tail, V(1)), x), near);
}

}  // namespace torchops::rough
