// What one turn of the inner loop holds, for the instruction set that this file is being built for.
#pragma once

#include <type_traits>

#if defined(CPU_CAPABILITY_DEFAULT) && !defined(__aarch64__)
#include "cpu/portable.h"
#else
#include "cpu/vector.h"
#endif

namespace torchops::cpu {

template <class T>
using Compute = std::conditional_t<std::is_same_v<T, double>, double, float>;

// One step of a loop over stored type T: four registers, which hide the latency of a polynomial,
// and make at least a byte of a mask.
template <class T, bool kApproximates>
struct Step {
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

  // In pairs, since two registers round into one of a 16-bit type. kExact values fit it already.
  template <bool kExact = false, class Stored>
  static void store(Stored* to, const V& values) {
    TORCHOPS_UNROLL
    for (int i = 0; i < kParts; i += 2) {
      Unit::template store<kExact>(to + i * Unit::kWidth, values.part[i], values.part[i + 1]);
    }
  }
};

}  // namespace torchops::cpu
