// The Unit of Lanes on at::vec: AVX-512, AVX2 or NEON.
#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <type_traits>

#include "cpu/dtypes.h"
#include "cpu/exp2.h"
#include "cpu/halves.h"
#include "functions/polynomial.h"

namespace torchops::cpu {

#ifdef CPU_CAPABILITY_AVX512

template <class Unit, bool kCoarse>
Floats exp2_by_scaling(Floats x) {
  constexpr int kNearest = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;
  // Lanes that would underflow are left out, as that is slow on some CPUs.
  const __mmask16 normal = _mm512_cmp_ps_mask(x, Floats(-126), _CMP_NLT_UQ);
  const Floats fraction = _mm512_reduce_ps(x, kNearest);
  return _mm512_maskz_scalef_ps(normal, exp2_fraction<Unit, kCoarse>(fraction), x - fraction);
}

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
  static Mask greater_or_equal(Value a, Value b) { return compare<_CMP_GE_OQ>(a, b); }
  static Mask equal(Value a, Value b) { return compare<_CMP_EQ_OQ>(a, b); }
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
  static Mask from_bits(unsigned bits, int first) { return static_cast<Mask>(bits >> first); }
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
  static Mask greater_or_equal(Value a, Value b) { return a >= b; }
  static Mask equal(Value a, Value b) { return a == b; }
#ifdef CPU_CAPABILITY_AVX2
  static Mask greater_or_nan(Value a, Value b) {
    if constexpr (sizeof(T) == 4)
      return _mm256_cmp_ps(a, b, _CMP_NLE_UQ);
    else
      return _mm256_cmp_pd(a, b, _CMP_NLE_UQ);
  }
  // Beside a zero this folds to one instruction, where a blend would take two.
  static Value select(Mask mask, Value yes, Value no) {
    const auto bits = [](Value value) -> __m256i { return at::vec::cast<Int>(value); };
    return at::vec::cast<T>(Ints((bits(mask) & bits(yes)) | (~bits(mask) & bits(no))));
  }
#else
  static Mask greater_or_nan(Value a, Value b) { return (a <= b) ^ at::vec::cast<T>(Ints(-1)); }
  static Value select(Mask mask, Value yes, Value no) { return Value::blendv(no, yes, mask); }
#endif
  static Mask from_bits(unsigned bits, int first) {
    constexpr int kWidth = Value::size();
    Int own[kWidth];
    TORCHOPS_UNROLL
    for (int i = 0; i < kWidth; ++i) own[i] = static_cast<Int>(1u << (first + i));
    const Ints lane_bits = Ints::loadu(own);
    return at::vec::cast<T>((Ints(static_cast<Int>(bits)) & lane_bits) == lane_bits);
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

template <class T>
struct Vector : Masks<T> {
  using Scalar = T;
  using Value = at::vec::Vectorized<T>;
  static constexpr int kWidth = Value::size();
  static constexpr bool kFusesMultiplyAdd = true;

  static Value fma(Value a, Value b, Value c) { return at::vec::fmadd(a, b, c); }
  static Value fnma(Value a, Value b, Value c) { return at::vec::fnmadd(a, b, c); }
  static Value abs(Value x) { return x.abs(); }
  static Value reciprocal(Value x) { return Value(1) / x; }
  static Value rsqrt(Value x) { return Value(1) / x.sqrt(); }
  static Value copysign(Value size, Value sign) { return size.abs() | (sign & Value(-0.0)); }
  static Value nearest(Value x) { return x.round(); }
  static Value at_most(Value x, Value limit) { return at::vec::clamp_max(x, limit); }
  static Value at_least(Value x, Value limit) { return at::vec::clamp_min(x, limit); }

#define TORCHOPS_UNARY(name) \
  static Value library_##name(Value x) { return x.name(); }
#define TORCHOPS_BINARY(name) \
  static Value library_##name(Value a, Value b) { return a.name(b); }
  TORCHOPS_LIBRARY(TORCHOPS_UNARY, TORCHOPS_BINARY)
#undef TORCHOPS_UNARY
#undef TORCHOPS_BINARY

  static Value shifted_left(Value x, int bits) {
    return at::vec::cast<T>(at::vec::cast<int32_t>(x) << at::vec::Vectorized<int32_t>(bits));
  }
  static Value low_bits_to_exponent(Value x) { return shifted_left(x, 23); }
  static Value negated_if_odd(Value x, Value bits) { return x ^ shifted_left(bits, 31); }
#if defined(CPU_CAPABILITY_AVX512)
  static Value look_up(const float* table, Value bits) {
    return _mm512_permutexvar_ps(_mm512_castps_si512(bits), _mm512_load_ps(table));
  }
#elif defined(CPU_CAPABILITY_AVX2)
  static Value look_up(const float* table, Value bits) {
    return _mm256_permutevar8x32_ps(_mm256_load_ps(table), _mm256_castps_si256(bits));
  }
#endif
  static Value scaled(Value x, Value n) {
#ifdef CPU_CAPABILITY_AVX512
    return _mm512_scalef_ps(x, n);
#else
    // In two halves, each of which is a normal number.
    const Value shifter(kShifter + 127), half = fma(n, Value(0.5), shifter);
    return x * low_bits_to_exponent(half) * low_bits_to_exponent(n - (half - shifter) + shifter);
#endif
  }
  // For float, at::vec's own is a call into Sleef, or, as exp_u20, turns NaN into inf.
  template <bool kCoarse>
  static Value exp2(Value x) {
    if constexpr (sizeof(T) == 8) {
      return x.exp2();
    } else {
#ifdef CPU_CAPABILITY_AVX512
      return exp2_by_scaling<Vector, kCoarse>(x);
#else
      return exp2_by_shifting<Vector, kCoarse>(x);
#endif
    }
  }

  template <class Stored>
  static Value load(const Stored* from) {
    if constexpr (sizeof(Stored) == 2) {
      return load_halves(from);
    } else {
      return Value::loadu(from);
    }
  }
  template <bool kExact = false, class Stored>
  static void store(Stored* to, Value low, Value high) {
    if constexpr (sizeof(Stored) == 2) {
      store_halves<kExact>(to, low, high);
    } else {
      low.store(to);
      high.store(to + kWidth);
    }
  }

  template <DType kType>
  static Value rounded(Value x) {
    if constexpr (sizeof(T) == 4) {
      TypeOf<kType> stored[2 * kWidth];
      store(stored, x, x);
      return load(stored);
    } else {
      T lanes[kWidth];
      x.store(lanes);
      for (T& lane : lanes) lane = round_as<kType>(lane);
      return load(lanes);
    }
  }
};

}  // namespace torchops::cpu
