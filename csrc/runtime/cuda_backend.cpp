#include "runtime/cuda_backend.h"

#include <c10/util/StringUtil.h>
#include <c10/util/Type.h>

#include <atomic>

#include "cuda/driver.h"
#include "cuda/launch.h"
#include "runtime/memo.h"
#include "runtime/registration.h"
#include "runtime/torch_private.h"

namespace torchops {
namespace {

// The dtype that a kernel is compiled for in a slot. It is the call's where the kernel reads the
// operand's as it runs.
DType stored_dtype(const Call& call, KernelKind kind, int slot) {
  const Operand& operand = call.operands[slot];
  const bool is_fixed = kind == KernelKind::kOwnedRows
                            ? operand.data && operand.role != Role::kReduced
                            : kind != KernelKind::kStrided && operand.is_full();
  return is_fixed ? operand.dtype : call.dtype;
}

// Four bits for each slot's dtype. It is 0 if all are the call's.
int64_t mixed_dtypes(const Call& call, KernelKind kind) {
  int64_t bits = 0;
  for (int i = 0; i < call.slots; ++i) {
    bits = bits << 4 | (int(stored_dtype(call, kind, i)) ^ int(call.dtype));
  }
  return bits;
}

// Such as "torchops::Forward<torchops::Fixed<torchops::Gelu>, (torchops::Join)0, false>".
std::string name_of(const ProgramInfo* program) { return c10::demangle(program->type.name()); }

std::string name_of(DType dtype) { return c10::str("(torchops::DType)", int(dtype)); }

// The call's program, with each slot's dtype if they differ.
std::string name_of(const Call& call, KernelKind kind) {
  if (!mixed_dtypes(call, kind)) return name_of(call.program);
  std::string name = "torchops::Mixed<" + name_of(call.program);
  for (int i = 0; i < call.slots; ++i) name += ", " + name_of(stored_dtype(call, kind, i));
  return name + ">";
}

std::atomic<size_t> kernels_asked_for = 0;

// `program` is all of the kernel's template arguments but the last, which is the call's dtype.
const void* ask_for_kernel(const Call& call, KernelKind kind, std::vector<std::string> headers,
                           const std::string& program, const std::string& backward = "") {
  ++kernels_asked_for;
  const c10::IValue handle = call_python("torchops_gpu::kernel", call.device, int(kind), headers,
                                         program, backward, int(call.dtype));
  return reinterpret_cast<const void*>(handle.toInt());
}

const void* built_in_kernel(const Call& call, KernelKind kind, const RowShape& shape = {}) {
  // Never destroyed, since other threads may still launch while the process exits.
  static auto& kernels = *new Memo<std::pair<std::array<int64_t, 5>, RowShape>, const void*>;
  const int64_t mixed = mixed_dtypes(call, kind);
  const auto ask = [&] {
    const std::string backward =
        mixed || shape.threads || !call.backward ? "" : name_of(call.backward);
    return ask_for_kernel(call, kind, {call.program->header},
                          name_of(call, kind) + shape.arguments(), backward);
  };
  return kernels.get(
      {{intptr_t(call.program), int(kind), int(call.dtype), mixed, call.device}, shape}, ask);
}

// Only the second pass can have a full-size operand of another dtype than the call's.
const void* on_chip_kernel(const Call& first, const ProgramInfo& finisher, const Call& second) {
  static auto& kernels = *new Memo<std::array<int64_t, 6>, const void*>;
  const int64_t mixed = mixed_dtypes(second, KernelKind::kOnChip);
  const auto ask = [&] {
    const void* kernel =
        ask_for_kernel(second, KernelKind::kOnChip,
                       {first.program->header, finisher.header, second.program->header},
                       c10::str(name_of(first.program), ", ", name_of(&finisher), ", ",
                                name_of(second, KernelKind::kOnChip)));
    cuda::Gpu::at(second.device).allow_shared_memory(kernel);
    return kernel;
  };
  return kernels.get({intptr_t(first.program), intptr_t(&finisher), intptr_t(second.program),
                      int(second.dtype), mixed, second.device},
                     ask);
}

Plan plan_on_gpu(const Call& call, const Forced& forced) {
  return plan_cuda(call, forced, chip_of(call.device).multiprocessors);
}

Geometry launch_on_gpu(Call& call, const Plan& plan) {
  const void* kernel =
      call.kernel ? call.kernel : built_in_kernel(call, kernel_for(call, plan), plan.shape);
  return cuda::launch(call, plan, kernel, torch_private::current_cuda_stream(call.device));
}

Geometry launch_list_on_gpu(const CallList& list, size_t& begin) {
  return cuda::launch_list(list, begin, torch_private::current_cuda_stream(list.first.device));
}

}  // namespace

const Backend cuda_backend = {plan_on_gpu, launch_on_gpu, launch_list_on_gpu};

size_t gpu_kernels_asked_for() { return kernels_asked_for; }

void compile_ahead_on_gpu(const Call& call, const Plan& plan) {
  const KernelKind kind = kernel_for(call, plan);
  call_python("torchops_gpu::compile_ahead", call.device, int(kind),
              std::vector<std::string>{call.program->header},
              name_of(call, kind) + plan.shape.arguments(), int(call.dtype));
}

void finish_on_gpu(const ProgramInfo& info, Finishing& finisher, DType dtype, int device) {
  const Call call{.program = &info, .dtype = dtype, .slots = 0, .device = device};
  cuda::launch_finisher(finisher, device, built_in_kernel(call, KernelKind::kFinish),
                        torch_private::current_cuda_stream(device));
}

const Chip& chip_of(int device) { return cuda::Gpu::at(device).chip(); }

Geometry run_on_chip(const OnChip& plan, const Call& first, const ProgramInfo& info,
                     const Finishing& finisher, int jobs, const Call& second) {
  return cuda::launch_on_chip(plan, first, finisher, jobs, second,
                              on_chip_kernel(first, info, second),
                              torch_private::current_cuda_stream(first.device));
}

const std::string& why_unsupported(int device) {
  static auto& reasons = *new Memo<int, std::string>;
  return reasons.get(device, [&] {
    return std::string(call_python("torchops_gpu::why_unsupported", device).toStringRef());
  });
}

}  // namespace torchops
