#include "cpu/kernels.h"

#include <stdexcept>
#include <string>
#include <string_view>
#include <unordered_map>

namespace torchops::cpu {
namespace {

// A kernel for each float type, by the name of its program's C++ type. The core has its own copy of
// each ProgramInfo, so an address would not do. Never destroyed, as other threads may still launch
// while the process exits.
auto& kernels() {
  static auto& table = *new std::unordered_map<std::string_view, std::array<Run, 4>>;
  return table;
}

}  // namespace

void add_kernel(const ProgramInfo& program, DType dtype, Run run) {
  kernels()[program.type.name()][int(dtype)] = run;
}

Run find_kernel(Call& call) {
  for (const ProgramInfo* program = call.program; program; program = program->fallback) {
    const auto found = kernels().find(program->type.name());
    if (found == kernels().end() || !found->second[int(call.dtype)]) continue;
    call.take_slots(program->roles, program->slots);
    return found->second[int(call.dtype)];
  }
  throw std::logic_error(std::string("torchops: no family has added a CPU kernel for ") +
                         call.program->type.name());
}

}  // namespace torchops::cpu
