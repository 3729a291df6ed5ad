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

}  // namespace torchops::cpu
