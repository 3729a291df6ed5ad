// 2^x for a register of floats, as 2^n * 2^(x - n) for the integer n that is nearest to x.
#pragma once

#include "math/coefficients.h"
#include "math/lanes.h"
#include "math/polynomial.h"

namespace torchops::cpu {

// For x in [-1/2, 1/2].
template <class Unit, bool kCoarse, class Value>
Value exp2_fraction(Value x) {
  Lanes<Unit, 1, kCoarse> lanes;
  lanes.part[0] = x;
  return (kCoarse ? exp2_fraction_coarse(lanes) : exp2_fraction_fine(lanes)).part[0];
}

// For a unit with no instruction that scales by 2^n.
template <class Unit, bool kCoarse, class Value>
Value exp2_by_shifting(Value x) {
  // The low bits get n with the exponent's bias, so n = -127 makes the scale zero.
  constexpr float shifter = kShifter + 127;
  x = Unit::at_least(x, Unit::broadcast(-127));
  const Value shifted = x + shifter;
  return exp2_fraction<Unit, kCoarse>(x - (shifted - shifter)) *
         Unit::low_bits_to_exponent(shifted);
}

}  // namespace torchops::cpu
