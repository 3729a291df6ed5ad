// The Unit of Lanes for AVX2 or AVX-512.
#pragma once

#include <immintrin.h>

#include "cpu/halves.h"
#include "cpu/sleef.h"

// Returns an intrinsic for a register of T: with `sqrt`, _mm256_sqrt_ps(...) or one of its kin.
#ifdef CPU_CAPABILITY_AVX512
#define TORCHOPS_INTRINSIC(name) _mm512_##name
#else
#define TORCHOPS_INTRINSIC(name) _mm256_##name
#endif
#define TORCHOPS_RETURN(name, ...)                     \
  if constexpr (sizeof(T) == 4) {                      \
    return TORCHOPS_INTRINSIC(name##_ps)(__VA_ARGS__); \
  } else {                                             \
    return TORCHOPS_INTRINSIC(name##_pd)(__VA_ARGS__); \
  }

namespace torchops::cpu {

#ifdef CPU_CAPABILITY_AVX512

// What differs between the two sets. Here a mask register holds one bit per lane.
template <class T>
struct InstructionSet : Portable<T> {
  using Value = Register<T>;
  using Mask = std::conditional_t<sizeof(T) == 4, __mmask16, __mmask8>;

  template <int kPredicate>
  static Mask compare(Value a, Value b) {
    if constexpr (sizeof(T) == 4) {
      return _mm512_cmp_ps_mask(a, b, kPredicate);
    } else {
      return _mm512_cmp_pd_mask(a, b, kPredicate);
    }
  }
  static Value select(Mask mask, Value yes, Value no) {
    // Pinned to a register, or the compiler makes a masked load of it, which streams far slower.
    asm("" : "+v"(yes));
    TORCHOPS_RETURN(mask_blend, mask, no, yes)
  }
  static Mask from_bits(unsigned bits, int first) { return static_cast<Mask>(bits >> first); }
  static unsigned to_bits(Mask mask) { return mask; }

  // Integers are compared and chosen by whole lanes of ones, as in Portable.
  template <class Comparison>
  static Mask mask_of(Comparison comparison) {
    const auto lanes = __m512i(Portable<T>::mask_of(comparison));
    return sizeof(T) == 4 ? _mm512_movepi32_mask(lanes) : _mm512_movepi64_mask(lanes);
  }
  template <class Lane, class Part>
  static Part select_integer(Mask mask, Part yes, Part no) {
    const __m512i lanes = sizeof(T) == 4 ? _mm512_movm_epi32(mask) : _mm512_movm_epi64(mask);
    return Portable<T>::template select_integer<Lane>(typename Portable<T>::Mask(lanes), yes, no);
  }

  template <int kDirection>
  static Value whole(Value x) {
    TORCHOPS_RETURN(roundscale, x, kDirection | _MM_FROUND_NO_EXC)
  }
  static Value look_up(const float* table, Value bits) {
    return _mm512_permutexvar_ps(__m512i(bits), _mm512_load_ps(table));
  }
  static Value scaled(Value x, Value n) { return _mm512_scalef_ps(x, n); }
  template <class Unit, bool kCoarse>
  static Value exp2_of_floats(Value x) {
    // Lanes that would underflow are left out, as that is slow on some CPUs.
    const Mask normal = compare<_CMP_NLT_UQ>(x, Unit::broadcast(-126));
    const Value fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    return _mm512_maskz_scalef_ps(normal, exp2_fraction<Unit, kCoarse>(fraction), x - fraction);
  }
};

#else

template <class T>
struct InstructionSet : Portable<T> {
  using Value = Register<T>;
  using Mask = typename Portable<T>::Mask;

  template <int kPredicate>
  static Value compared(Value a, Value b) {
    TORCHOPS_RETURN(cmp, a, b, kPredicate)
  }
  template <int kPredicate>
  static Mask compare(Value a, Value b) {
    return Mask(compared<kPredicate>(a, b));
  }
  static unsigned to_bits(Mask mask) { TORCHOPS_RETURN(movemask, Value(mask)) }

  template <int kDirection>
  static Value whole(Value x) {
    TORCHOPS_RETURN(round, x, kDirection | _MM_FROUND_NO_EXC)
  }
  static Value look_up(const float* table, Value bits) {
    return _mm256_permutevar8x32_ps(_mm256_load_ps(table), __m256i(bits));
  }
  template <class Unit, bool kCoarse>
  static Value exp2_of_floats(Value x) {
    return exp2_by_shifting<Unit, kCoarse>(x);
  }
};

#endif

template <class T>
struct X86 : InstructionSet<T> {
  using Set = InstructionSet<T>;
  using Value = Register<T>;
  using Mask = typename Set::Mask;
  static constexpr bool kFusesMultiplyAdd = true;

  static Mask greater(Value a, Value b) { return Set::template compare<_CMP_GT_OQ>(a, b); }
  static Mask greater_or_equal(Value a, Value b) { return Set::template compare<_CMP_GE_OQ>(a, b); }
  static Mask equal(Value a, Value b) { return Set::template compare<_CMP_EQ_OQ>(a, b); }
  static Mask greater_or_nan(Value a, Value b) { return Set::template compare<_CMP_NLE_UQ>(a, b); }

  static Value fma(Value a, Value b, Value c) { TORCHOPS_RETURN(fmadd, a, b, c) }
  static Value fnma(Value a, Value b, Value c) { TORCHOPS_RETURN(fnmadd, a, b, c) }
  // With a NaN, these instructions give their second operand.
  static Value at_most(Value x, Value limit) { TORCHOPS_RETURN(min, limit, x) }
  static Value at_least(Value x, Value limit) { TORCHOPS_RETURN(max, limit, x) }
  static Value library_sqrt(Value x) { TORCHOPS_RETURN(sqrt, x) }
  static Value rsqrt(Value x) { return T(1) / library_sqrt(x); }
  static Value nearest(Value x) { return Set::template whole<_MM_FROUND_TO_NEAREST_INT>(x); }
  static Value library_floor(Value x) { return Set::template whole<_MM_FROUND_TO_NEG_INF>(x); }
  static Value library_ceil(Value x) { return Set::template whole<_MM_FROUND_TO_POS_INF>(x); }
  static Value library_trunc(Value x) { return Set::template whole<_MM_FROUND_TO_ZERO>(x); }

#define TORCHOPS_UNARY(name, end) \
  static Value library_##name(Value x) { return sleef::name(x); }
#define TORCHOPS_BINARY(name, end) \
  static Value library_##name(Value a, Value b) { return sleef::name(a, b); }
  TORCHOPS_SLEEF(TORCHOPS_UNARY, TORCHOPS_BINARY)
#undef TORCHOPS_UNARY
#undef TORCHOPS_BINARY

  template <bool kCoarse>
  static Value exp2(Value x) {
    if constexpr (sizeof(T) == 8) {
      return library_exp2(x);
    } else {
      return Set::template exp2_of_floats<X86, kCoarse>(x);
    }
  }

  template <class Stored>
  static Value load(const Stored* from) {
    if constexpr (sizeof(Stored) == 2) {
      return load_halves(from);
    } else {
      TORCHOPS_RETURN(loadu, from)
    }
  }
  template <bool kExact = false, class Stored>
  static void store(Stored* to, Value low, Value high) {
    if constexpr (sizeof(Stored) == 2) {
      store_halves<kExact>(to, low, high);
    } else {
      store_one(to, low);
      store_one(to + Set::kWidth, high);
    }
  }
  static void store_one(T* to, Value value) { TORCHOPS_RETURN(storeu, to, value) }

  template <DType kType>
  static Value rounded(Value x) {
    if constexpr (sizeof(T) == 8) {
      return Set::template rounded<kType>(x);
    } else {
      TypeOf<kType> stored[2 * Set::kWidth];
      store(stored, x, x);
      return load(stored);
    }
  }
};

}  // namespace torchops::cpu

#undef TORCHOPS_RETURN
#undef TORCHOPS_INTRINSIC
