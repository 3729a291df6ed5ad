#pragma once

#include "common.h"

namespace torchops {

// Adding this rounds a float below 2^22 to a whole number, and leaves that in the lowest bits.
constexpr float kShifter = 0x1.8p23f;

// lowest + x * (next + x * (...)), by Horner's rule.
template <class V, class... Higher>
TORCHOPS_INLINE V polynomial(V x, typename V::Scalar lowest, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return V(lowest);
  } else {
    return fma(polynomial(x, higher...), x, V(lowest));
  }
}

// The function that is polynomial i of u - i, where i is the whole number nearest to u >= 0. Past
// the last piece it is constant. Each row holds one power's coefficients, and fills one register.
template <class V, int kTerms, int kPieces>
TORCHOPS_INLINE V piecewise(V u, const float (&rows)[kTerms][kPieces]) {
  u = at_most(u, V(kPieces - 1));
  const V piece = u + V(kShifter), t = u - (piece - V(kShifter));
  V result = look_up(rows[kTerms - 1], piece);
  TORCHOPS_UNROLL
  for (int power = kTerms - 2; power >= 0; --power) {
    result = fma(result, t, look_up(rows[power], piece));
  }
  return result;
}

}  // namespace torchops
