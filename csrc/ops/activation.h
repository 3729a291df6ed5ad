#pragma once

#include <c10/util/ArrayRef.h>

#include <string_view>

#include "catalogue.h"

namespace torchops {

// A function of the catalogue with all its parameters.
struct Activation {
  int function;
  std::array<double, kMaxParams> values{};

  // Parameters that are not given take their defaults. `op` is named in errors. A helper op may
  // ask for a function that is not for users.
  static Activation find(const char* op, std::string_view name, c10::ArrayRef<double> params = {},
                         bool for_users = false);

  const FunctionInfo& info() const { return Catalogue::info[function]; }
  c10::ArrayRef<double> params() const { return {values.data(), size_t(info().param_count)}; }
};

}  // namespace torchops
