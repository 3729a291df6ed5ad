// The number type that functions are written in.
#pragma once

#include "common.h"

namespace torchops {

#define TORCHOPS_LANEWISE(Result, expression)              \
  Result result;                                           \
  TORCHOPS_UNROLL                                          \
  for (int i = 0; i < N; ++i) result.part[i] = expression; \
  return result;

// GCC's own copy of a struct moves halves of a register, which stalls the load that follows.
#ifdef __CUDACC__
#define TORCHOPS_COPIED_BY_PARTS(Type) Type() = default;
#else
#define TORCHOPS_COPIED_BY_PARTS(Type)                       \
  Type() = default;                                          \
  TORCHOPS_INLINE Type(const Type& other) { *this = other; } \
  TORCHOPS_INLINE Type& operator=(const Type& other) {       \
    TORCHOPS_UNROLL                                          \
    for (int i = 0; i < N; ++i) part[i] = other.part[i];     \
    return *this;                                            \
  }
#endif

// What each Unit takes from its platform's maths library. Lanes has them as library_exp and so on.
// clang-format off
#define TORCHOPS_LIBRARY(unary, binary)                                                        \
  unary(sqrt) unary(floor) unary(ceil) unary(trunc) unary(exp) unary(exp2) unary(expm1)        \
  unary(log) unary(log2) unary(log10) unary(log1p) unary(sin) unary(cos) unary(tan)            \
  unary(asin) unary(acos) unary(atan) unary(sinh) unary(cosh) unary(tanh) unary(asinh)         \
  unary(acosh) unary(atanh) unary(erf) unary(erfc) unary(lgamma)                               \
  binary(pow) binary(atan2) binary(hypot) binary(fmod)
// clang-format on

// N values of an arithmetic unit: vector registers on a CPU, one thread's registers on a GPU.
//
// Compilers are told not to contract a * b + c, so a formula rounds where it says, in every loop.
// kIsCoarse marks results bound for a 16-bit type, which may use shorter approximations.
template <class AUnit, int N, bool kIsCoarse>
struct Lanes {
  using Unit = AUnit;
  using Scalar = typename Unit::Scalar;
  static constexpr int kParts = N;
  static constexpr bool kCoarse = kIsCoarse;
  static constexpr bool kDouble = sizeof(Scalar) == 8;

  struct Mask {
    typename Unit::Mask part[N];

    TORCHOPS_COPIED_BY_PARTS(Mask)

    // clang-format off
    friend TORCHOPS_INLINE Mask operator&(const Mask& a, const Mask& b) {
      TORCHOPS_LANEWISE(Mask, a.part[i] & b.part[i]) }
    friend TORCHOPS_INLINE Mask operator|(const Mask& a, const Mask& b) {
      TORCHOPS_LANEWISE(Mask, a.part[i] | b.part[i]) }
    friend TORCHOPS_INLINE Mask operator^(const Mask& a, const Mask& b) {
      TORCHOPS_LANEWISE(Mask, a.part[i] ^ b.part[i]) }
    friend TORCHOPS_INLINE Mask operator~(const Mask& a) {
      TORCHOPS_LANEWISE(Mask, a.part[i] ^ Unit::from_bits(~0u, 0)) }
    // clang-format on

    friend TORCHOPS_INLINE bool any(const Mask& mask) {
      typename Unit::Mask merged = mask.part[0];
      TORCHOPS_UNROLL
      for (int i = 1; i < N; ++i) merged = merged | mask.part[i];
      return Unit::to_bits(merged) != 0;
    }
  };

  typename Unit::Value part[N];

  TORCHOPS_COPIED_BY_PARTS(Lanes)
  TORCHOPS_INLINE Lanes(Scalar value) {
    TORCHOPS_UNROLL
    for (int i = 0; i < N; ++i) part[i] = Unit::broadcast(value);
  }

  using In = const Lanes&;
  using Fine = Lanes<Unit, N, false>;

  template <bool kOtherIsCoarse>
  TORCHOPS_INLINE explicit Lanes(const Lanes<Unit, N, kOtherIsCoarse>& other) {
    TORCHOPS_UNROLL
    for (int i = 0; i < N; ++i) part[i] = other.part[i];
  }

  // clang-format off
  friend TORCHOPS_INLINE Lanes operator+(In a, In b) {
    TORCHOPS_LANEWISE(Lanes, a.part[i] + b.part[i]) }
  friend TORCHOPS_INLINE Lanes operator-(In a, In b) {
    TORCHOPS_LANEWISE(Lanes, a.part[i] - b.part[i]) }
  friend TORCHOPS_INLINE Lanes operator*(In a, In b) {
    TORCHOPS_LANEWISE(Lanes, a.part[i] * b.part[i]) }
  friend TORCHOPS_INLINE Lanes operator/(In a, In b) {
    TORCHOPS_LANEWISE(Lanes, a.part[i] / b.part[i]) }
  friend TORCHOPS_INLINE Lanes operator-(In x) {
    TORCHOPS_LANEWISE(Lanes, -x.part[i]) }
  // a * b + c
  friend TORCHOPS_INLINE Lanes fma(In a, In b, In c) {
    TORCHOPS_LANEWISE(Lanes, Unit::fma(a.part[i], b.part[i], c.part[i])) }
  // c - a * b
  friend TORCHOPS_INLINE Lanes fnma(In a, In b, In c) {
    TORCHOPS_LANEWISE(Lanes, Unit::fnma(a.part[i], b.part[i], c.part[i])) }
  friend TORCHOPS_INLINE Lanes abs(In x) {
    TORCHOPS_LANEWISE(Lanes, Unit::abs(x.part[i])) }
  // A subnormal x, or result, may count as zero.
  friend TORCHOPS_INLINE Lanes reciprocal(In x) {
    TORCHOPS_LANEWISE(Lanes, Unit::reciprocal(x.part[i])) }
  friend TORCHOPS_INLINE Lanes rsqrt(In x) {
    TORCHOPS_LANEWISE(Lanes, Unit::rsqrt(x.part[i])) }
  // A GPU's quick approximations, in float32. A subnormal x counts as zero.
  friend TORCHOPS_INLINE Lanes rough_sqrt(In x) {
    TORCHOPS_LANEWISE(Lanes, Unit::rough_sqrt(x.part[i])) }
  friend TORCHOPS_INLINE Lanes rough_log2(In x) {
    TORCHOPS_LANEWISE(Lanes, Unit::rough_log2(x.part[i])) }
  // For x up to 127, or any float32 x on a GPU. A subnormal result may be flushed to zero.
  friend TORCHOPS_INLINE Lanes exp2(In x) {
    TORCHOPS_LANEWISE(Lanes, Unit::template exp2<kCoarse>(x.part[i])) }
  // x * 2^n, for a whole n of at most 250 in size. float32 on a CPU only.
  friend TORCHOPS_INLINE Lanes scaled(In x, In n) {
    TORCHOPS_LANEWISE(Lanes, Unit::scaled(x.part[i], n.part[i])) }
  // 2^(n - 127), for the n in the lowest bits of x. float32 on a CPU only.
  friend TORCHOPS_INLINE Lanes low_bits_to_exponent(In x) {
    TORCHOPS_LANEWISE(Lanes, Unit::low_bits_to_exponent(x.part[i])) }
  // The entries that the lowest bits of `bits` name, of a table that fills one register. float32
  // on x86 only, where a register has 8 or 16 lanes.
  friend TORCHOPS_INLINE Lanes look_up(const float* table, In bits) {
    TORCHOPS_LANEWISE(Lanes, Unit::look_up(table, bits.part[i])) }
  friend TORCHOPS_INLINE Lanes copysign(In size, In sign) {
    TORCHOPS_LANEWISE(Lanes, Unit::copysign(size.part[i], sign.part[i])) }
  // -x where the lowest bit of `bits` is set. float32 only.
  friend TORCHOPS_INLINE Lanes negated_if_odd(In x, In bits) {
    TORCHOPS_LANEWISE(Lanes, Unit::negated_if_odd(x.part[i], bits.part[i])) }
  // Whether the lowest bit is set. float32 on a GPU only.
  friend TORCHOPS_INLINE Mask is_odd(In bits) {
    TORCHOPS_LANEWISE(Mask, Unit::is_odd(bits.part[i])) }
  // The nearest whole number, the even one on a tie.
  friend TORCHOPS_INLINE Lanes nearest(In x) {
    TORCHOPS_LANEWISE(Lanes, Unit::nearest(x.part[i])) }
  // What storing as kType and loading again would give.
  template <DType kType>
  static TORCHOPS_INLINE Lanes rounded(In x) {
    TORCHOPS_LANEWISE(Lanes, Unit::template rounded<kType>(x.part[i])) }

#define TORCHOPS_UNARY(name)                          \
  friend TORCHOPS_INLINE Lanes library_##name(In x) { \
    TORCHOPS_LANEWISE(Lanes, Unit::library_##name(x.part[i])) }
#define TORCHOPS_BINARY(name)                               \
  friend TORCHOPS_INLINE Lanes library_##name(In a, In b) { \
    TORCHOPS_LANEWISE(Lanes, Unit::library_##name(a.part[i], b.part[i])) }
  TORCHOPS_LIBRARY(TORCHOPS_UNARY, TORCHOPS_BINARY)
#undef TORCHOPS_UNARY
#undef TORCHOPS_BINARY

  // A NaN in x passes through both. So does a NaN in the limit, if Unit::kLimitPassesNan.
  friend TORCHOPS_INLINE Lanes at_most(In x, In limit) {
    TORCHOPS_LANEWISE(Lanes, Unit::at_most(x.part[i], limit.part[i])) }
  friend TORCHOPS_INLINE Lanes at_least(In x, In limit) {
    TORCHOPS_LANEWISE(Lanes, Unit::at_least(x.part[i], limit.part[i])) }

  friend TORCHOPS_INLINE Mask operator>(In a, In b) {
    TORCHOPS_LANEWISE(Mask, Unit::greater(a.part[i], b.part[i])) }
  friend TORCHOPS_INLINE Mask operator>=(In a, In b) {
    TORCHOPS_LANEWISE(Mask, Unit::greater_or_equal(a.part[i], b.part[i])) }
  friend TORCHOPS_INLINE Mask operator==(In a, In b) {
    TORCHOPS_LANEWISE(Mask, Unit::equal(a.part[i], b.part[i])) }
  // !(a <= b)
  friend TORCHOPS_INLINE Mask greater_or_nan(In a, In b) {
    TORCHOPS_LANEWISE(Mask, Unit::greater_or_nan(a.part[i], b.part[i])) }
  friend TORCHOPS_INLINE Lanes select(const Mask& mask, In yes, In no) {
    TORCHOPS_LANEWISE(Lanes, Unit::select(mask.part[i], yes.part[i], no.part[i])) }

  // Each two neighbouring lanes (a, b) become (-b, a).
  friend TORCHOPS_INLINE Lanes turn(In x) {
    if constexpr (Unit::kWidth == 1) {
      TORCHOPS_LANEWISE(Lanes, i % 2 ? x.part[i ^ 1] : -x.part[i ^ 1])
    } else {
      TORCHOPS_LANEWISE(Lanes, Unit::turn(x.part[i]))
    }
  }

  // The first element is the lowest bit. Each part is given a whole word and its place there, so
  // that the parts can share a broadcast.
  template <class Bits>
  static TORCHOPS_INLINE Mask from_bits(Bits bits) {
    TORCHOPS_LANEWISE(Mask, Unit::from_bits(unsigned(bits >> (i * Unit::kWidth & ~31)),
                                            i * Unit::kWidth & 31)) }
  // clang-format on

  template <class Bits = unsigned>
  static TORCHOPS_INLINE Bits to_bits(const Mask& mask) {
    Bits bits = 0;
    TORCHOPS_UNROLL
    for (int i = 0; i < N; ++i) bits |= Bits(Unit::to_bits(mask.part[i])) << (i * Unit::kWidth);
    return bits;
  }
};

#undef TORCHOPS_LANEWISE
#undef TORCHOPS_COPIED_BY_PARTS

}  // namespace torchops
