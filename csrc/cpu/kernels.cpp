#include "cpu/kernels.h"

#include <map>
#include <stdexcept>
#include <string>
#include <string_view>

namespace torchops::cpu {
namespace {

struct Entry {
  Kernel kernel;
  const ProgramInfo* program;
};

// By the name of the program's C++ type, and the dtype. The core has its own copy of each
// ProgramInfo, so an address would not do. Never destroyed, as other threads may still launch while
// the process exits.
auto& kernels() {
  static auto& table = *new std::map<std::pair<std::string_view, DType>, Entry>;
  return table;
}

const Entry* look_up(const ProgramInfo& program, DType dtype) {
  const auto found = kernels().find({program.type.name(), dtype});
  if (found != kernels().end()) return &found->second;
  if (program.fallback) return look_up(*program.fallback, dtype);
  throw std::logic_error(std::string("torchops: no CPU kernel was added for ") +
                         program.type.name());
}

}  // namespace

void add_kernel(const ProgramInfo& program, DType dtype, Kernel kernel) {
  kernels()[{program.type.name(), dtype}] = {kernel, &program};
}

Kernel find_kernel(Call& call) {
  if (call.kernel) return {reinterpret_cast<Run>(const_cast<void*>(call.kernel))};
  std::atomic<const void*>& cached = call.program->on_cpu[int(call.dtype)];
  if (!cached) cached = look_up(*call.program, call.dtype);
  const Entry& entry = *static_cast<const Entry*>(cached.load());
  call.take_slots(entry.program->roles, entry.program->slots);
  return entry.kernel;
}

}  // namespace torchops::cpu
