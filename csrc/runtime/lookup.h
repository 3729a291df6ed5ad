// From the name that a user gives to a function of the catalogue, or to an operation of two
// operands.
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

  const FunctionInfo& info() const { return Catalogue::info[function]; }
  c10::ArrayRef<double> params() const { return {values.data(), size_t(info().param_count)}; }
  double slope(Slope which) const;
};

// An index into kOperationInfo.
int find_operation(const char* op, std::string_view name, bool for_users = false);

}  // namespace torchops
