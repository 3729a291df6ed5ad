// The number type that functions are written in.
#pragma once

#include "common.h"

namespace torchops {

#define TORCHOPS_LANEWISE(Result, expression)              \
  Result result;                                           \
  TORCHOPS_UNROLL                                          \
  for (int i = 0; i < N; ++i) result.part[i] = expression; \
  return result;

// N values of an arithmetic unit: vector registers on a CPU, one thread's registers on a GPU.
//
// Compilers are told not to contract a * b + c, so a formula rounds where it says, in every loop.
// kIsCoarse marks results bound for a 16-bit type, which may use shorter approximations.
template <class Unit, int N, bool kIsCoarse>
struct Lanes {
  using Scalar = typename Unit::Scalar;
  static constexpr int kParts = N;
  static constexpr bool kCoarse = kIsCoarse;
  static constexpr bool kDouble = sizeof(Scalar) == 8;

  struct Mask {
    typename Unit::Mask part[N];
  };

  typename Unit::Value part[N];

  Lanes() = default;
  TORCHOPS_INLINE Lanes(Scalar value) {
    TORCHOPS_UNROLL
    for (int i = 0; i < N; ++i) part[i] = value;
  }

  using In = const Lanes&;

  // clang-format off
  friend TORCHOPS_INLINE Lanes operator+(In a, In b) {
    TORCHOPS_LANEWISE(Lanes, a.part[i] + b.part[i]) }
  friend TORCHOPS_INLINE Lanes operator-(In a, In b) {
    TORCHOPS_LANEWISE(Lanes, a.part[i] - b.part[i]) }
  friend TORCHOPS_INLINE Lanes operator*(In a, In b) {
    TORCHOPS_LANEWISE(Lanes, a.part[i] * b.part[i]) }
  // a * b + c
  friend TORCHOPS_INLINE Lanes fma(In a, In b, In c) {
    TORCHOPS_LANEWISE(Lanes, Unit::fma(a.part[i], b.part[i], c.part[i])) }
  // c - a * b
  friend TORCHOPS_INLINE Lanes fnma(In a, In b, In c) {
    TORCHOPS_LANEWISE(Lanes, Unit::fnma(a.part[i], b.part[i], c.part[i])) }
  friend TORCHOPS_INLINE Lanes abs(In x) {
    TORCHOPS_LANEWISE(Lanes, Unit::abs(x.part[i])) }
  // For x whose reciprocal is a normal number.
  friend TORCHOPS_INLINE Lanes reciprocal(In x) {
    TORCHOPS_LANEWISE(Lanes, Unit::reciprocal(x.part[i])) }
  // For x up to 127. A subnormal result may be flushed to zero.
  friend TORCHOPS_INLINE Lanes exp2(In x) {
    TORCHOPS_LANEWISE(Lanes, Unit::template exp2<kCoarse>(x.part[i])) }
  // float64 only.
  friend TORCHOPS_INLINE Lanes erfc(In x) {
    TORCHOPS_LANEWISE(Lanes, Unit::erfc(x.part[i])) }

  // A NaN in x passes through both.
  friend TORCHOPS_INLINE Lanes at_most(In x, In limit) {
    TORCHOPS_LANEWISE(Lanes, Unit::at_most(x.part[i], limit.part[i])) }
  friend TORCHOPS_INLINE Lanes at_least(In x, In limit) {
    TORCHOPS_LANEWISE(Lanes, Unit::at_least(x.part[i], limit.part[i])) }

  friend TORCHOPS_INLINE Mask operator>(In a, In b) {
    TORCHOPS_LANEWISE(Mask, Unit::greater(a.part[i], b.part[i])) }
  // !(a <= b)
  friend TORCHOPS_INLINE Mask greater_or_nan(In a, In b) {
    TORCHOPS_LANEWISE(Mask, Unit::greater_or_nan(a.part[i], b.part[i])) }
  friend TORCHOPS_INLINE Lanes select(const Mask& mask, In yes, In no) {
    TORCHOPS_LANEWISE(Lanes, Unit::select(mask.part[i], yes.part[i], no.part[i])) }

  // The first element is the lowest bit.
  template <class Bits>
  static TORCHOPS_INLINE Mask from_bits(Bits bits) {
    TORCHOPS_LANEWISE(Mask, Unit::from_bits(unsigned(bits >> (i * Unit::kWidth)))) }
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

// Where a loop and a program meet: the loop fills the slots that the program reads, and stores
// those that it writes.
template <class V, int kSlots>
struct Frame {
  V slot[kSlots];
  typename V::Mask mask;
  typename V::Scalar params[kMaxParams];

  TORCHOPS_INLINE explicit Frame(const double* numbers) {
    TORCHOPS_UNROLL
    for (int i = 0; i < kMaxParams; ++i) params[i] = static_cast<typename V::Scalar>(numbers[i]);
  }
  TORCHOPS_INLINE V& operator[](int i) { return slot[i]; }
};

}  // namespace torchops
