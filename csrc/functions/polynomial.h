#pragma once

#include "common.h"

namespace torchops {

// lowest + x * (next + x * (...)), by Horner's rule.
template <class V, class... Higher>
TORCHOPS_INLINE V polynomial(V x, float lowest, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return V(lowest);
  } else {
    return fma(polynomial(x, higher...), x, V(lowest));
  }
}

}  // namespace torchops
