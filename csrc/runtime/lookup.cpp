#include "runtime/lookup.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <cctype>
#include <numeric>
#include <string>
#include <vector>

namespace torchops {
namespace {

// Longer names are cut, so that a huge one is refused as quickly as a short one.
constexpr size_t kLongestName = 64;

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 0; j < b.size(); ++j) {
      const size_t replace = diagonal + (std::tolower(static_cast<unsigned char>(letter)) != b[j]);
      diagonal = row[j + 1];
      row[j + 1] = std::min({replace, row[j] + 1, row[j + 1] + 1});
    }
  }
  return row.back();
}

constexpr auto kFunctionNames = map_functions([](auto f) { return std::string_view(f.name); });

}  // namespace

int find_name(c10::ArrayRef<std::string_view> names, const char* op, const char* argument,
              std::string_view name, bool for_users) {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found != names.end() && !(for_users && name[0] == '_')) return int(found - names.begin());

  if (name.size() > kLongestName) {
    size_t end = kLongestName;
    while (end > 0 && (name[end] & 0xc0) == 0x80) --end;  // not inside a UTF-8 sequence
    name = name.substr(0, end);
  }
  // "max" is nearer to "maximum" than to "mul".
  const auto distance = [&](std::string_view known) {
    const bool abbreviates = name.size() >= 3 && known.substr(0, name.size()) == name;
    return abbreviates ? 1 : edit_distance(name, known);
  };
  std::string all;
  std::string_view nearest = names[0];
  for (const std::string_view known : names) {
    if (known[0] == '_') continue;
    all.append(all.empty() ? "" : ", ").append(known);
    if (distance(known) < distance(nearest)) nearest = known;
  }
  TORCH_CHECK_VALUE(false, op, ": ", argument, " is '", name, "'; did you mean '", nearest, "'? ",
                    argument, " must be one of ", all);
}

BoundFunction BoundFunction::find(const char* op, std::string_view name,
                                  c10::ArrayRef<double> params,
                                  std::array<bool, kMaxFunctionParams> is_tensor, bool for_users) {
  BoundFunction act{find_name(kFunctionNames, op, "act", name, for_users)};
  const FunctionInfo& info = act.info();
  const size_t given = std::max<size_t>(params.size(), is_tensor[1] ? 2 : is_tensor[0]);
  TORCH_CHECK_TYPE(given <= size_t(info.param_count), op, ": params has ", given,
                   given == 1 ? " value" : " values", ", but ", name, " takes ", info.param_count);

  for (size_t i = 0; i < size_t(info.param_count); ++i) {
    if (is_tensor[i]) continue;
    const Param& param = info.params[i];
    TORCH_CHECK_TYPE(i < params.size() || param.fallback != kRequired, op, ": params has ", given,
                     given == 1 ? " value" : " values", ", but ", name, " needs its parameter '",
                     param.name, "', which has no default");
    act.values[i] = i < params.size() ? params[i] : param.fallback;
  }
  const char* rule = is_tensor[0] || is_tensor[1] ? nullptr : info.refuses(act.values.data());
  TORCH_CHECK(!rule, op, ": ", name, "'s ", rule, ", but params is ", act.params());
  return act;
}

double BoundFunction::slope(Slope which) const {
  if (which == Slope::kFirstParam) return values[0];
  return which == Slope::kOne ? 1 : which == Slope::kMinusOne ? -1 : 0;
}

}  // namespace torchops
