#include "runtime/cuda_backend.h"

#include <c10/util/StringUtil.h>

#include "cuda/driver.h"
#include "cuda/launch.h"
#include "cuda/programs.h"
#include "runtime/memo.h"
#include "runtime/registration.h"
#include "runtime/torch_private.h"

namespace torchops {
namespace {

DType stored_dtype(const Call& call, int slot) {
  return call.operands[slot].is_full() ? call.operands[slot].dtype : call.dtype;
}

// Three bits for each slot's dtype. It is 0 if all are the call's, or if the kernel reads them as
// it runs.
int64_t mixed_dtypes(const Call& call, KernelKind kind) {
  int64_t bits = 0;
  for (int i = 0; kind != KernelKind::kStrided && i < call.slots; ++i) {
    bits = bits << 3 | (int(stored_dtype(call, i)) ^ int(call.dtype));
  }
  return bits;
}

std::string name_of(const ProgramId& id) {
  std::string name;
  cuda::visit_program(
      id, [&](auto tag) { name = cuda::name_of(typeid(typename decltype(tag)::type)); });
  return name;
}

std::string mixed_name(const Call& call) {
  std::string name = "torchops::Mixed<" + name_of(call.program);
  for (int i = 0; i < call.slots; ++i) {
    name += c10::str(", (torchops::DType)", int(stored_dtype(call, i)));
  }
  return name + ">";
}

// The name of the program that will most likely differentiate this one, or an empty one. It is
// compiled meanwhile, so a wrong guess costs little.
std::string likely_backward(ProgramId id) {
  if (id.pass == Pass::kBinaryForward) {
    id.pass = Pass::kBinaryBackward;
  } else if (id.pass != Pass::kForward || id.join == Join::kAny) {
    return "";
  } else if (id.join == Join::kGate || id.has_broadcast) {
    id.pass = Pass::kBackward;
  } else {
    const FunctionInfo& function = Catalogue::info[id.function];
    id.pass = function.form != Derivative::kSmooth          ? Pass::kSlopedBackward
              : function.from_output == FromOutput::kAlways ? Pass::kOutputBackward
                                                            : Pass::kBackward;
  }
  return name_of(id);
}

const void* built_in_kernel(const Call& call, KernelKind kind) {
  // Never destroyed, since other threads may still launch while the process exits.
  static auto& kernels = *new Memo<std::array<int64_t, 8>, const void*>;
  const ProgramId& id = call.program;
  const int64_t mixed = mixed_dtypes(call, kind);
  const auto ask = [&] {
    const std::string program = mixed ? mixed_name(call) : name_of(id);
    const std::string backward = mixed ? "" : likely_backward(id);
    return reinterpret_cast<const void*>(call_python("torchops_gpu::kernel", call.device, int(kind),
                                                     program, backward, int(call.dtype))
                                             .toInt());
  };
  return kernels.get({id.function, int(id.pass), int(id.join), id.has_broadcast, int(kind),
                      int(call.dtype), mixed, call.device},
                     ask);
}

void assign_slots(Call& call) {
  cuda::visit_program(call.program,
                      [&](auto tag) { call.take_slots_of<typename decltype(tag)::type>(); });
}

Plan plan_on_gpu(const Call& call, const Forced& forced) {
  return plan_cuda(call, forced, cuda::Gpu::at(call.device).multiprocessors());
}

Geometry launch_on_gpu(const Call& call, const Plan& plan) {
  const void* kernel = call.kernel ? call.kernel : built_in_kernel(call, kernel_for(call, plan));
  return cuda::launch(call, plan, kernel, torch_private::current_cuda_stream(call.device));
}

}  // namespace

const Backend cuda_backend = {assign_slots, plan_on_gpu, launch_on_gpu};

const std::string& why_unsupported(int device) {
  static auto& reasons = *new Memo<int, std::string>;
  return reasons.get(device, [&] {
    return std::string(call_python("torchops_gpu::why_unsupported", device).toStringRef());
  });
}

}  // namespace torchops
