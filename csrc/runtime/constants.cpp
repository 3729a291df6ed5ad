// The limits and orders that Python must agree with, as ops that take nothing. A family publishes
// its own in the same namespace, and torchops/_native.py has them all as `constants`.
#include "cpu/tuning.h"
#include "functions/catalogue.h"
#include "runtime/launch.h"
#include "runtime/registration.h"

namespace torchops {
namespace {

using Names = std::vector<std::string>;

// Each function's name, its parameters' names and defaults, and whether its backward always reads
// its output. See Note [Derivatives from the output].
auto describe_functions() {
  std::vector<std::tuple<std::string, Names, std::vector<std::optional<double>>, bool>> all;
  for (const FunctionInfo& info : kFunctionInfo) {
    auto& [name, params, defaults, from_output] = all.emplace_back();
    name = info.name;
    from_output = info.from_output == FromOutput::kAlways;
    for (const Param& param : c10::ArrayRef(info.params, info.param_count)) {
      params.push_back(param.name);
      defaults.push_back(param.fallback == kRequired ? std::nullopt
                                                     : std::optional(param.fallback));
    }
  }
  return all;
}

// The names of DType's members, in order.
Names name_dtypes() {
  Names names;
  for (const at::ScalarType type : kScalarTypes) names.emplace_back(c10::getDtypeNames(type).first);
  return names;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops_constants, m) {
  m.def("functions", describe_functions);
  m.def("dtypes", name_dtypes);
  m.def("loops", [] { return Names(kLoopNames.begin(), kLoopNames.end()); });
  m.def("kernel_kinds", [] { return Names(kKernelKindNames.begin(), kKernelKindNames.end()); });
  m.def("max_params", [] { return int64_t{kMaxParams}; });
  m.def("longest_run", [] { return int64_t{cpu::kLongestRun}; });
}

}  // namespace torchops
