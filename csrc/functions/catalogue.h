// The built-in functions as a list, for host code that chooses one as it runs.
#pragma once

#include <array>
#include <string_view>
#include <utility>

#include "functions/fixed.h"

namespace torchops {

template <class Get, int... kIndex>
constexpr auto map_functions(Get get, std::integer_sequence<int, kIndex...>) {
  return std::array{get(typename Entry<kIndex>::type{})...};
}
// An array of get(F{}), for each function F of the catalogue in order.
template <class Get>
constexpr auto map_functions(Get get) {
  return map_functions(get, std::make_integer_sequence<int, kFunctions>{});
}

struct FunctionInfo {
  std::string_view name;  // one that starts with _ is not for users
  Derivative form;
  Slope on, off;
  FromOutput from_output;
  int param_count;
  const Param* params;
  const char* (*refuses)(const double* params);
  MaskFromOutput (*mask_from_output)(const double* params);
};

inline constexpr auto kFunctionInfo = map_functions([](auto f) {
  return FunctionInfo{f.name,   f.form,        f.on,
                      f.off,    f.from_output, kParamCount<decltype(f)>,
                      f.params, f.refuses,     f.mask_from_output};
});

}  // namespace torchops
