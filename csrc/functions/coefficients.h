// Written by scripts/fit_coefficients.py. Errors are those of exact arithmetic.
#pragma once

#include "functions/polynomial.h"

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

}  // namespace torchops
