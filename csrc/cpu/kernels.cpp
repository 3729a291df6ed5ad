#include "cpu/kernels.h"

#include <map>
#include <stdexcept>
#include <string>
#include <string_view>

namespace torchops::cpu {
namespace {

struct Kernel {
  Run run;
  const ProgramInfo* program;
};

// By the name of the program's C++ type, and the dtype. The core has its own copy of each
// ProgramInfo, so an address would not do. Never destroyed, as other threads may still launch while
// the process exits.
auto& kernels() {
  static auto& table = *new std::map<std::pair<std::string_view, DType>, Kernel>;
  return table;
}

const Kernel* look_up(const ProgramInfo& program, DType dtype) {
  const auto found = kernels().find({program.type.name(), dtype});
  if (found != kernels().end()) return &found->second;
  if (program.fallback) return look_up(*program.fallback, dtype);
  throw std::logic_error(std::string("torchops: no CPU kernel was added for ") +
                         program.type.name());
}

}  // namespace

void add_kernel(const ProgramInfo& program, DType dtype, Run run) {
  kernels()[{program.type.name(), dtype}] = {run, &program};
}

Run find_kernel(Call& call) {
  std::atomic<const void*>& cached = call.program->on_cpu[int(call.dtype)];
  if (!cached) cached = look_up(*call.program, call.dtype);
  const Kernel& kernel = *static_cast<const Kernel*>(cached.load());
  call.take_slots(kernel.program->roles, kernel.program->slots);
  return kernel.run;
}

}  // namespace torchops::cpu
