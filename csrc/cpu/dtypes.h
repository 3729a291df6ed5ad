// The stored types. PyTorch has the 16-bit ones too, but in headers that are slow to compile.
#pragma once

#include <stdint.h>

#include <type_traits>

#include "common.h"

namespace torchops::cpu {

template <class To, class From>
TORCHOPS_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(to));
  return to;
}

// The upper half of a float. Conversions to this and to Half round to nearest even.
struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  explicit BFloat16(float value) {
    const auto wide = bit_cast<uint32_t>(value);
    bits = value == value ? (wide + 0x7fff + (wide >> 16 & 1)) >> 16 : 0x7fc0;
  }
  operator float() const { return bit_cast<float>(uint32_t{bits} << 16); }
};

// IEEE binary16: a sign, 5 bits of exponent and 10 of fraction.
struct Half {
  static constexpr int kShift = 13;                      // float has so many more bits of fraction
  static constexpr uint32_t kRebias = (127 - 15) << 23;  // the difference of the exponents' biases
  uint16_t bits;

  Half() = default;
  explicit Half(float value) {
    const float size = __builtin_fabsf(value);
    const auto wide = bit_cast<uint32_t>(size);
    const uint32_t normal = (wide - kRebias + 0xfff + (wide >> kShift & 1)) >> kShift;
    // Floats from 1/2 on are spaced as subnormal halves are, so the sum does the rounding.
    const uint32_t subnormal = bit_cast<uint32_t>(size + 0.5f) - bit_cast<uint32_t>(0.5f);
    const uint32_t special = size == size ? 0x7c00 : 0x7e00;
    bits = (size < 0x1p-14f  ? subnormal
            : size < 0x1p16f ? normal
                             : special) |
           (bit_cast<uint32_t>(value) >> 16 & 0x8000);
  }
  operator float() const {
    const int size = bits & 0x7fff;
    // The exponent of an infinity or a NaN takes two steps to reach all ones.
    const uint32_t normal = (size << kShift) + (size < 0x7c00 ? kRebias : 2 * kRebias);
    const uint32_t wide = size < 0x400 ? bit_cast<uint32_t>(size * 0x1p-24f) : normal;
    return bit_cast<float>(wide | (bits & 0x8000u) << 16);
  }
};

template <DType kType>
using TypeOf = std::conditional_t<size_of(kType) == 2,
                                  std::conditional_t<kType == DType::kFloat16, Half, BFloat16>,
                                  std::conditional_t<kType == DType::kFloat32, float, double>>;

template <DType kType>
using IntegerOf =
    Choose<size_of(kType) == 1, Choose<kType == DType::kInt8, int8_t, uint8_t>,
           Choose<size_of(kType) == 2, int16_t, Choose<size_of(kType) == 4, int, long long>>>;

// What storing as kType, which is not float64, and loading again would give.
template <DType kType, class T>
T round_as(T value) {
  // Without volatile, GCC 12 vectorises the two conversions and then drops both.
  const volatile float single = static_cast<float>(value);
  return static_cast<T>(TypeOf<kType>(single));
}

// Returns visitor(Tag<the C++ type of a float dtype>).
template <class Visitor>
auto visit_dtype(DType dtype, const Visitor& visitor) {
  if (dtype == DType::kFloat32) return visitor(Tag<float>{});
  if (dtype == DType::kBFloat16) return visitor(Tag<BFloat16>{});
  if (dtype == DType::kFloat16) return visitor(Tag<Half>{});
  return visitor(Tag<double>{});
}

// Calls visitor(Tag<an integer as large as `dtype`>), by which elements can be copied.
template <class Visitor>
void visit_size(DType dtype, const Visitor& visitor) {
  if (size_of(dtype) == 4) return visitor(Tag<int32_t>{});
  if (size_of(dtype) == 8) return visitor(Tag<long long>{});
  if (size_of(dtype) == 2) return visitor(Tag<int16_t>{});
  return visitor(Tag<uint8_t>{});
}

}  // namespace torchops::cpu
