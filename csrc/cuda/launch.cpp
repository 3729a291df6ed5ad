#include "cuda/launch.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numeric>
#include <stdexcept>
#include <string>

#include "cuda/arguments.h"
#include "cuda/driver.h"
#include "plan/tables.h"

namespace torchops::cuda {
namespace {

Divisor divisor(Index size) {
  int shift = 0;
  while ((Index{1} << shift) < size) ++shift;
  const auto excess = static_cast<unsigned __int128>((Index{1} << shift) - size);
  return {size, static_cast<unsigned long long>((excess << 64) / size) + 1, shift};
}

template <class Args>
void describe_params(Args& args, const Call& call) {
  for (int i = 0; i < kMaxParams; ++i) {
    if (call.dtype == DType::kFloat64) {
      args.doubles[i] = call.params[i];
    } else {
      args.singles[i] = static_cast<float>(call.params[i]);
    }
  }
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
  args.finisher_follows = call.finisher_follows;
  // A short last row must be the last step of its warp.
  args.reverses = call.finisher_follows && args.outer * args.inner == args.numel;
  args.inner_rank = static_cast<int>(plan.inner.size());
  args.rank = 0;
  for (const Axes* axes : {&plan.inner, &plan.outer}) {
    for (const Axis& axis : *axes) {
      for (int i = 0; i < call.slots; ++i) args.operands[i].stride[args.rank] = axis.stride[i];
      args.axes[args.rank++] = divisor(axis.size);
    }
  }
  describe_params(args, call);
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
    const int packet =
        operand.is_full() ? alignment(operand.dtype, kPacketBytes / size_of(call.dtype)) : 8;
    const Index step = plan.inner[0].stride[i] * apart * size;
    args.operands[i].lane_stride = static_cast<int>(lanes.stride[i]);
    args.operands[i].step = static_cast<int>(step);
    if (operand.data && !operand.is_broadcast()) {
      args.steps_are_aligned &= lanes.stride[i] == 1 && step % packet == 0;
    }
  }
}

// The elements that a warp of the flat or the list kernel takes at once.
Index flat_step(const Call& call) {
  const auto is_input = [](const Operand& operand) { return operand.role == Role::kInput; };
  const int inputs =
      std::count_if(call.operands.begin(), call.operands.begin() + call.slots, is_input);
  return packets_in_batch(inputs) * kWarp * kPacketBytes / size_of(call.dtype);
}

unsigned checked_grid(Index blocks) {
  if (blocks <= std::numeric_limits<int>::max()) return blocks;
  throw std::runtime_error("torchops: a call that needs " + std::to_string(blocks) +
                           " blocks is too large for one CUDA launch");
}

template <class T>
void describe(FlatArguments<kMaxSlots, T>& args, const Call& call, const Plan& plan) {
  const int lanes = kPacketBytes / size_of(call.dtype);
  args.numel = args.aligned = plan.numel;
  args.first_wave = 2 * Gpu::at(call.device).chip().multiprocessors * kBlock / plan.block;
  std::copy(call.params.begin(), call.params.end(), args.params);
  for (int i = 0; i < call.slots; ++i) {
    const Operand& operand = call.operands[i];
    const int stride = static_cast<int>(plan.inner[0].stride[i]);
    args.operands[i] = {operand.data, static_cast<T>(operand.number), stride};
    const auto address = reinterpret_cast<uintptr_t>(operand.data);
    if (operand.is_full() && (stride != 1 || address % alignment(operand.dtype, lanes) != 0)) {
      args.aligned = 0;
    }
  }
}

template <int kAxes>
void describe(RowArguments<kMaxSlots, kAxes>& args, const Call& call, const Plan& plan) {
  Axes axes = plan.axes_of_owned_rows();
  if (axes.size() == 1) axes.push_back({1, {}});
  args.width = plan.width;
  args.group_rows = extent(plan.inner);
  args.tiles = divisor(plan.tiles());
  args.splits = divisor(plan.splits());
  args.sum_follows = call.sum_follows;
  describe_params(args, call);
  for (size_t axis = 1; axis + 1 < axes.size(); ++axis)
    args.axes[axis - 1] = divisor(axes[axis].size);
  for (int i = 0; i < call.slots; ++i) {
    const Operand& operand = call.operands[i];
    const int size = size_of(operand.dtype);
    args.operands[i] = {static_cast<char*>(operand.data),
                        operand.number,
                        float(operand.number),
                        operand.dtype,
                        axes[0].stride[i] * size,
                        operand.split_stride * size};
    for (size_t axis = 1; axis < axes.size(); ++axis) {
      args.operands[i].stride[axis - 1] = axes[axis].stride[i] * size;
    }
  }
}

}  // namespace

Geometry launch(const Call& call, const Plan& plan, const void* kernel, void* stream) {
  const Gpu& gpu = Gpu::at(call.device);
  const KernelKind kind = kernel_for(call, plan);
  const int lanes = kind == KernelKind::kStrided ? 1 : kPacketBytes / size_of(call.dtype);
  const auto start = [&](void* args, Index blocks, int across) -> Geometry {
    const int down = plan.block / across;
    gpu.launch(kernel, {checked_grid(blocks), unsigned(across), unsigned(down)}, {args}, stream);
    const bool by_elements = kind == KernelKind::kOwnedRows
                                 ? !plan.shape.is_aligned
                                 : plan.interleaves || plan.has_short_planes;
    return {by_elements ? 1 : lanes, blocks, across, down};
  };

  const auto start_owners = [&](auto room) {
    RowArguments<kMaxSlots, decltype(room)::value> args;
    describe(args, call, plan);
    return start(&args, extent(plan.outer) / plan.width * plan.splits() * plan.tiles(),
                 plan.shape.threads);
  };
  if (kind == KernelKind::kOwnedRows) {
    return room_for_axes(plan.shape.axes) == kVectorAxes
               ? start_owners(std::integral_constant<int, kVectorAxes>())
               : start_owners(std::integral_constant<int, kStridedAxes>());
  }

  const int warps = plan.block / kWarp;
  const auto start_flat = [&](auto compute) {
    FlatArguments<kMaxSlots, typename decltype(compute)::type> args;
    describe(args, call, plan);
    return start(&args, ceil_div(plan.numel, flat_step(call) * warps), kWarp);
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
    args.packets_are_uniform = has_uniform_packets(call, lanes);
    describe_steps(args, call, plan, plan.outer[0], (args.reverses ? -1 : 1) * plan.block / across);
    return start(&args, tasks, across);
  }
  describe_steps(args, call, plan, plan.inner[0], kWarp * lanes);
  if (kind == KernelKind::kShortPlanes) return start(&args, tasks, plan.block / plan.across);
  return start(&args, ceil_div(tasks, warps), kWarp);
}

void launch_finisher(Finishing& finisher, int device, const void* kernel, void* stream) {
  const Gpu& gpu = Gpu::at(device);
  int block = kBlock;
  for (Job& job : finisher.jobs) {
    // Only a few results can each have a large block at once.
    const int most = job.results <= gpu.chip().multiprocessors / 2 ? kLargestFinishBlock : kBlock;
    const Index batches = ceil_div(job.members * finisher.partials.terms, kFinishBatch);
    job.threads = 1;
    while (job.results > 0 && job.threads < std::min<Index>(batches, most)) job.threads *= 2;
    block = std::max(block, job.threads);
  }
  unsigned blocks = 0;
  for (Job& job : finisher.jobs) {
    job.blocks = checked_grid(ceil_div(job.results, block / job.threads));
    blocks = checked_grid(Index{blocks} + job.blocks);
  }
  gpu.launch(kernel, {blocks, unsigned(block), 1}, {&finisher}, stream);
}

Geometry launch_on_chip(const OnChip& plan, const Call& first, const Finishing& finisher, int jobs,
                        const Call& second, const void* kernel, void* stream) {
  const Bands& sets = plan.sets;
  const int lanes = kPacketBytes / size_of(first.dtype);
  const OnChipArguments chip{sets.length,
                             sets.count * sets.length,
                             divisor(plan.plane),
                             unsigned(sets.repeats * plan.plane / lanes),
                             unsigned(plan.warps_of_slice),
                             unsigned(plan.warps_of_set),
                             unsigned(plan.blocks),
                             jobs,
                             jobs == 1 && finisher.jobs[1].results > 0};
  // The kernel looks up broadcast operands as the planes loop does.
  const auto described = [](const Call& call) {
    Plan planes = as_planes(call, 1);
    planes.chunk = extent(planes.inner);
    Arguments<kMaxSlots, kVectorAxes> args;
    describe(args, call, planes);
    args.writes = call.has(Role::kOutput);
    return args;
  };
  const auto of_first = described(first), of_second = described(second);
  const Grid grid{checked_grid(sets.count * plan.blocks), kWarp, plan.warps_of_block + 1u,
                  chip.blocks, unsigned(plan.shared_bytes)};
  Gpu::at(first.device).launch(kernel, grid, {&chip, &of_first, &finisher, &of_second}, stream);
  return {lanes, grid.blocks, kWarp, int(grid.block_y)};
}

Geometry launch_list(const CallList& list, size_t& begin, void* stream) {
  const Call& call = list.first;
  const Gpu& gpu = Gpu::at(call.device);
  const int param_size = size_of(compute_type(call.dtype)), warps = kPlanesBlock / kWarp;
  ListArguments args;
  args.params = list.params_each;
  args.row_words = 1 + call.slots + ceil_div(args.params * param_size, sizeof(ListWord));
  args.members =
      std::min<size_t>(list.size() - begin, std::min(kListMembers, kListWords / args.row_words));

  // A short list is spread over the whole GPU first.
  const Index* const numels = list.numels.data() + begin;
  const Index step = flat_step(call) * warps,
              total = std::accumulate(numels, numels + args.members, Index{0});
  args.rounds = std::clamp<Index>(total / (step * 32 * gpu.chip().multiprocessors), 1, kListRounds);

  unsigned blocks = 0;
  for (int i = 0; i < args.members; ++i, ++begin) {
    args.first_block[i] = blocks;
    blocks = checked_grid(blocks + ceil_div(numels[i], step * args.rounds));
    ListWord* const row = args.rows + i * args.row_words;
    row[0].numel = numels[i];
    for (int slot = 0; slot < call.slots; ++slot) row[1 + slot].data = list.data_of(begin)[slot];
    for (int k = 0; k < args.params; ++k) {
      const double wide = list.params_of(begin)[k];
      const float single = static_cast<float>(wide);
      char* const to = reinterpret_cast<char*>(row + 1 + call.slots) + k * param_size;
      param_size == 8 ? std::memcpy(to, &wide, 8) : std::memcpy(to, &single, 4);
    }
  }
  gpu.launch(call.kernel, {blocks, kWarp, unsigned(warps)}, {&args}, stream);
  return {kPacketBytes / size_of(call.dtype), blocks, kWarp, warps};
}

}  // namespace torchops::cuda
