// The integers of a formula, one beside each float of a Lanes.
#pragma once

#include "math/lanes.h"

namespace torchops {

#define TORCHOPS_LANEWISE(Result, expression)                      \
  Result result;                                                   \
  TORCHOPS_UNROLL                                                  \
  for (int i = 0; i < V::kParts; ++i) result.part[i] = expression; \
  return result;

// Int is int or long long. A narrower type is held in an int, and is wrapped after each step.
template <class Int, class V>
struct Integers {
  using Scalar = Int;
  using Unit = typename V::Unit;
  using Part = typename Unit::template Of<Int>;
  using Mask = typename V::Mask;
  using In = const Integers&;

  Part part[V::kParts];

  Integers() = default;
  TORCHOPS_INLINE Integers(Int value) {
    TORCHOPS_UNROLL
    for (int i = 0; i < V::kParts; ++i) part[i] = Part{} + value;
  }

  // clang-format off
  // From floats, rounded towards zero, or from other integers. Both go by way of `Narrow`.
  template <class Narrow = Int, class Other>
  static TORCHOPS_INLINE Integers from(const Other& other) {
    TORCHOPS_LANEWISE(Integers, as<Int>(as<Narrow>(other.part[i]))) }
  friend TORCHOPS_INLINE V to_float(In x) {
    TORCHOPS_LANEWISE(V, as<typename V::Scalar>(x.part[i])) }

  // These four wrap, which C++ promises only for unsigned types.
  friend TORCHOPS_INLINE Integers operator+(In a, In b) {
    TORCHOPS_LANEWISE(Integers, as<Int>(a.bits(i) + b.bits(i))) }
  friend TORCHOPS_INLINE Integers operator-(In a, In b) {
    TORCHOPS_LANEWISE(Integers, as<Int>(a.bits(i) - b.bits(i))) }
  friend TORCHOPS_INLINE Integers operator*(In a, In b) {
    TORCHOPS_LANEWISE(Integers, as<Int>(a.bits(i) * b.bits(i))) }
  // A shift must be by less than the width of Int.
  friend TORCHOPS_INLINE Integers operator<<(In a, In b) {
    TORCHOPS_LANEWISE(Integers, as<Int>(a.bits(i) << b.bits(i))) }
  friend TORCHOPS_INLINE Integers operator>>(In a, In b) {
    TORCHOPS_LANEWISE(Integers, a.part[i] >> b.part[i]) }
  friend TORCHOPS_INLINE Integers operator&(In a, In b) {
    TORCHOPS_LANEWISE(Integers, a.part[i] & b.part[i]) }
  friend TORCHOPS_INLINE Integers operator|(In a, In b) {
    TORCHOPS_LANEWISE(Integers, a.part[i] | b.part[i]) }
  friend TORCHOPS_INLINE Integers operator^(In a, In b) {
    TORCHOPS_LANEWISE(Integers, a.part[i] ^ b.part[i]) }
  // Rounds towards zero. The divisor must not be -1, whose quotient can overflow.
  friend TORCHOPS_INLINE Integers operator/(In a, In b) {
    if (any(b == 0)) Unit::divide_by_zero();
    TORCHOPS_LANEWISE(Integers, a.part[i] / b.part[i]) }

  friend TORCHOPS_INLINE Mask operator>(In a, In b) {
    TORCHOPS_LANEWISE(Mask, Unit::mask_of(a.part[i] > b.part[i])) }
  friend TORCHOPS_INLINE Mask operator==(In a, In b) {
    TORCHOPS_LANEWISE(Mask, Unit::mask_of(a.part[i] == b.part[i])) }
  friend TORCHOPS_INLINE Integers select(const Mask& mask, In yes, In no) {
    TORCHOPS_LANEWISE(Integers,
                      Unit::template select_integer<Int>(mask.part[i], yes.part[i], no.part[i])) }
  // clang-format on

 private:
  template <class To, class From>
  static TORCHOPS_INLINE auto as(From from) {
    return Unit::template convert<To>(from);
  }
  TORCHOPS_INLINE auto bits(int i) const {
    return as<Choose<sizeof(Int) == 8, unsigned long long, unsigned>>(part[i]);
  }
};

#undef TORCHOPS_LANEWISE

}  // namespace torchops
