// The functions that formulas call most, for any argument. In float32 they are inline
// arithmetic wherever that beats the maths library. Plain ones are good to about 2 ulp, and coarse
// ones to about 1/100 of a float16 ulp.
#pragma once

#ifndef __CUDACC__
#include <string.h>
#endif

#include "math/distributions.h"
#include "math/lanes.h"

namespace torchops::elementary {

constexpr float kLog2eHigh = kLog2e, kLog2eLow = kLog2e - kLog2eHigh;

TORCHOPS_INLINE float infinity() {
#ifdef __CUDACC__
  return __int_as_float(0x7f800000);
#else
  return __builtin_inff();
#endif
}

// The exact reductions below need a fused multiply-add.
template <class V>
constexpr bool kInline = !V::kDouble && V::Unit::kFusesMultiplyAdd;
// A GPU's library is inline already, and uses its special function unit.
template <class V>
constexpr bool kInlineOnCpu = kInline<V> && V::Unit::kWidth > 1;

template <class V>
TORCHOPS_INLINE V exp(V x) {
  if constexpr (kInlineOnCpu<V>) {
    x = at_most(at_least(x, V(-104)), V(89));
    const V n = fma(x, V(kLog2eHigh), V(kShifter)) - V(kShifter);
    return scaled(exp2_fraction_fine(fma(x, V(kLog2eLow), fma(x, V(kLog2eHigh), -n))), n);
  } else if constexpr (kInline<V> && V::kCoarse) {
    return library_exp2(x * V(kLog2e));
  } else {
    return library_exp(x);
  }
}

// (2^(n + fraction) - 1) / 2, from `shifted`, which is n + kShifter + 126. Halved, it cannot
// overflow for n = 128.
template <class V>
TORCHOPS_INLINE V half_exp2m1(V shifted, V fraction) {
  const V scale = low_bits_to_exponent(shifted);
  const V slope = V::kCoarse ? exp2m1_over_x_coarse(fraction) : exp2m1_over_x_fine(fraction);
  return fma(scale * fraction, slope, scale - V(0.5));
}

template <class V>
TORCHOPS_INLINE V expm1(V x) {
  if constexpr (kInlineOnCpu<V>) {
    x = at_most(at_least(x, V(-20)), V(89));
    const V shifted = fma(x, V(kLog2eHigh), V(kShifter + 126));
    const V fraction = fma(x, V(kLog2eHigh), V(kShifter + 126) - shifted);
    return V(2) * half_exp2m1(shifted, fma(x, V(kLog2eLow), fraction));
  } else if constexpr (kInline<V> && V::kCoarse) {
    // exp(x) - 1 cancels near zero, where three terms of the series are enough.
    const V near = x * polynomial(x, 1, 1.0 / 2, 1.0 / 6);
    return select(abs(x) > V(0x1p-5), exp2(x * V(kLog2e)) - V(1), near);
  } else {
    return library_expm1(x);
  }
}

template <class V>
TORCHOPS_INLINE V log1p(V x) {
  if constexpr (kInline<V> && !kInlineOnCpu<V> && V::kCoarse) {
    // 1 + x loses the digits of a small x, for which three terms of the series are enough.
    const V near = x * polynomial(x, 1, -1.0 / 2, 1.0 / 3);
    return select(abs(x) > V(0x1p-5), rough_log2(V(1) + x) * V(kLn2), near);
  } else {
    return library_log1p(x);
  }
}

template <class V>
TORCHOPS_INLINE V tanh(V x) {
  if constexpr (kInlineOnCpu<V>) {
    x = at_most(at_least(x, V(-10)), V(10));
    const V shifted = fma(x, V(2 * kLog2e), V(kShifter + 126));
    const V half = half_exp2m1(shifted, fma(x, V(2 * kLog2e), V(kShifter + 126) - shifted));
    return half / (half + V(1));
  } else if constexpr (kInline<V> && V::kCoarse) {
    // 1 - 2 / (e^2x + 1) cancels near zero, where tanh(x) is x.
    const V far = fnma(V(2), reciprocal(exp2(x * V(2 * kLog2e)) + V(1)), V(1));
    return select(abs(x) > V(0x1p-7), far, x);
  } else {
    return library_tanh(x);
  }
}

template <class V>
TORCHOPS_INLINE V erf(V x) {
  // On a CPU, this is faster than the library's.
  if constexpr (!V::kDouble && V::Unit::kWidth > 1) {
    const V a = at_most(abs(x), V(5));
    const V tail = exp2(log2_normal_tail_fine(a * V(1.4142135623730951)));
    return select(a > V(1), copysign(fnma(V(2), tail, V(1)), x), x * erf_over_x(x * x));
  } else {
    return library_erf(x);
  }
}

// x less the nearest whole number. A CPU does without <math.h>, which is slow to compile.
TORCHOPS_INLINE double less_whole(double x) {
#ifdef __CUDACC__
  return x - ::rint(x);
#else
  return x - __builtin_rint(x);
#endif
}

// x less a whole number of turns, for any x. 1 / (2 pi) is in pieces of 29 bits, so that each
// product is exact, and can drop its whole part.
inline TORCHOPS_OUTLINE float less_turns(float x) {
  constexpr double kPieces[] = {0x145f306dp-31,  0x19391054p-60,  0x14fe13abp-89,
                                0x1d1f534dp-118, 0x1b81b6c5p-147, 0x5664f10p-176};
  double turns = 0;
  TORCHOPS_UNROLL
  for (const double piece : kPieces) turns += less_whole(x * piece);
  return static_cast<float>(less_whole(turns) * 6.283185307179586);
}

// The largest angle that less_half_turns() reduces accurately.
constexpr float kLargestAngle = 100000;

// An angle with the same sine and cosine as x, which is small enough for sin() and cos() below.
template <class V>
TORCHOPS_INLINE V small_angle(V x) {
  if constexpr (kInline<V>) {
    if (__builtin_expect(any(abs(x) > V(kLargestAngle)), 0)) {
      float lanes[sizeof(x) / sizeof(float)];
      memcpy(lanes, &x, sizeof(x));
      for (float& lane : lanes)
        lane = lane > kLargestAngle || lane < -kLargestAngle ? less_turns(lane) : lane;
      memcpy(static_cast<void*>(&x), lanes, sizeof(x));
    }
  }
  return x;
}

// x - n pi, for n a multiple of 1/2.
template <class V>
TORCHOPS_INLINE V less_half_turns(V x, V n) {
  const V near = fnma(n, V(-0x1.777a5cp-24f), fnma(n, V(0x1.921fb6p+1f), x));
  return V::kCoarse ? near : fnma(n, V(-0x1.ee59dap-49f), near);
}

constexpr double kPerPi = 0.3183098861837907;

template <class V>
TORCHOPS_INLINE V sin(V x) {
  if constexpr (kInline<V>) {
    const V shifted = fma(x, V(kPerPi), V(kShifter));
    const V r = less_half_turns(x, shifted - V(kShifter));
    return negated_if_odd(r * (V::kCoarse ? sin_over_x_coarse(r * r) : sin_over_x_fine(r * r)),
                          shifted);
  } else {
    return library_sin(x);
  }
}

template <class V>
TORCHOPS_INLINE V cos(V x) {
  if constexpr (!kInline<V>) {
    return library_cos(x);
  } else if constexpr (V::kCoarse) {
    // The compiler shares these two lines with the sine of the same angle.
    const V shifted = fma(x, V(kPerPi), V(kShifter));
    const V r = less_half_turns(x, shifted - V(kShifter));
    return negated_if_odd(cos_coarse(r * r), shifted);
  } else {
    // As a sine about its nearest zero, which keeps the relative error small there.
    const V shifted = fma(x, V(kPerPi), V(0.5)) + V(kShifter);
    const V r = less_half_turns(x, shifted - V(kShifter) - V(0.5));
    return negated_if_odd(r * sin_over_x_fine(r * r), shifted);
  }
}

// x^p, for a p that is the same in every lane.
template <class V>
TORCHOPS_INLINE V power_of_number(V x, V p) {
  if (any(p == V(2))) return x * x;
  if (any(p == V(1))) return x;
  if (any(p == V(3))) return x * x * x;
  if (any(p == V(0.5))) return library_sqrt(x);
  if (any(p == V(-0.5))) return V(1) / library_sqrt(x);
  return library_pow(x, p);
}

}  // namespace torchops::elementary
