#pragma once

#include "program.h"

namespace torchops {

// Two calls of Sum with the same axes, as one. On a GPU a small launch takes as long as a pass over
// ten megabytes.
struct SumOfTwo : ProgramDefaults {
  static constexpr auto header = "cuda/sum_of_two.h";
  static constexpr int kSecond = Sum::kSlots, kSlots = 2 * Sum::kSlots;
  static constexpr Role roles[kSlots] = {Role::kInput, Role::kReduced, Role::kInput,
                                         Role::kReduced};

  template <class V>
  static TORCHOPS_INLINE void apply(Frame<V, kSlots>& f) {
    f[Sum::kTotal] = f[Sum::kTerms];
    f[kSecond + Sum::kTotal] = f[kSecond + Sum::kTerms];
  }
};

}  // namespace torchops
