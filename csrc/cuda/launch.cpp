#include "cuda/launch.h"

#include <algorithm>
#include <cstdint>
#include <limits>
#include <stdexcept>
#include <string>

#include "cuda/arguments.h"
#include "cuda/kernels.h"

namespace torchops::cuda {
namespace {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  // Left in place, the error would be blamed on whoever checks next.
  cudaGetLastError();
  std::string message = std::string("torchops: CUDA error: ") + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction ||
      status == cudaErrorUnsupportedPtxVersion) {
    message +=
        ". This build has no code for this GPU (`python -m torchops` lists what it has). With "
        "TORCH_CUDA_ARCH_LIST unset, rebuild on this machine: pip install --no-cache-dir "
        "--force-reinstall --no-deps <torchops source>";
  }
  throw std::runtime_error(message);
}

Divisor divisor(Index size) {
  int shift = 0;
  while ((Index{1} << shift) < size) ++shift;
  const auto excess = static_cast<unsigned __int128>((Index{1} << shift) - size);
  return {size, static_cast<unsigned long long>((excess << 64) / size) + 1, shift};
}

template <int kAxes>
void describe(Arguments<kMaxSlots, kAxes>& args, const Call& call, const Plan& plan) {
  const size_t rank = plan.walked.size() + plan.held.size();
  if (rank > kAxes) {
    throw std::runtime_error("torchops: on CUDA a call may have at most " + std::to_string(kAxes) +
                             " axes that cannot be merged, but this one has " +
                             std::to_string(rank));
  }
  args.held = extent(plan.held);
  args.walked = extent(plan.walked);
  args.numel = plan.numel;
  args.chunk = plan.chunk;
  args.tasks_per_row =
      divisor(plan.held_is_fastest ? ceil_div(args.held, plan.across) : plan.splits());
  args.across = static_cast<int>(plan.across);
  args.held_is_fastest = plan.held_is_fastest;
  args.has_blocks = plan.width != args.held;
  args.shares_mask_bytes = plan.shares_mask_bytes;
  args.walked_rank = static_cast<int>(plan.walked.size());
  args.rank = 0;
  for (const Axes* axes : {&plan.walked, &plan.held}) {
    for (const Axis& axis : *axes) {
      for (int i = 0; i < call.slots; ++i) args.operands[i].stride[args.rank] = axis.stride[i];
      args.axes[args.rank++] = divisor(axis.size);
    }
  }
  for (int i = 0; i < kMaxParams; ++i) {
    if (call.dtype == DType::kFloat64) {
      args.doubles[i] = call.params[i];
    } else {
      args.singles[i] = static_cast<float>(call.params[i]);
    }
  }
  for (int i = 0; i < call.slots; ++i) {
    args.operands[i].data = call.operands[i].data;
    args.operands[i].dtype = call.operands[i].dtype;
    args.operands[i].split_stride = call.operands[i].split_stride;
    args.operands[i].number = call.operands[i].number;
  }
}

// A thread's packets lie along the axis `lanes`, and `apart` positions of the walked axis apart.
void describe_steps(Arguments<kMaxSlots, kVectorAxes>& args, const Call& call, const Plan& plan,
                    const Axis& lanes, Index apart) {
  args.writes = call.has(Role::kOutput);
  args.steps_are_aligned = true;
  for (int i = 0; i < call.slots; ++i) {
    const Operand& operand = call.operands[i];
    const int size = operand.is_full() ? size_of(operand.dtype) : 1;
    const int packet = operand.is_full() ? kPacketBytes / size_of(call.dtype) * size : 8;
    const Index step = plan.walked[0].stride[i] * apart * size;
    args.operands[i].lane_stride = static_cast<int>(lanes.stride[i]);
    args.operands[i].step = static_cast<int>(step);
    if (operand.data && !operand.is_side()) {
      args.steps_are_aligned &= lanes.stride[i] == 1 && step % packet == 0;
    }
  }
}

const void* kernel_for(const Call& call, const Plan& plan) {
  if (call.kernel) return call.kernel;
  if (is_backward(call.program.pass)) return backward_kernel(call.program, plan.loop, call.dtype);
  // The vector kernels are compiled for what is stored, which may be bytes.
  const DType first = call.operands[0].dtype;
  const bool on_bytes = is_byte(first) && plan.loop != Loop::kStrided;
  return forward_kernel(call.program, plan.loop, on_bytes ? first : call.dtype);
}

// Null unless the call is for the flat kernel.
const void* flat_kernel_for(const Call& call, const Plan& plan) {
  if (kernel_loop(call, plan) != Loop::kFlat) return nullptr;
  return call.kernel ? call.kernel : cuda::flat_kernel_for(call.program, call.dtype);
}

// Returns the elements that a warp takes.
Index describe(FlatArguments<kMaxSlots>& args, const Call& call, const Plan& plan) {
  const int lanes = kPacketBytes / size_of(call.dtype);
  args.numel = args.aligned = plan.numel;
  args.early_blocks = 2 * multiprocessors() * kBlock / plan.block;
  std::copy(call.params.begin(), call.params.end(), args.params);
  int inputs = 0;
  for (int i = 0; i < call.slots; ++i) {
    const Operand& operand = call.operands[i];
    const int stride = static_cast<int>(plan.walked[0].stride[i]);
    args.operands[i] = {operand.data, static_cast<float>(operand.number), stride};
    inputs += operand.role == Role::kInput;
    const auto address = reinterpret_cast<uintptr_t>(operand.data);
    if (operand.is_full() && (stride != 1 || address % (lanes * size_of(operand.dtype)) != 0)) {
      args.aligned = 0;
    }
  }
  return packets_in_batch(inputs) * kWarp * lanes;
}

int current_device() {
  int device;
  check(cudaGetDevice(&device));
  return device;
}

// Whether the built-in kernels' code for this device waits as Note [Early start] asks. Code that
// was compiled for an older GPU does not. Graphs know of early starts from CUDA 12.3 on.
bool built_ins_wait() {
  thread_local int known = -1;
  thread_local bool waits;
  if (const int device = current_device(); device != known) {
    cudaFuncAttributes code;
    check(cudaFuncGetAttributes(&code,
                                forward_kernel({Pass::kSum}, Loop::kStrided, DType::kFloat32)));
    int driver;
    check(cudaDriverGetVersion(&driver));
    waits = code.ptxVersion >= 90 && driver >= 12030;
    known = device;
  }
  return waits;
}

Geometry start(const Call& call, const void* kernel, Index blocks, dim3 block, int lanes,
               void* args, cudaStream_t stream) {
  if (blocks > std::numeric_limits<int>::max()) {
    throw std::runtime_error("torchops: a call that needs " + std::to_string(blocks) +
                             " blocks is too large for one CUDA launch");
  }
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(static_cast<unsigned>(blocks)), block, 0, stream, &early,
                                  !call.kernel && built_ins_wait()};
  check(cudaLaunchKernelExC(&config, kernel, &args));
  return {lanes, blocks, static_cast<int>(block.x), static_cast<int>(block.y)};
}

}  // namespace

int multiprocessors() {
  int count;
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, current_device()));
  return count;
}

Geometry launch(const Call& call, const Plan& plan, cudaStream_t stream) {
  const int lanes = kPacketBytes / size_of(call.dtype);
  const dim3 warps(kWarp, plan.block / kWarp);
  if (const void* kernel = flat_kernel_for(call, plan)) {
    FlatArguments<kMaxSlots> args;
    const Index blocks = ceil_div(plan.numel, describe(args, call, plan) * warps.y);
    return start(call, kernel, blocks, warps, lanes, &args, stream);
  }

  const Index tasks = ceil_div(extent(plan.held), plan.across) * plan.splits();
  const void* kernel = kernel_for(call, plan);
  if (plan.loop == Loop::kStrided) {
    Arguments<kMaxSlots, kStridedAxes> args;
    describe(args, call, plan);
    return start(call, kernel, tasks, dim3(plan.block), 1, &args, stream);
  }

  for (int i = 0; plan.shares_mask_bytes && i < call.slots; ++i) {
    if (call.operands[i].role != Role::kMaskOut) continue;
    check(cudaMemsetAsync(call.operands[i].data, 0, round_up(plan.numel, 32) / 8, stream));
  }
  Arguments<kMaxSlots, kVectorAxes> args;
  describe(args, call, plan);
  if (plan.loop == Loop::kRows) {
    const dim3 block(args.across / lanes, plan.block * lanes / args.across);
    describe_steps(args, call, plan, plan.held[0], block.y);
    return start(call, kernel, tasks, block, lanes, &args, stream);
  }
  describe_steps(args, call, plan, plan.walked[0], kWarp * lanes);
  return start(call, kernel, ceil_div(tasks, warps.y), warps, lanes, &args, stream);
}

}  // namespace torchops::cuda
