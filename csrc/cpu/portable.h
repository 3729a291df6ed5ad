// The Unit of Lanes on the compiler's own 16-byte vectors, where at::vec has no intrinsics. There
// its comparisons and blends branch on every lane, which is slow on data of random sign.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "cpu/dtypes.h"
#include "cpu/exp2.h"

namespace torchops::cpu {

template <class T>
struct Register;
template <>
struct Register<float> {
  typedef float Raw __attribute__((vector_size(16)));
  typedef int32_t Mask __attribute__((vector_size(16)));
};
template <>
struct Register<double> {
  typedef double Raw __attribute__((vector_size(16)));
  typedef int64_t Mask __attribute__((vector_size(16)));
};

template <class T>
struct Vector {
  using Scalar = T;
  using Int = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
  using Raw = typename Register<T>::Raw;
  using Mask = typename Register<T>::Mask;  // each lane is all ones or all zeros
  static constexpr int kWidth = sizeof(Raw) / sizeof(T);
  static constexpr bool kFusesMultiplyAdd = false;

  struct Value {
    Raw raw;
    Value() = default;
    Value(Raw raw) : raw(raw) {}
    Value(T scalar) : raw(scalar - Raw{}) {}
    friend Value operator+(Value a, Value b) { return a.raw + b.raw; }
    friend Value operator-(Value a, Value b) { return a.raw - b.raw; }
    friend Value operator*(Value a, Value b) { return a.raw * b.raw; }
    friend Value operator/(Value a, Value b) { return a.raw / b.raw; }
    friend Value operator-(Value x) { return -x.raw; }
  };

  template <class Result = Raw, class Lane>
  static Result from_lanes(const Lane& lane) {
    Result result{};
    TORCHOPS_UNROLL
    for (int i = 0; i < kWidth; ++i) result[i] = lane(i);
    return result;
  }

  static Mask greater(Value a, Value b) { return Mask(a.raw > b.raw); }
  static Mask greater_or_equal(Value a, Value b) { return Mask(a.raw >= b.raw); }
  static Mask equal(Value a, Value b) { return Mask(a.raw == b.raw); }
  static Mask greater_or_nan(Value a, Value b) { return ~Mask(a.raw <= b.raw); }
  static Value select(Mask mask, Value yes, Value no) {
    return Raw((mask & Mask(yes.raw)) | (~mask & Mask(no.raw)));
  }
  static Mask lane_bits() {
    return from_lanes<Mask>([](int i) { return 1 << i; });
  }
  static Mask from_bits(unsigned bits, int first) {
    return Mask((lane_bits() & Int(bits >> first & 0xf)) == lane_bits());
  }
  static unsigned to_bits(Mask mask) {
    mask &= lane_bits();
    unsigned bits = 0;
    TORCHOPS_UNROLL
    for (int i = 0; i < kWidth; ++i) bits |= mask[i];
    return bits;
  }

  static Value fma(Value a, Value b, Value c) { return a * b + c; }
  static Value fnma(Value a, Value b, Value c) { return c - a * b; }
  static Value abs(Value x) { return Raw(Mask(x.raw) & std::numeric_limits<Int>::max()); }
  static Value reciprocal(Value x) { return T(1) / x.raw; }
  static Value rsqrt(Value x) { return reciprocal(library_sqrt(x)); }
  static Value copysign(Value size, Value sign) {
    return select(Mask{} + std::numeric_limits<Int>::min(), sign, size);
  }
  static Value nearest(Value x) {
    return from_lanes([&](int i) { return std::nearbyint(x.raw[i]); });
  }
  template <DType kType>
  static Value rounded(Value x) {
    return from_lanes([&](int i) { return round_as<kType, T>(x.raw[i]); });
  }
  static Value at_most(Value x, Value limit) { return select(greater(x, limit), limit, x); }
  static Value at_least(Value x, Value limit) { return select(greater(limit, x), limit, x); }

#define TORCHOPS_UNARY(name)                                       \
  static Value library_##name(Value x) {                           \
    return from_lanes([&](int i) { return std::name(x.raw[i]); }); \
  }
#define TORCHOPS_BINARY(name)                                                \
  static Value library_##name(Value a, Value b) {                            \
    return from_lanes([&](int i) { return std::name(a.raw[i], b.raw[i]); }); \
  }
  TORCHOPS_LIBRARY(TORCHOPS_UNARY, TORCHOPS_BINARY)
#undef TORCHOPS_UNARY
#undef TORCHOPS_BINARY

  static Value low_bits_to_exponent(Value x) {
    typedef uint32_t Bits __attribute__((vector_size(16)));
    return Raw(Bits(x.raw) << 23);
  }
  template <bool kCoarse>
  static Value exp2(Value x) {
    if constexpr (sizeof(T) == 8) {
      return library_exp2(x);
    } else {
      return exp2_by_shifting<Vector, kCoarse>(x);
    }
  }

  template <class Stored>
  static Value load(const Stored* from) {
    return from_lanes([&](int i) { return static_cast<T>(from[i]); });
  }
  template <bool = false, class Stored>
  static void store(Stored* to, Value low, Value high) {
    T lanes[2 * kWidth];
    std::memcpy(lanes, &low, sizeof(low));
    std::memcpy(lanes + kWidth, &high, sizeof(high));
    for (int i = 0; i < 2 * kWidth; ++i) to[i] = lanes[i];
  }
};

}  // namespace torchops::cpu
