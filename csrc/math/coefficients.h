// Written by scripts/fit_coefficients.py. Errors are those of exact arithmetic.
#pragma once

#include "math/polynomial.h"

namespace torchops {

// 2^x on [-1/2, 1/2]; relative error 2.8e-06.
template <class V>
TORCHOPS_INLINE V exp2_fraction_coarse(V x) {
  return polynomial(x, 1, 0.693124175, 0.240240917, 0.0559064895, 0.00958312768);
}

// 2^x on [-1/2, 1/2]; relative error 3.0e-09.
template <class V>
TORCHOPS_INLINE V exp2_fraction_fine(V x) {
  return polynomial(x, 1, 0.693147182, 0.240226477, 0.0555035993, 0.00961850584, 0.00133908063,
                    0.000153264715);
}

// log2 P(N(0, 1) > a) for a >= 0; absolute error 8.7e-07 in max(1, a) * tail.
template <class V>
TORCHOPS_INLINE V log2_normal_tail_coarse(V x) {
  return polynomial(x, -1, -1.1510582, -0.459433794, -0.0522850081, 0.00724089891, -0.000491539657);
}

// log2 P(N(0, 1) > a) for a >= 0; absolute error 1.5e-08 in max(1, a) * tail.
template <class V>
TORCHOPS_INLINE V log2_normal_tail_fine(V x) {
  return polynomial(x, -1, -1.151106, -0.459198594, -0.0525327846, 0.00712581025, -0.000190986349,
                    -0.000161559699, 3.37883794e-05, -2.33880587e-06);
}

// sin(t) / t at x = t^2, for t up to 1.59; relative error 1.2e-06.
template <class V>
TORCHOPS_INLINE V sin_over_x_coarse(V x) {
  return polynomial(x, 1, -0.166657895, 0.00831330474, -0.000185101104);
}

// sin(t) / t at x = t^2, for t up to 1.59; relative error 7.5e-09.
template <class V>
TORCHOPS_INLINE V sin_over_x_fine(V x) {
  return polynomial(x, 1, -0.166666582, 0.00833303016, -0.000198068505, 2.59951821e-06);
}

// cos(t) at x = t^2, for t up to 1.59; absolute error 6.0e-08.
template <class V>
TORCHOPS_INLINE V cos_coarse(V x) {
  return polynomial(x, 1, -0.499999255, 0.041663792, -0.00138543348, 2.31563954e-05);
}

// (2^x - 1) / x on [-1/2, 1/2]; relative error 4.4e-07.
template <class V>
TORCHOPS_INLINE V exp2m1_over_x_coarse(V x) {
  return polynomial(x, 0.693147123, 0.240223587, 0.055505231, 0.00966589898, 0.00133275008);
}

// (2^x - 1) / x on [-1/2, 1/2]; relative error 1.3e-08.
template <class V>
TORCHOPS_INLINE V exp2m1_over_x_fine(V x) {
  return polynomial(x, 0.693147182, 0.240226492, 0.0555036739, 0.00961831119, 0.00133873837,
                    0.00015382086);
}

// log(1 + x) / x on [0, 1]; relative error 9.6e-06.
template <class V>
TORCHOPS_INLINE V log1p_over_x_coarse(V x) {
  return polynomial(x, 1, -0.499539465, 0.326225996, -0.212403953, 0.103592359, -0.0247344356);
}

// log(1 + x) / x on [0, 1]; relative error 3.3e-08.
template <class V>
TORCHOPS_INLINE V log1p_over_x_fine(V x) {
  return polynomial(x, 1, -0.499996483, 0.3332133, -0.248572171, 0.191538483, -0.137541875,
                    0.0792088285, -0.0300683007, 0.00536542246);
}

// erf(t) / t at x = t^2, for t up to 1; relative error 5.2e-08.
template <class V>
TORCHOPS_INLINE V erf_over_x(V x) {
  return polynomial(x, 1.12837923, -0.376130342, 0.11288169, -0.0270439349, 0.0055471356,
                    -0.00111453375, 0.000181596275);
}

// tan(t) / t at x = t^2, for t up to 0.8; relative error 4.4e-06.
template <class V>
TORCHOPS_INLINE V tan_over_x_coarse(V x) {
  return polynomial(x, 1, 0.33311978, 0.13647075, 0.0400869288, 0.0443395674);
}

// atan(t) / t at x = t^2, for t up to 1; relative error 5.0e-06.
template <class V>
TORCHOPS_INLINE V atan_over_x_coarse(V x) {
  return polynomial(x, 1, -0.333088994, 0.196183026, -0.122514799, 0.0587700047, -0.0139550027);
}

// acos(x) / sqrt(1 - x) on [0, 1]; relative error 8.6e-07.
template <class V>
TORCHOPS_INLINE V acos_over_root_coarse(V x) {
  return polynomial(x, 1.57079637, -0.214536339, 0.0880106539, -0.0452641249, 0.0196529478,
                    -0.00444715936);
}

// (2^x - 1) / x on [-1/2, 1/2]; absolute error 4.1e-17.
template <class V>
TORCHOPS_INLINE V exp2m1_over_x_double(V x) {
  return polynomial(x, 0.69314718055994529, 0.24022650695910097, 0.055504108664821625,
                    0.0096181291076068865, 0.0013333558146406469, 0.00015403530441738847,
                    1.5252733841558449e-05, 1.3215442586429446e-06, 1.0178057086967843e-07,
                    7.0725862145606216e-09, 4.4558180309131894e-10);
}

// (a + 4) * tail / density of N(0, 1), at x = 4 / (a + 4) - 3/4; absolute error 7.6e-17 in max(1,
// a) * tail.
template <class V>
TORCHOPS_INLINE V mills_ratio_double(V x) {
  return polynomial(x, 2.9660363212380512, 5.8487923777218169, 7.6474954633337919,
                    6.304928446929285, 2.4251458238946819, -0.71763108096225603,
                    -1.0082797002726849, 0.11888366696171974, 0.40023946530477611,
                    -0.084277241922697421, -0.16313510189461206, 0.081847748820878419,
                    0.053428480354086927, -0.065937757272683473, -0.0082202747380391242,
                    0.046638818758046444, 0.018299265634861603);
}

}  // namespace torchops
