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

// One step of a loop over stored type T: four registers, which hide the latency of a polynomial,
// and make at least a byte of a mask.
template <class T, bool kApproximates>
struct Batch {
  using Unit = Vector<Compute<T>>;
  static constexpr int kParts = 4;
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
