#include "runtime/two_passes.h"

#include <ATen/Parallel.h>

namespace torchops {

TwoPasses::TwoPasses(Launch* first, at::IntArrayRef totals, Launch* second)
    : first_(first), second_(second), device_((first ? first : second)->device_) {
  if (second) second_plan_ = second->prepare({});
  if (!first) return;
  Call& call = first_->call_;
  for (int slot = 0; slot < call.slots; ++slot) {
    if (call.operands[slot].role != Role::kReduced) continue;
    call.operands[slot].data = this;  // present for the selector; its memory depends on the plan
    for (size_t i = 0; i < totals.size(); ++i) call.axes[i].stride[slot] = totals[first_->axis(i)];
  }
  call.finisher_follows = true;
  first_plan_ = first_->prepare({});
  dtype_ = compute_type(call.dtype);
}

void* TwoPasses::allocate(size_t bytes) {
  memory_ = allocator_of(device_.type()).allocate(bytes);
  return memory_.get();
}

Partials TwoPasses::divert_sums(int fields) {
  return divert_to_finisher(first_->call_, first_plan_, fields,
                            [&](size_t bytes) { return allocate(bytes); });
}

bool TwoPasses::try_on_chip(const Bands& bands, const ProgramInfo& info, Finishing& finisher,
                            int fields) {
  if (!first_ || !second_ || device_.is_cpu() || forced().loop || forced().block_size) return false;
  const Call &first = first_->call_, &second = second_->call_;
  // A band must be one set, and each plane of the first pass must add to a total of its own.
  const Index sets = finisher.jobs[0].results, totals = finisher.jobs[0].members;
  if (bands.count != sets || bands.length != totals * first.axes[0].size) return false;
  const std::optional<OnChip> plan = plan_on_chip(bands, first, second, chip_of(device_.index()));
  if (!plan) return false;

  RECORD_FUNCTION("torchops::on_chip", c10::ArrayRef<const c10::IValue>());
  // Each warp leaves one partial sum.
  const Index terms = plan->warps_of_set / totals;
  finisher.partials = {allocate(sets * totals * terms * fields * size_of(dtype_)), terms,
                       terms * fields, fields};
  // The second job is done there too if each of its results needs only one set's sums.
  const int jobs = finisher.jobs[1].results == sets && finisher.jobs[1].members == 1 ? 2 : 1;
  const Geometry geometry = run_on_chip(*plan, first, info, finisher, jobs, second);
  std::fill_n(finisher.jobs, jobs, Job{});
  report(first_->label_, "on_chip", geometry, /*sums=*/finisher.jobs[1].results > 0);
  if (second.has(Role::kOutput)) report(second_->label_, "on_chip", geometry);
  return true;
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
