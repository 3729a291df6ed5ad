// From the name that a user gives to a function of the catalogue, or to one of any list of names.
#pragma once

#include <c10/util/ArrayRef.h>

#include <string_view>

#include "functions/catalogue.h"

namespace torchops {

// A function with all its parameters. The value of one that is a tensor means nothing.
struct BoundFunction {
  int function;
  std::array<double, kMaxFunctionParams> values{};

  // Parameters that are not given, as numbers or as tensors, take their defaults. `op` is named in
  // errors. A helper op may ask for a function that is not for users.
  static BoundFunction find(const char* op, std::string_view name,
                            c10::ArrayRef<double> params = {},
                            std::array<bool, kMaxFunctionParams> is_tensor = {},
                            bool for_users = false);

  const FunctionInfo& info() const { return kFunctionInfo[function]; }
  c10::ArrayRef<double> params() const { return {values.data(), size_t(info().param_count)}; }
  double slope(Slope which) const;
};

// The place of `name` among `names`. It raises, with the nearest one, if there is none, or if it is
// `for_users` and starts with _. `op` and `argument` are named in that error.
int find_name(c10::ArrayRef<std::string_view> names, const char* op, const char* argument,
              std::string_view name, bool for_users);

}  // namespace torchops
