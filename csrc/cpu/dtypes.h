#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <tuple>

#include "common.h"

namespace torchops::cpu {

template <DType kType>
using TypeOf = std::tuple_element_t<static_cast<int>(kType),
                                    std::tuple<c10::Half, c10::BFloat16, float, double>>;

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
  if (dtype == DType::kBFloat16) return visitor(Tag<c10::BFloat16>{});
  if (dtype == DType::kFloat16) return visitor(Tag<c10::Half>{});
  return visitor(Tag<double>{});
}

}  // namespace torchops::cpu
