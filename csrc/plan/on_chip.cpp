#include "plan/on_chip.h"

#include <algorithm>

#include "cuda/tuning.h"
#include "plan/tables.h"

namespace torchops {
namespace {

using namespace cuda;

// The packets of each input that a thread should take. More would leave a multiprocessor fewer
// blocks, which hide each other's waits.
constexpr Index wanted_steps(Index inputs) { return inputs == 1 ? 12 : 8; }
// A multiprocessor's warps: those over which a small call is spread, and about as many as start at
// once.
constexpr Index kSpread = 16, kWave = 24;
// A block waits for some microseconds between its passes. Where blocks run one after another, that
// pays only if each has this many warps, of this many steps.
constexpr Index kFewestWarps = 3, kFewestSteps = 6;

// Whether a pass is over dense tensors, with no mask, in planes that each lie within a set.
bool has_dense_planes(const Call& call, const Bands& sets) {
  const int rank = static_cast<int>(call.axes.size());
  if (rank > kVectorAxes || contiguous_axes(call) < rank || call.has_mask()) return false;
  return constant_axes(call) > 0 && sets.length % call.axes[0].size == 0;
}

// The number of full-size inputs if both passes read the same ones, in the call's dtype; or else 0.
int common_inputs(const Call& first, const Call& second) {
  int inputs = 0;
  for (int i = 0; i < kMaxSlots; ++i) {
    const Operand &one = first.operands[i], &other = second.operands[i];
    if (one.role != Role::kInput && other.role != Role::kInput) continue;
    if (one.role != other.role || one.data != other.data || first.axes[0].stride[i] != 1) return 0;
    if (one.dtype != first.dtype || one.dtype != second.dtype) return 0;
    ++inputs;
  }
  return inputs;
}

}  // namespace

std::optional<OnChip> plan_on_chip(const Bands& sets, const Call& first, const Call& second,
                                   const Chip& chip) {
  if (!has_dense_planes(first, sets) || !has_dense_planes(second, sets)) return {};
  const Index inputs = common_inputs(first, second), lanes = kPacketBytes / size_of(first.dtype);
  const Index plane = std::min(first.axes[0].size, second.axes[0].size);
  if (inputs == 0 || first.has(Role::kOutput) || plane % lanes != 0) return {};

  const Index slices = sets.length / plane;
  const Index loads = ceil_div(sets.repeats * plane, kWarp * lanes);  // of a slice, by whole warps
  const Index spread = ceil_div(sets.count * slices * loads, chip.multiprocessors * kSpread);
  const Index wanted = std::min(wanted_steps(inputs), Index{chain_length(lanes)});
  const Index of_slice =
      std::min(ceil_div(loads, std::min(spread, wanted)), chip.largest_cluster * kWarps / slices);
  if (of_slice == 0) return {};
  const Index steps = ceil_div(loads, of_slice), of_set = slices * of_slice;
  const Index blocks = ceil_div(of_set, kWarps), of_block = ceil_div(of_set, blocks);
  const Index bytes = of_block * steps * inputs * kWarp * kPacketBytes;
  if (steps > chain_length(lanes) || bytes > chip.shared_bytes) return {};

  // A call of about one wave gains from the single launch. A larger one gains from the
  // fewer reads, unless a smooth function keeps the multiprocessors busy.
  const bool has_one_wave = sets.count * of_set <= chip.multiprocessors * kWave && steps <= wanted;
  const bool pays =
      of_block >= kFewestWarps && steps >= kFewestSteps && !second.program->approximates;
  if (!has_one_wave && !pays) return {};
  return OnChip{sets, plane, int(of_slice), int(of_set), int(blocks), int(of_block), int(bytes)};
}

}  // namespace torchops
