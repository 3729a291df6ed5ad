#include "cuda/launch.h"

#include <algorithm>
#include <cstdint>
#include <limits>
#include <stdexcept>
#include <string>

#include "cuda/arguments.h"
#include "cuda/driver.h"

namespace torchops::cuda {
namespace {

Divisor divisor(Index size) {
  int shift = 0;
  while ((Index{1} << shift) < size) ++shift;
  const auto excess = static_cast<unsigned __int128>((Index{1} << shift) - size);
  return {size, static_cast<unsigned long long>((excess << 64) / size) + 1, shift};
}

template <int kAxes>
void describe(Arguments<kMaxSlots, kAxes>& args, const Call& call, const Plan& plan) {
  const size_t rank = plan.inner.size() + plan.outer.size();
  if (rank > kAxes) {
    throw std::runtime_error("torchops: on CUDA a call may have at most " + std::to_string(kAxes) +
                             " axes that cannot be merged, but this one has " +
                             std::to_string(rank));
  }
  args.outer = extent(plan.outer);
  args.inner = extent(plan.inner);
  args.numel = plan.numel;
  args.chunk = plan.chunk;
  args.tasks_per_row =
      divisor(plan.outer_is_fastest ? ceil_div(args.outer, plan.across) : plan.splits());
  args.across = static_cast<int>(plan.across);
  args.outer_is_fastest = plan.outer_is_fastest;
  args.has_blocks = plan.width != args.outer;
  args.shares_mask_bytes = plan.shares_mask_bytes;
  args.sum_follows = call.sum_follows;
  args.inner_rank = static_cast<int>(plan.inner.size());
  args.rank = 0;
  for (const Axes* axes : {&plan.inner, &plan.outer}) {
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

// A thread's packets lie along the axis `lanes`, and `apart` positions of the inner axis apart.
void describe_steps(Arguments<kMaxSlots, kVectorAxes>& args, const Call& call, const Plan& plan,
                    const Axis& lanes, Index apart) {
  args.writes = call.has(Role::kOutput);
  args.steps_are_aligned = true;
  for (int i = 0; i < call.slots; ++i) {
    const Operand& operand = call.operands[i];
    const int size = operand.is_full() ? size_of(operand.dtype) : 1;
    const int packet = operand.is_full() ? kPacketBytes / size_of(call.dtype) * size : 8;
    const Index step = plan.inner[0].stride[i] * apart * size;
    args.operands[i].lane_stride = static_cast<int>(lanes.stride[i]);
    args.operands[i].step = static_cast<int>(step);
    if (operand.data && !operand.is_broadcast()) {
      args.steps_are_aligned &= lanes.stride[i] == 1 && step % packet == 0;
    }
  }
}

// Returns the elements that a warp takes.
template <class T>
Index describe(FlatArguments<kMaxSlots, T>& args, const Call& call, const Plan& plan) {
  const int lanes = kPacketBytes / size_of(call.dtype);
  args.numel = args.aligned = plan.numel;
  args.first_wave = 2 * Gpu::at(call.device).multiprocessors() * kBlock / plan.block;
  std::copy(call.params.begin(), call.params.end(), args.params);
  int inputs = 0;
  for (int i = 0; i < call.slots; ++i) {
    const Operand& operand = call.operands[i];
    const int stride = static_cast<int>(plan.inner[0].stride[i]);
    args.operands[i] = {operand.data, static_cast<T>(operand.number), stride};
    inputs += operand.role == Role::kInput;
    const auto address = reinterpret_cast<uintptr_t>(operand.data);
    if (operand.is_full() && (stride != 1 || address % (lanes * size_of(operand.dtype)) != 0)) {
      args.aligned = 0;
    }
  }
  return packets_in_batch(inputs) * kWarp * lanes;
}

}  // namespace

Geometry launch(const Call& call, const Plan& plan, const void* kernel, void* stream) {
  const Gpu& gpu = Gpu::at(call.device);
  const KernelKind kind = kernel_for(call, plan);
  const int lanes = kind == KernelKind::kStrided ? 1 : kPacketBytes / size_of(call.dtype);
  const auto start = [&](void* args, Index blocks, int across) -> Geometry {
    if (blocks > std::numeric_limits<int>::max()) {
      throw std::runtime_error("torchops: a call that needs " + std::to_string(blocks) +
                               " blocks is too large for one CUDA launch");
    }
    const int down = plan.block / across;
    gpu.launch(kernel, {unsigned(blocks), unsigned(across), unsigned(down)}, args, stream);
    return {kind == KernelKind::kInterleaved ? 1 : lanes, blocks, across, down};
  };

  const int warps = plan.block / kWarp;
  const auto start_flat = [&](auto compute) {
    FlatArguments<kMaxSlots, typename decltype(compute)::type> args;
    return start(&args, ceil_div(plan.numel, describe(args, call, plan) * warps), kWarp);
  };
  if (kind == KernelKind::kFlat) {
    return call.dtype == DType::kFloat64 ? start_flat(Tag<double>{}) : start_flat(Tag<float>{});
  }

  const Index tasks = ceil_div(extent(plan.outer), plan.across) * plan.splits();
  if (kind == KernelKind::kStrided) {
    Arguments<kMaxSlots, kStridedAxes> args;
    describe(args, call, plan);
    return start(&args, tasks, plan.block);
  }

  for (int i = 0; plan.shares_mask_bytes && i < call.slots; ++i) {
    if (call.operands[i].role != Role::kMaskOut) continue;
    gpu.zero(call.operands[i].data, round_up(plan.numel, 32) / 8, stream);
  }
  Arguments<kMaxSlots, kVectorAxes> args;
  describe(args, call, plan);
  if (kind == KernelKind::kRows) {
    const int across = args.across / lanes;
    describe_steps(args, call, plan, plan.outer[0], plan.block / across);
    return start(&args, tasks, across);
  }
  describe_steps(args, call, plan, plan.inner[0], kWarp * lanes);
  return start(&args, ceil_div(tasks, warps), kWarp);
}

}  // namespace torchops::cuda
