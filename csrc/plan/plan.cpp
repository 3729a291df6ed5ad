#include "plan/plan.h"

#include <algorithm>
#include <utility>

namespace torchops {

void collapse(Call& call) {
  Axes& axes = call.axes;
  const size_t fixed = call.is_of_row_program();
  size_t count = 0;
  for (const Axis& axis : axes) {
    if (axis.size == 1 && count >= fixed) continue;
    bool merges = count > fixed;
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

// Calls body(axis) for each axis along which a reduced output has partial sums, and returns how
// many it has at each place. That is one for each split or, if it is summed along a row, each tile.
template <class APlan, class Body>
static Index for_axes_of_sums(APlan& plan, int slot, const Body& body) {
  const bool is_per_row = plan.shape.per_row >> slot & 1;
  if (is_per_row) std::for_each(plan.inner.begin(), plan.inner.end(), body);
  std::for_each(plan.outer.begin() + is_per_row, plan.outer.end(), body);
  return is_per_row ? plan.tiles() : plan.splits();
}

bool sums_are_final(const Plan& plan, int slot) {
  bool varies = true;
  const auto look = [&](const Axis& axis) { varies &= axis.stride[slot] != 0; };
  return for_axes_of_sums(plan, slot, look) == 1 && varies;
}

void divert_sums(Call& call, Plan& plan, int slot, c10::function_ref<void*(size_t)> allocate,
                 Call& sum) {
  Operand& output = call.operands[slot];
  sum.program = &kProgramInfo<Sum>;
  sum.is_sum = true;
  sum.dtype = compute_type(call.dtype);
  sum.device = call.device;
  sum.slots = Sum::kSlots;
  sum.operands[Sum::kTotal] = {output.data, output.dtype, Role::kReduced};

  Index dense = 1;
  const Index terms = for_axes_of_sums(plan, slot, [&](Axis& axis) {
    sum.axes.push_back({axis.size, {dense, axis.stride[slot]}});
    axis.stride[slot] = dense;
    dense *= axis.size;
  });
  sum.axes.push_back({terms, {dense, 0}});
  void* const scratch = allocate(dense * terms * size_of(sum.dtype));
  sum.operands[Sum::kTerms] = {scratch, sum.dtype, Role::kInput};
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
