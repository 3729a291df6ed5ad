#include <algorithm>
#include <climits>
#include <cstdint>
#include <optional>
#include <string>

#include "cuda/tuning.h"
#include "plan/tables.h"

namespace torchops {
namespace {

using namespace cuda;

// With fewer rows than this, fetching a broadcast operand and writing a partial sum for every
// column costs as much as the rows themselves.
constexpr Index kFewRows = 16;
// Partial sums up to this many are still in the L2 cache when they are added up.
constexpr Index kCachedTerms = Index{1} << 22;

// Whether the call is for cuda/interleaved.cuh: some row of a full-size operand starts inside a
// packet, and nothing ties an element to a thread. With no sum, a plan may depend on addresses.
bool has_unaligned_rows(const Call& call, Index lanes) {
  if (call.axes.size() < 2 || call.axes.size() > kVectorAxes) return false;
  if (call.has_broadcast() || call.has_mask()) return false;
  bool unaligned = false;
  for (int i = 0; i < call.slots; ++i) {
    const Operand& operand = call.operands[i];
    if (!operand.is_full()) continue;
    if (call.axes[0].stride[i] != 1) return false;
    unaligned |= reinterpret_cast<uintptr_t>(operand.data) / size_of(operand.dtype) % lanes != 0;
    for (size_t axis = 1; axis < call.axes.size(); ++axis) {
      unaligned |= call.axes[axis].stride[i] % lanes != 0;
    }
  }
  return unaligned;
}

// Whether a call is a large formula's, over rows of whole packets. If those are short and have gaps
// between them, as in the windows of a channels_last pool, only owned rows can load them as
// packets. That kernel is compiled for its width, so a built-in op, which need not wait, does
// without.
bool has_rows_of_packets(const Call& call) {
  constexpr Index kFewestElements = Index{1} << 19;
  const Index lanes = kPacketBytes / size_of(call.dtype), numel = extent(call.axes);
  if (call.program || call.has_broadcast() || call.has_mask() || call.axes.size() > 4) return false;
  if (numel < kFewestElements || numel > INT_MAX || call.axes[0].size % lanes != 0) return false;
  for (int i = 0; i < call.slots; ++i) {
    const Operand& operand = call.operands[i];
    if (!operand.is_full()) continue;
    if (operand.dtype != call.dtype || call.axes[0].stride[i] != 1) return false;
  }
  return !has_unaligned_rows(call, lanes);
}

class Selector {
 public:
  Selector(const Call& call, int block, int multiprocessors)
      : call_(call),
        block_(block),
        warps_(block / kWarp),
        multiprocessors_(multiprocessors),
        rank_(static_cast<int>(call.axes.size())),
        lanes_(kPacketBytes / size_of(call.dtype)),
        warp_width_(kWarp * lanes_),
        reduces_(call.has(Role::kReduced)) {}

  Plan select() const {
    const int contiguous = contiguous_axes(call_);
    if (contiguous == 0 || call_.is_sum) return strided();
    if (call_.axes[0].size >= warp_width_ / 4 && has_unaligned_rows(call_, lanes_)) {
      Plan plan = planes();
      plan.interleaves = true;
      return plan;
    }

    const Index plane = constant_axes(call_) > 0 && rank_ <= kVectorAxes ? call_.axes[0].size : 0;
    if (plane == extent(call_.axes)) return planes();
    // A plane that starts inside a packet costs its warp two slow steps, so it must be longer.
    if (plane >= (plane % 8 == 0 ? 4 : 32) * warp_width_) return planes();

    std::optional<Plan> by_rows = rows(contiguous, warp_width_ / 4);
    if (by_rows && extent(by_rows->inner) >= kFewRows) return *std::move(by_rows);
    if (call_.is_slow_to_start() && plane > 1 && plane <= kShortPlane) return short_planes();
    if (plane >= warp_width_ / 2) return planes();
    return by_rows ? *std::move(by_rows) : strided();
  }

  Plan insist(Loop loop) const {
    if (loop == Loop::kStrided) return strided();
    check_fit(call_, loop);
    std::optional<Plan> plan;
    if (loop == Loop::kRows) {
      plan = rows(contiguous_axes(call_), 1);
    } else if (rank_ <= (loop == Loop::kFlat ? 1 : kVectorAxes)) {
      plan = planes();
    }
    if (!plan) throw Unfit(std::to_string(rank_) + " of its axes cannot be merged");
    plan->loop = loop;
    return *std::move(plan);
  }

 private:
  // How many packets a thread should take. Without a sum, few, for small blocks that drain evenly.
  // With one, many, for few partial sums, up to a chain.
  // Either way a small call is spread over the whole GPU first.
  Index steps(Index unreduced) const {
    const Index spread =
        ceil_div(extent(call_.axes), Index{4} * multiprocessors_ * block_ * lanes_);
    if (call_.is_slow_to_start()) unreduced *= 2;
    return std::min(spread, reduces_ ? most_steps() : unreduced);
  }
  Index most_steps() const { return chain_length(lanes_); }

  // Cuts up the rows of a program that is slow to start, for the shortest time. Each wave of blocks
  // takes as long as its steps and one start, so there is usually one wave.
  void make_tasks_long(Plan& plan, Index down) const {
    constexpr Index kStart = 24;  // in steps
    const Index rows = extent(plan.inner), wave = kLongBlocks * multiprocessors_ * kBlock / block_;
    const Index tiles = ceil_div(extent(plan.outer), plan.across);
    const Index fewest = ceil_div(tiles * ceil_div(rows, down * most_steps() * kMostChains), wave);
    Index shortest = LLONG_MAX;
    for (Index waves = fewest; waves < fewest + 4; ++waves) {
      const Index steps = ceil_div(rows, waves * wave / tiles * down);
      if (const Index time = waves * (steps + kStart); time < shortest) {
        shortest = time;
        plan.chunk = steps * down;
      }
    }
  }

  Plan planes() const {
    Plan plan = as_planes(call_, 1);
    const Index most = steps(plan.outer.empty() ? 4 : 8) * warp_width_;
    plan.chunk = even_chunk(extent(plan.inner), most, warp_width_);
    plan.shares_mask_bytes = splits_mask_bytes(call_, plan);
    return plan;
  }

  // A block takes `across` whole planes.
  Plan short_planes() const {
    Plan plan = as_planes(call_, 1);
    plan.has_short_planes = true;
    plan.chunk = extent(plan.inner);
    plan.across = block_ / ceil_pow2(ceil_div(plan.chunk, kShortLanes));
    plan.shares_mask_bytes = call_.has(Role::kMaskOut);
    return plan;
  }

  // See Note [Folded rows]. Whole warps are best and whole cache lines next, while that leaves many
  // rows to share each partial sum. Whole bytes of a mask, and so whole packets, are a must.
  Index fold(Index period) const {
    const Index periods = extent(call_.axes) / period;
    for (const Index multiple : {warp_width_, 8 * lanes_}) {
      const Index fold = fold_for(period, multiple);
      if (periods / fold >= warps_ * most_steps()) return fold;
    }
    return fold_for(period, 8);
  }

  // See Note [Blocks of rows]. No packet, and no byte of a mask, may lie in two blocks.
  std::optional<Plan> blocks(int contiguous) const {
    const int axis = block_axis(call_, kFewRows);
    if (axis == 0 || axis > contiguous) return std::nullopt;
    Plan plan = as_blocks(call_, axis, even_fold(call_, axis, axis < contiguous ? warp_width_ : 1));
    if (plan.width % 8 != 0 || plan.width < warp_width_ / 4) return std::nullopt;
    return plan;
  }

  // A view with a gap after each row cannot be folded, and needs rows of at least `narrowest`.
  std::optional<Plan> rows(int contiguous, Index narrowest) const {
    Plan plan;
    if (std::optional<Plan> by_blocks = blocks(contiguous)) {
      plan = *std::move(by_blocks);
    } else if (contiguous == rank_) {
      const int axes = period_axes(call_);
      plan = as_rows(call_, axes, fold(leading_extent(call_, axes)));
    } else if (contiguous == rank_ - 1 && period_axes(call_) <= contiguous &&
               leading_extent(call_, contiguous) >= narrowest) {
      plan = as_rows(call_, contiguous, 1);
    } else {
      return std::nullopt;
    }
    if (plan.outer.size() >= kVectorAxes) return std::nullopt;

    // A block's warps lie one under another, or side by side when the rows are few.
    const Index rows = extent(plan.inner);
    const Index down = std::min(warps_, ceil_pow2(ceil_div(rows, 4)));
    for (int i = 0; i < call_.slots; ++i) {
      // The kernel's steps are 32-bit.
      const int size = std::max(size_of(call_.dtype), size_of(call_.operands[i].dtype));
      if (plan.inner[0].stride[i] * down * size > INT_MAX) return std::nullopt;
    }
    plan.across = warps_ / down * warp_width_;
    // One split saves the launch that adds up the partial sums.
    const bool one_split = reduces_ && rows <= down * most_steps();
    plan.chunk = one_split ? rows : even_chunk(rows, down * steps(4), down);
    if (call_.is_slow_to_start()) make_tasks_long(plan, down);
    plan.shares_mask_bytes = splits_mask_bytes(call_, plan);
    return plan;
  }

  // A block is `across` threads along the outer axes, by the rest along the inner ones.
  Plan strided() const {
    Plan plan = as_strided(call_);
    if (!reduces_) {
      plan.chunk = block_ * kStridedLanes * 2;
      return plan;
    }
    const Index outer = extent(plan.outer), inner = extent(plan.inner);
    Index along = std::min(block_, ceil_pow2(ceil_div(inner, kStridedLanes)));
    if (plan.outer_is_fastest) {
      // Neighbouring threads should read neighbours, unless the cache forgives it and the GPU
      // would otherwise stand idle.
      Index across = std::min<Index>(kWarp, ceil_pow2(outer));
      while (across > 1 && plan.numel <= kCachedTerms && outer / across < multiprocessors_) {
        across /= 2;
      }
      along = std::min(along, block_ / across);
    }
    plan.across = block_ / along;
    // A few more steps are quicker than the launch that would add up several splits.
    const Index spread = ceil_div(plan.numel, Index{4} * multiprocessors_ * block_);
    const Index steps = inner <= 16 * along ? 16 : std::clamp<Index>(spread, kStridedLanes, 64);
    plan.chunk = even_chunk(inner, along * steps, along);
    return plan;
  }

  const Call& call_;
  const Index block_, warps_;
  const int multiprocessors_;
  const int rank_;
  const Index lanes_;       // elements in a packet
  const Index warp_width_;  // elements in a warp's packets
  const bool reduces_;
};

}  // namespace

Plan plan_cuda(const Call& call, const Forced& forced, int multiprocessors) {
  const int block = forced.block_size ? forced.block_size : kBlock;
  if (block < kWarp || block > kBlock) {
    throw Unfit("on CUDA a block is " + std::to_string(kWarp) + " to " + std::to_string(kBlock) +
                " threads");
  }
  if (takes_owned_rows(call, forced)) return plan_owned_rows_on_gpu(call, forced, multiprocessors);
  const Selector selector(call, block, multiprocessors);
  Plan plan = forced.loop ? selector.insist(*forced.loop) : selector.select();
  if (!forced.loop && plan.loop == Loop::kStrided && has_rows_of_packets(call)) {
    return plan_owned_rows_on_gpu(call, forced, multiprocessors);
  }
  const bool by_warps =
      !plan.has_short_planes && (plan.loop == Loop::kFlat || plan.loop == Loop::kPlanes);
  plan.block = by_warps && !forced.block_size ? kPlanesBlock : block;
  return plan;
}

}  // namespace torchops
