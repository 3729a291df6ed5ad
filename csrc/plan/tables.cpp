#include "plan/tables.h"

#include <algorithm>
#include <climits>
#include <numeric>
#include <string>

namespace torchops {
namespace {

bool varies(const Call& call, const Axis& axis, Role role) {
  for (int i = 0; i < call.slots; ++i) {
    if (call.operands[i].role == role && axis.stride[i] != 0) return true;
  }
  return false;
}

bool broadcast_varies(const Call& call, const Axis& axis) {
  return varies(call, axis, Role::kBroadcast) || varies(call, axis, Role::kReduced);
}

}  // namespace

int constant_axes(const Call& call) {
  size_t count = 0;
  while (count < call.axes.size() && !broadcast_varies(call, call.axes[count])) ++count;
  return static_cast<int>(count);
}

bool has_uniform_packets(const Call& call, Index lanes) {
  return leading_extent(call, constant_axes(call)) % lanes == 0;
}

int period_axes(const Call& call) {
  int count = static_cast<int>(call.axes.size());
  while (count > 0 && !broadcast_varies(call, call.axes[count - 1])) --count;
  return count;
}

int contiguous_axes(const Call& call) {
  int count = static_cast<int>(call.axes.size());
  for (int i = 0; i < call.slots; ++i) {
    if (!call.operands[i].is_full()) continue;
    Index expected = call.axes[0].stride[i];
    if (expected > 1) return 0;
    int axis = 0;
    while (axis < count && call.axes[axis].stride[i] == expected) {
      expected *= call.axes[axis++].size;
    }
    count = axis;
  }
  return count;
}

Index leading_extent(const Call& call, int count) {
  Index product = 1;
  for (int i = 0; i < count; ++i) product *= call.axes[i].size;
  return product;
}

void check_fit(const Call& call, Loop loop) {
  if (loop == Loop::kStrided) return;
  for (int i = 0; i < call.slots; ++i) {
    if (!call.operands[i].is_full() || call.axes[0].stride[i] <= 1) continue;
    throw Unfit("an operand has a stride of " + std::to_string(call.axes[0].stride[i]) +
                " along the fastest axis");
  }
  if (loop == Loop::kFlat && period_axes(call) > 0) throw Unfit("a broadcast operand varies");
  if (loop == Loop::kPlanes && constant_axes(call) == 0) {
    throw Unfit("a broadcast operand varies along the fastest axis");
  }
}

Plan as_planes(const Call& call, int axes) {
  Plan plan;
  plan.inner.assign(call.axes.begin(), call.axes.begin() + axes);
  plan.outer.assign(call.axes.begin() + axes, call.axes.end());
  plan.loop = plan.outer.empty() ? Loop::kFlat : Loop::kPlanes;
  plan.numel = extent(call.axes);
  return plan;
}

Plan as_rows(const Call& call, int axes, Index fold) {
  Plan plan;
  plan.loop = Loop::kRows;
  plan.outer_is_fastest = true;
  plan.numel = extent(call.axes);
  plan.outer.assign(call.axes.begin(), call.axes.begin() + axes);

  Axis rows = axes < static_cast<int>(call.axes.size()) ? call.axes[axes] : Axis{};
  rows.size = plan.numel / extent(plan.outer);
  fold = std::min(fold, rows.size);
  if (fold > 1 || plan.outer.empty()) {
    plan.outer.push_back({fold, rows.stride});
    rows.size = ceil_div(rows.size, fold);
    for (Index& stride : rows.stride) stride *= fold;
  }
  plan.inner = {rows};
  plan.width = extent(plan.outer);
  return plan;
}

int block_axis(const Call& call, Index fewest) {
  for (int i = 1; i < period_axes(call); ++i) {
    if (call.axes[i].size >= fewest && !broadcast_varies(call, call.axes[i])) return i;
  }
  return 0;
}

Index even_fold(const Call& call, int axis, Index width) {
  constexpr Index kRowsLeft = 8;
  const Index rows = call.axes[axis].size;
  Index fold = std::min(ceil_div(rows, kRowsLeft), ceil_div(width, leading_extent(call, axis)));
  while (rows % fold != 0) --fold;
  return fold;
}

Plan as_blocks(const Call& call, int axis, Index fold) {
  Plan plan = as_rows(call, axis, fold);
  plan.inner[0].size = ceil_div(call.axes[axis].size, fold);
  plan.outer.insert(plan.outer.end(), call.axes.begin() + axis + 1, call.axes.end());
  return plan;
}

Index fold_for(Index period, Index multiple) { return multiple / std::gcd(period, multiple); }

Plan as_strided(const Call& call) {
  Plan plan;
  plan.loop = Loop::kStrided;
  plan.numel = extent(call.axes);
  plan.outer_is_fastest = varies(call, call.axes[0], Role::kReduced);
  for (const Axis& axis : call.axes) {
    (varies(call, axis, Role::kReduced) ? plan.outer : plan.inner).push_back(axis);
  }
  return plan;
}

bool takes_owned_rows(const Call& call, const Forced& forced) {
  const bool may_own = !call.has_mask() && !call.is_slow_to_start();
  if (forced.loop == Loop::kOwnedRows && !may_own) throw Unfit("it has a mask, or two passes");
  if (call.is_of_row_program()) {
    if (!forced.loop || forced.loop == Loop::kOwnedRows || forced.loop == Loop::kStrided)
      return true;
    throw Unfit("each of its rows needs an owner");
  }
  if (forced.loop) return forced.loop == Loop::kOwnedRows;

  constexpr Index kEnoughRows = 16, kFewestRows = 4;
  if (!may_own || call.axes.size() < 2 || call.axes[1].size < kFewestRows) return false;
  bool has_per_column = false, has_per_row = false;
  for (int i = 0; i < call.slots; ++i) {
    if (!call.operands[i].is_broadcast()) continue;
    const bool across = call.axes[0].stride[i] != 0, down = call.axes[1].stride[i] != 0;
    if (across && down) return false;
    has_per_column |= across;
    has_per_row |= down;
  }
  return has_per_column && has_per_row && call.axes.size() <= 4 &&
         extent(call.axes) / call.axes[0].size <= INT_MAX && contiguous_axes(call) > 0 &&
         extent(call.axes) < kEnoughRows * leading_extent(call, period_axes(call)) &&
         block_axis(call, kEnoughRows) == 0;
}

Plan as_owned_rows(const Call& call) {
  Plan plan;
  plan.loop = Loop::kOwnedRows;
  plan.outer_is_fastest = true;
  plan.numel = extent(call.axes);
  plan.width = call.axes[0].size;
  plan.outer = {call.axes[0]};
  c10::SmallVector<int, 4> of_columns;
  for (int i = 0; i < call.slots; ++i) {
    const Role role = call.operands[i].role;
    if (role != Role::kReduced && (role != Role::kBroadcast || call.is_of_row_program())) continue;
    if (call.is_of_row_program() || call.axes[0].stride[i] != 0) {
      of_columns.push_back(i);
    } else {
      plan.shape.per_row |= uint64_t{1} << i;
    }
  }
  std::for_each(call.axes.begin() + 1, call.axes.end(), [&](const Axis& axis) {
    const auto varies = [&](int slot) { return axis.stride[slot] != 0; };
    (std::any_of(of_columns.begin(), of_columns.end(), varies) ? plan.outer : plan.inner)
        .push_back(axis);
  });
  return plan;
}

Index even_chunk(Index length, Index most, Index multiple) {
  return round_up(ceil_div(length, ceil_div(length, most)), multiple);
}

bool splits_mask_bytes(const Call& call, const Plan& plan) {
  const auto splits = [&](Index stretch) { return stretch % 8 != 0 && stretch < plan.numel; };
  if (!call.has(Role::kMaskOut)) return false;
  if (!plan.outer_is_fastest) return splits(extent(plan.inner));
  return splits(plan.width) || splits(plan.block_length());
}

}  // namespace torchops
