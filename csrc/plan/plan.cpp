#include "plan/plan.h"

#include <utility>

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

Partials divert_to_finisher(Call& call, Plan& plan, int fields,
                            c10::function_ref<void*(size_t)> allocate) {
  c10::SmallVector<int, 2> slots;
  for (int i = 0; i < call.slots; ++i) {
    if (call.operands[i].role == Role::kReduced) slots.push_back(i);
  }
  Index totals = 1, terms = plan.splits();
  for (const Axis& axis : plan.outer) (axis.stride[slots[0]] ? totals : terms) *= axis.size;

  // What neighbouring threads write should be adjacent.
  const bool totals_are_fastest = !plan.outer.empty() && plan.outer[0].stride[slots[0]] != 0;
  const DType dtype = compute_type(call.dtype);
  const Partials partials{allocate(totals * terms * fields * size_of(dtype)), terms,
                          totals_are_fastest ? fields : fields * terms,
                          totals_are_fastest ? fields * totals : fields};
  for (size_t field = 0; field < slots.size(); ++field) {
    Index next_term = partials.term_stride;
    for (Axis& axis : plan.outer) {
      Index& stride = axis.stride[slots[field]];
      stride =
          stride ? stride * partials.total_stride : std::exchange(next_term, next_term * axis.size);
    }
    char* const data = static_cast<char*>(partials.data) + field * size_of(dtype);
    call.operands[slots[field]] = {data, dtype, Role::kReduced, next_term};
  }
  return partials;
}

}  // namespace torchops
