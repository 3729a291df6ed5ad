#include <algorithm>
#include <string>

#include "cpu/tuning.h"
#include "plan/tables.h"

namespace torchops {
namespace {

using namespace cpu;

// Below this, setting up a stretch of memory costs as much as computing it.
constexpr Index kShortestRun = 512;
// Rows can be shorter, as those of a dense tensor share a run.
constexpr Index kShortestRow = 256;
// The same for the loop that takes many planes at once.
constexpr Index kShortestPlane = 48;
// Enough tasks for any number of threads, and few enough partial sums to add up at little cost.
constexpr Index kMostTasks = 512;
constexpr Index kFewestRows = 32;

Plan plan_sum(const Call& call) {
  Plan plan = as_strided(call);
  plan.across = plan.outer.empty() ? 1 : std::min(plan.outer[0].size, kSumWidth);
  plan.chunk = extent(plan.inner);
  return plan;
}

// Cuts `length` into runs of at most `longest`.
Index run_length(Index length, Index longest) {
  return even_chunk(length, longest, std::min(longest, kRunMultiple));
}

Plan plan_planes(const Call& call, int axes, Index longest) {
  Plan plan = as_planes(call, axes);
  if (!call.is_slow_to_start()) {
    plan.chunk = run_length(extent(plan.inner), longest);
    return plan;
  }
  const Index most = longest * (kPlanesRun / kLongestRun), length = extent(plan.inner);
  plan.chunk = length <= most ? length : run_length(length, most);
  plan.across = length <= most ? std::min(most / length, extent(plan.outer)) : 1;
  return plan;
}

// The blocks of a program that leaves partial sums for each column. Its rows are folded to whole
// vectors if that leaves several, and otherwise to just one vector.
Plan fold_blocks(const Call& call, int axis) {
  constexpr Index kRowsLeft = 8;
  const Index period = leading_extent(call, axis), rows = call.axes[axis].size;
  const Index fold = fold_for(period, kRunMultiple);
  const Index least = std::min(rows, ceil_div(kRunMultiple, period));
  return as_blocks(call, axis, rows >= fold * kRowsLeft ? fold : least);
}

// See Note [Folded rows]. Long ones are folded too, so that none ends in a partial vector, unless
// that would leave few rows or join rows that lie apart.
Plan fold_rows(const Call& call) {
  const int axes = period_axes(call);
  const Index period = leading_extent(call, axes);
  if (call.is_slow_to_start()) {
    // Blocks leave fewer partial sums if each has more rows than there are periods.
    const Index fewest = extent(call.axes) / period + 1;
    int axis = block_axis(call, std::max(fewest, kFewestRows / 2));
    if (axis || (axis = block_axis(call, fewest))) return fold_blocks(call, axis);
  } else if (const int axis = block_axis(call, kFewestRows / 2)) {
    Plan plan = as_blocks(call, axis, even_fold(call, axis, kShortestRun));
    if (plan.width >= kRunMultiple) return plan;
  }
  Index fold = fold_for(period, kRunMultiple);
  if (period < kShortestRun) {
    fold *= ceil_div(kShortestRow, period * fold);
  } else if (extent(call.axes) < period * fold * kFewestRows ||
             contiguous_axes(call) < static_cast<int>(call.axes.size())) {
    fold = 1;
  }
  return as_rows(call, axes, fold);
}

Plan plan_rows(const Call& call, Index longest) {
  Plan plan = fold_rows(call);
  const Index rows = extent(plan.inner);
  plan.across = run_length(plan.width, longest);
  const Index tiles = extent(plan.outer) / plan.width * ceil_div(plan.width, plan.across);
  const Index tasks = call.is_slow_to_start() ? kMostTasks / 4 : kMostTasks;
  const Index most =
      std::max({kFewestRows, ceil_div(kGrain, plan.across), ceil_div(rows * tiles, tasks)});
  plan.chunk = even_chunk(rows, most, 1);
  return plan;
}

// Whether planes of this length are better than rows. Rows look up a broadcast operand, and leave a
// partial sum, once for each column, so they must be many.
bool suits_planes(const Call& call, Index length) {
  if (length >= kShortestRun) return true;
  if (!call.is_slow_to_start() || length == 1) return false;
  return length >= kShortestPlane || length > 4 * extent(fold_rows(call).inner);
}

// A task's partial sums cost as much as a few of its rows, so it has more rows if there are many.
Plan plan_owned_rows(const Call& call, const Forced& forced, Index longest) {
  Plan plan = as_owned_rows(call);
  const Index rows = extent(plan.inner), all_rows = plan.numel / plan.width;
  plan.block = call.is_of_row_program() ? std::min(longest, kPiece) : longest;
  plan.across = call.is_of_row_program() ? plan.width : run_length(plan.width, longest);
  plan.buffers_all = forced.loop == Loop::kStrided;
  Index most = ceil_div(kGrain, plan.across);
  if (call.has(Role::kReduced)) {
    most = std::max({most, std::clamp<Index>(all_rows / 16, 4, 2 * kFewestRows),
                     ceil_div(all_rows, kMostTasks / 4)});
  }
  plan.chunk = even_chunk(rows, most, 1);
  return plan;
}

}  // namespace

Plan plan_cpu(const Call& call, const Forced& forced) {
  if (call.is_sum) return plan_sum(call);
  const Index longest = forced.block_size ? forced.block_size : kLongestRun;
  if (longest < 8 || longest > kLongestRun) {
    throw Unfit("on a CPU a block is 8 to " + std::to_string(kLongestRun) + " elements");
  }

  if (takes_owned_rows(call, forced)) return plan_owned_rows(call, forced, longest);

  int axes = constant_axes(call);
  bool planes = period_axes(call) == 0 || suits_planes(call, leading_extent(call, axes));
  if (forced.loop) check_fit(call, *forced.loop);
  if (forced.loop && forced.loop != Loop::kStrided) planes = forced.loop != Loop::kRows;
  // A long first axis is a plane of its own, so that no run spans a gap between rows of a view.
  if (call.axes[0].size >= kShortestRun && forced.loop != Loop::kFlat) axes = 1;
  Plan plan = planes ? plan_planes(call, axes, longest) : plan_rows(call, longest);
  plan.shares_mask_bytes = splits_mask_bytes(call, plan);

  // The strided loop is either of these with an operand that has to be gathered or scattered.
  for (int i = 0; i < call.slots; ++i) {
    if (call.operands[i].is_full() && call.axes[0].stride[i] != 1) plan.loop = Loop::kStrided;
  }
  plan.loop = forced.loop.value_or(plan.loop);
  plan.buffers_all = forced.loop == Loop::kStrided;
  return plan;
}

}  // namespace torchops
