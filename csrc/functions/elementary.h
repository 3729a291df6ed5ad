// The functions that users' formulas call most, for any argument. In float32 they are inline
// arithmetic wherever that beats the maths library. Plain ones are good to about 2 ulp, and coarse
// ones to about 1/100 of a float16 ulp.
#pragma once

#include "functions/distributions.h"
#include "functions/lanes.h"

namespace torchops::elementary {

// Adding this rounds a float below 2^22 to a whole number, and leaves that in the lowest bits.
constexpr float kShifter = 0x1.8p23f;
constexpr float kLog2eHigh = kLog2e, kLog2eLow = kLog2e - kLog2eHigh;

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
  } else {
    return library_expm1(x);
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
  // at::vec's own has no relative accuracy near zero.
  if constexpr (!V::kDouble && V::Unit::kWidth > 1) {
    const V a = at_most(abs(x), V(5));
    const V tail = exp2(log2_normal_tail_fine(a * V(1.4142135623730951)));
    return select(a > V(1), copysign(fnma(V(2), tail, V(1)), x), x * erf_over_x(x * x));
  } else {
    return library_erf(x);
  }
}

// x - n * pi, for n a multiple of 1/2 and x up to kLargestAngle.
constexpr float kLargestAngle = 100000;
template <class V>
TORCHOPS_INLINE V less_half_turns(V x, V n) {
  const V near = fnma(n, V(-0x1.777a5cp-24f), fnma(n, V(0x1.921fb6p+1f), x));
  return V::kCoarse ? near : fnma(n, V(-0x1.ee59dap-49f), near);
}

template <bool kCosine, class V>
TORCHOPS_OUTLINE V any_sine(V x) {
  return kCosine ? library_cos(x) : library_sin(x);
}

template <bool kCosine, class V>
TORCHOPS_INLINE V sine(V x) {
  if constexpr (kInline<V>) {
    constexpr double kPerPi = 0.3183098861837907;
    V result;
    if constexpr (kCosine && !V::kCoarse) {
      // As a sine about its nearest zero, which keeps the relative error small there.
      const V shifted = fma(x, V(kPerPi), V(0.5)) + V(kShifter);
      const V r = less_half_turns(x, shifted - V(kShifter) - V(0.5));
      result = negated_if_odd(r * sin_over_x_fine(r * r), shifted);
    } else {
      // The compiler shares these lines between the sine and the cosine of one angle.
      const V shifted = fma(x, V(kPerPi), V(kShifter));
      const V r = less_half_turns(x, shifted - V(kShifter)), square = r * r;
      result = negated_if_odd(kCosine      ? cos_coarse(square)
                              : V::kCoarse ? r * sin_over_x_coarse(square)
                                           : r * sin_over_x_fine(square),
                              shifted);
    }
    const auto large = abs(x) > V(kLargestAngle);
    if (__builtin_expect(any(large), 0)) {
      V exact;
      TORCHOPS_UNROLL
      for (int i = 0; i < V::kParts; ++i) {
        Lanes<typename V::Unit, 1, false> one;
        one.part[0] = x.part[i];
        exact.part[i] = any_sine<kCosine>(one).part[0];
      }
      result = select(large, exact, result);
    }
    return result;
  } else {
    return kCosine ? library_cos(x) : library_sin(x);
  }
}

template <class V>
TORCHOPS_INLINE V sin(V x) {
  return sine<false>(x);
}

template <class V>
TORCHOPS_INLINE V cos(V x) {
  return sine<true>(x);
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
