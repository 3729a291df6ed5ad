// A CPU's arithmetic on at::vec, for the instruction set that this file is being built for.
#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <algorithm>
#include <type_traits>

#include "functions/coefficients.h"
#include "functions/lanes.h"

namespace torchops::cpu {

#ifdef CPU_CAPABILITY_AVX512

// at::vec widens every comparison into a vector; AVX-512's mask registers already are a mask's
// bits.
template <class T>
struct Masks {
  using Value = at::vec::Vectorized<T>;
  using Mask = std::conditional_t<sizeof(T) == 4, __mmask16, __mmask8>;

  static __m512 native(at::vec::Vectorized<float> value) { return value; }
  static __m512d native(at::vec::Vectorized<double> value) { return value; }

  template <int kPredicate>
  static Mask compare(Value a, Value b) {
    if constexpr (sizeof(T) == 4)
      return _mm512_cmp_ps_mask(a, b, kPredicate);
    else
      return _mm512_cmp_pd_mask(a, b, kPredicate);
  }
  static Mask greater(Value a, Value b) { return compare<_CMP_GT_OQ>(a, b); }
  static Mask greater_or_nan(Value a, Value b) { return compare<_CMP_NLE_UQ>(a, b); }
  static Value select(Mask mask, Value value, Value no) {
    // Pinned to a register, or the compiler makes a masked load of it, which streams far slower.
    auto yes = native(value);
    asm("" : "+v"(yes));
    if constexpr (sizeof(T) == 4)
      return _mm512_mask_blend_ps(mask, no, yes);
    else
      return _mm512_mask_blend_pd(mask, no, yes);
  }
  static Mask from_bits(unsigned bits) { return static_cast<Mask>(bits); }
  static unsigned to_bits(Mask mask) { return mask; }
};

#else

// A mask is a vector whose lanes are all ones or all zeros.
template <class T>
struct Masks {
  using Value = at::vec::Vectorized<T>;
  using Mask = Value;
  using Int = at::vec::int_same_size_t<T>;
  using Ints = at::vec::Vectorized<Int>;

  static Mask greater(Value a, Value b) { return a > b; }
  static Mask greater_or_nan(Value a, Value b) { return (a <= b) ^ at::vec::cast<T>(Ints(-1)); }
  static Value select(Mask mask, Value yes, Value no) { return Value::blendv(no, yes, mask); }
  static Mask from_bits(unsigned bits) {
    static constexpr Int kLaneBits[] = {1, 2, 4, 8, 16, 32, 64, 128};
    static_assert(Value::size() <= 8);
    const Ints lane_bits = Ints::loadu(kLaneBits);
    return at::vec::cast<T>((Ints(static_cast<Int>(bits & 0xff)) & lane_bits) == lane_bits);
  }
  static unsigned to_bits(Mask mask) {
#ifdef CPU_CAPABILITY_AVX2
    if constexpr (sizeof(T) == 4)
      return _mm256_movemask_ps(mask);
    else
      return _mm256_movemask_pd(mask);
#else
    Int lanes[Value::size()];
    mask.store(lanes);
    unsigned bits = 0;
    for (int i = 0; i < Value::size(); ++i) bits |= lanes[i] & (1 << i);
    return bits;
#endif
  }
};

#endif

// The Unit of Lanes, for float or double.
template <class T>
struct Vector : Masks<T> {
  using Scalar = T;
  using Value = at::vec::Vectorized<T>;
  static constexpr int kWidth = Value::size();

  static Value fma(Value a, Value b, Value c) { return at::vec::fmadd(a, b, c); }
  static Value fnma(Value a, Value b, Value c) { return at::vec::fnmadd(a, b, c); }
  static Value abs(Value x) { return x.abs(); }
  static Value reciprocal(Value x) { return Value(1) / x; }
  static Value erfc(Value x) { return x.erfc(); }
  static Value at_most(Value x, Value limit) { return at::vec::clamp_max(x, limit); }
  static Value at_least(Value x, Value limit) { return at::vec::clamp_min(x, limit); }

  // 2^x = 2^n * 2^(x - n) for the nearest integer n. at::vec's own is a call into Sleef, or,
  // as exp_u20, turns NaN into inf.
  template <bool kCoarse>
  static Value exp2(Value x) {
    if constexpr (sizeof(T) == 8) {
      return x.exp2();
    } else {
      // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits, here with the
      // exponent's bias. n = -127 then makes the scale zero.
      const Value shifter(0x1.8p23f + 127);
      x = at_least(x, Value(-127));
      const Value shifted = x + shifter;
      Lanes<Vector, 1, kCoarse> fraction;
      fraction.part[0] = x - (shifted - shifter);
      const auto power = kCoarse ? exp2_fraction_coarse(fraction) : exp2_fraction_fine(fraction);
      const auto scale = at::vec::cast<int32_t>(shifted) << at::vec::Vectorized<int32_t>(23);
      return power.part[0] * at::vec::cast<float>(scale);
    }
  }
};

template <class T>
using Compute = std::conditional_t<std::is_same_v<T, double>, double, float>;

// One step of a loop over stored type T: at least two registers, which is one of a 16-bit type and
// gives the CPU independent work, and at least a byte of a mask.
template <class T>
struct Step {
  using Unit = Vector<Compute<T>>;
  static constexpr int kParts = std::max(2, 8 / Unit::kWidth);
  static constexpr int kLanes = kParts * Unit::kWidth;
  using V = Lanes<Unit, kParts, sizeof(T) == 2>;

  // From T or from its compute type.
  template <class Stored>
  static V load(const Stored* from) {
    V values;
    TORCHOPS_UNROLL
    for (int i = 0; i < kParts; ++i) {
      if constexpr (sizeof(Stored) == 2) {
        at::vec::load_to_float(from + i * Unit::kWidth, values.part[i]);
      } else {
        values.part[i] = Unit::Value::loadu(from + i * Unit::kWidth);
      }
    }
    return values;
  }

  template <class Stored>
  static void store(Stored* to, const V& values) {
    if constexpr (sizeof(Stored) == 2) {
      static_assert(kParts == 2);
      at::vec::convert_from_float<Stored>(values.part[0], values.part[1]).store(to);
    } else {
      TORCHOPS_UNROLL
      for (int i = 0; i < kParts; ++i) values.part[i].store(to + i * Unit::kWidth);
    }
  }
};

}  // namespace torchops::cpu
