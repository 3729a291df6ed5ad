// The values that one iteration of the inner loop computes, for the instruction set that this file
// is being built for.
#pragma once

#include <type_traits>

#include "math/integers.h"

#ifdef CPU_CAPABILITY_DEFAULT
#include "cpu/portable.h"
#else
#include "cpu/x86.h"
#endif

namespace torchops::cpu {

template <class T>
#ifdef CPU_CAPABILITY_DEFAULT
using Vector = Portable<T>;
#else
using Vector = X86<T>;
#endif

template <class T>
using Compute = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Copies an even number of bytes, fewer than kMost, and touches no others. A call of memcpy would
// make the caller spill its registers.
template <int kMost>
TORCHOPS_INLINE void copy_first(void* to, const void* from, unsigned bytes) {
#ifdef CPU_CAPABILITY_AVX512
  for (unsigned at = 0; at < kMost; at += kRegisterBytes) {
    const __mmask32 halves = ((uint64_t{1} << bytes / 2) - 1) >> at / 2;
    const __m512i part = _mm512_maskz_loadu_epi16(halves, static_cast<const char*>(from) + at);
    _mm512_mask_storeu_epi16(static_cast<char*>(to) + at, halves, part);
  }
#else
  TORCHOPS_UNROLL
  for (unsigned size = kMost / 2; size > 1; size /= 2) {
    const unsigned at = bytes & -(2 * size);
    if (bytes & size) {
      __builtin_memcpy(static_cast<char*>(to) + at, static_cast<const char*>(from) + at, size);
    }
  }
#endif
}

template <class C>
constexpr DType kComputeType = sizeof(C) == 8 ? DType::kFloat64 : DType::kFloat32;

// One step of a loop over stored type T. Four registers hide the latency of a polynomial, and make
// at least a byte of a mask.
template <class T, bool kApproximates, int kParts = 4>
struct Batch {
  using Unit = Vector<Compute<T>>;
  static constexpr int kLanes = kParts * Unit::kWidth;
  using V = Lanes<Unit, kParts, sizeof(T) == 2 && kApproximates>;

  // From T or from its compute type.
  template <class Stored>
  static V load(const Stored* from) {
    V values;
    TORCHOPS_UNROLL
    for (int i = 0; i < kParts; ++i) values.part[i] = Unit::load(from + i * Unit::kWidth);
    return values;
  }
  template <class Stored>
  static void load(const Stored* from, V& values) {
    values = load(from);
  }

  // kExact values need no rounding.
  template <bool kExact = false, class Stored>
  static void store(Stored* to, const V& values) {
    TORCHOPS_UNROLL
    for (int i = 0; i < kParts; i += 2) {
      Unit::template store<kExact>(to + i * Unit::kWidth, values.part[i], values.part[i + 1]);
    }
  }

  // The first `lanes` elements alone. The other lanes read as zero.
  template <class Stored>
  static V load_first(const Stored* from, int lanes) {
    alignas(kRegisterBytes) Stored padded[kLanes] = {};
    copy_first<sizeof(padded)>(padded, from, lanes * sizeof(Stored));
    return load(padded);
  }
  template <class Stored>
  static void store_first(Stored* to, const V& values, int lanes) {
    alignas(kRegisterBytes) Stored padded[kLanes];
    store(padded, values);
    copy_first<sizeof(padded)>(to, padded, lanes * sizeof(Stored));
  }

  template <class Stored, class Int>
  static void load(const Stored* from, Integers<Int, V>& values) {
    TORCHOPS_UNROLL
    for (int i = 0; i < kParts; ++i) {
      typename Unit::template Of<Stored> stored;
      __builtin_memcpy(&stored, from + i * Unit::kWidth, sizeof(stored));
      values.part[i] = Unit::template convert<Int>(stored);
    }
  }
  template <bool, class Stored, class Int>
  static void store(Stored* to, const Integers<Int, V>& values) {
    TORCHOPS_UNROLL
    for (int i = 0; i < kParts; ++i) {
      const auto stored = Unit::template convert<Stored>(values.part[i]);
      __builtin_memcpy(to + i * Unit::kWidth, &stored, sizeof(stored));
    }
  }
};

// Takes apart, and puts together, pairs of elements of kType. See Note [Pairs].
template <DType kType, class Int, class V>
TORCHOPS_INLINE void split_pairs(const Integers<Int, V>& pairs, V& even, V& odd) {
  using Unit = typename V::Unit;
  constexpr int kWidth = Unit::kWidth;
  TORCHOPS_UNROLL
  for (int i = 0; i < V::kParts; ++i) {
    TypeOf<kType> stored[2 * kWidth];
    __builtin_memcpy(stored, &pairs.part[i], sizeof(stored));
    const typename Unit::Value halves[] = {Unit::load(stored), Unit::load(stored + kWidth)};
    const auto element = [&](int at) { return halves[at / kWidth][at % kWidth]; };
    even.part[i] = Unit::from_lanes([&](int lane) { return element(2 * lane); });
    odd.part[i] = Unit::from_lanes([&](int lane) { return element(2 * lane + 1); });
  }
}

template <DType kType, class Int, class V>
TORCHOPS_INLINE void join_pairs(Integers<Int, V>& pairs, const V& even, const V& odd) {
  using Unit = typename V::Unit;
  constexpr int kWidth = Unit::kWidth;
  TORCHOPS_UNROLL
  for (int i = 0; i < V::kParts; ++i) {
    const auto element = [&](int at) { return (at % 2 ? odd : even).part[i][at / 2]; };
    TypeOf<kType> stored[2 * kWidth];
    Unit::store(stored, Unit::from_lanes(element),
                Unit::from_lanes([&](int lane) { return element(kWidth + lane); }));
    __builtin_memcpy(&pairs.part[i], stored, sizeof(stored));
  }
}

}  // namespace torchops::cpu
