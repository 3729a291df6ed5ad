#include "runtime/two_passes.h"

#include <ATen/Parallel.h>

namespace torchops {

TwoPasses::TwoPasses(Launch* first, at::IntArrayRef totals, Launch* second)
    : first_(first), second_(second), device_((first ? first : second)->device_) {
  if (second) second_plan_ = second->prepare({});
  if (first) plan_first(totals);
}

void TwoPasses::plan_first(at::IntArrayRef totals) {
  Call& call = first_->call_;
  int fields = call.program->has_origin ? 2 : 0;
  for (int slot = 0; slot < call.slots; ++slot) {
    if (call.operands[slot].role != Role::kReduced) continue;
    ++fields;
    call.operands[slot].data = this;  // present for the selector; its memory depends on the plan
    for (size_t i = 0; i < totals.size(); ++i) call.axes[i].stride[slot] = totals[first_->axis(i)];
  }
  call.finisher_follows = true;
  first_plan_ = first_->prepare({});
  dtype_ = compute_type(call.dtype);

  const c10::OptionalDeviceGuard guard(to_guard(device_));
  partials_ = divert_to_finisher(call, first_plan_, fields, [&](size_t bytes) {
    memory_ = allocator_of(device_.type()).allocate(bytes);
    return memory_.get();
  });
}

Index TwoPasses::bands_at_once(const Bands& bands) const {
  if (!first_ || !second_ || !device_.is_cpu()) return 0;
  return torchops::bands_at_once(bands, first_plan_, second_plan_, second_->call_.dtype,
                                 at::get_num_threads());
}

void TwoPasses::run_by_bands(const Bands& bands, Index at_once, FinishBands finish) {
  RECORD_FUNCTION("torchops::bands", c10::ArrayRef<const c10::IValue>());
  const auto [of_first, of_second] = first_->backend_.launch_by_bands(
      first_->call_, first_plan_, second_->call_, second_plan_, bands, at_once, finish);
  report(first_->label_, kLoopNames[int(first_plan_.loop)], of_first, /*sums=*/1);
  report(second_->label_, kLoopNames[int(second_plan_.loop)], of_second);
}

}  // namespace torchops
