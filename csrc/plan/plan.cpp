#include "plan/plan.h"

namespace torchops {

void collapse(Call& call) {
  Axes& axes = call.axes;
  size_t count = 0;
  for (const Axis& axis : axes) {
    if (axis.size == 1) continue;
    bool merges = count > 0;
    for (int i = 0; merges && i < call.slots; ++i) {
      merges = axis.stride[i] == axes[count - 1].stride[i] * axes[count - 1].size;
    }
    if (merges) {
      axes[count - 1].size *= axis.size;
    } else {
      if (&axis != &axes[count]) axes[count] = axis;
      ++count;
    }
  }
  axes.resize(count);
  if (axes.empty()) {
    Axis only{1, {}};
    for (int i = 0; i < call.slots; ++i) {
      only.stride[i] = call.operands[i].data && !call.operands[i].is_broadcast();
    }
    axes.push_back(only);
  }
}

bool sums_are_final(const Plan& plan, int slot) {
  for (const Axis& axis : plan.outer) {
    if (axis.stride[slot] == 0) return false;
  }
  return plan.splits() == 1;
}

void divert_sums(Call& call, Plan& plan, int slot, void* scratch, Call& sum) {
  Operand& output = call.operands[slot];
  sum.program = &kProgramInfo<Sum>;
  sum.is_sum = true;
  sum.dtype = compute_type(call.dtype);
  sum.device = call.device;
  sum.slots = Sum::kSlots;
  sum.operands[Sum::kTerms] = {scratch, sum.dtype, Role::kInput};
  sum.operands[Sum::kTotal] = {output.data, output.dtype, Role::kReduced};

  Index dense = 1;
  for (Axis& axis : plan.outer) {
    sum.axes.push_back({axis.size, {dense, axis.stride[slot]}});
    axis.stride[slot] = dense;
    dense *= axis.size;
  }
  sum.axes.push_back({plan.splits(), {dense, 0}});
  output = {scratch, sum.dtype, Role::kReduced, dense};
}

}  // namespace torchops
