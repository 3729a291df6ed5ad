#include "ops/activation.h"

#include <c10/util/Exception.h>

#include <algorithm>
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

std::string unknown_name(std::string_view name) {
  if (name.size() > kLongestName) {
    size_t end = kLongestName;
    while (end > 0 && (name[end] & 0xc0) == 0x80) --end;  // not inside a UTF-8 sequence
    name = name.substr(0, end);
  }
  std::string all;
  const char* nearest = nullptr;
  for (const FunctionInfo& info : Catalogue::info) {
    if (info.name[0] == '_') continue;
    all += (all.empty() ? "" : ", ") + std::string(info.name);
    if (!nearest || edit_distance(name, info.name) < edit_distance(name, nearest)) {
      nearest = info.name;
    }
  }
  return c10::str("act must be one of ", all, ", but is '", name, "'; did you mean '", nearest,
                  "'?");
}

}  // namespace

Activation Activation::find(const char* op, std::string_view name, c10::ArrayRef<double> params,
                            bool for_users) {
  const auto& all = Catalogue::info;
  const auto info = std::find_if(all.begin(), all.end(), [&](auto& f) { return name == f.name; });
  TORCH_CHECK_VALUE(info != all.end() && !(for_users && name[0] == '_'), op, ": ",
                    unknown_name(name));
  TORCH_CHECK_TYPE(params.size() <= size_t(info->param_count), op, ": params has ", params.size(),
                   params.size() == 1 ? " value" : " values", ", but ", name, " takes ",
                   info->param_count);

  Activation act{static_cast<int>(info - all.begin())};
  std::copy_n(info->defaults, kMaxParams, act.values.begin());
  std::copy(params.begin(), params.end(), act.values.begin());
  return act;
}

}  // namespace torchops
