// Two passes over the same elements, with a finisher between them: see csrc/finisher.h.
#pragma once

#include <ATen/record_function.h>
#include <c10/core/DeviceGuard.h>

#include "cpu/finish.h"
#include "runtime/allocation.h"
#include "runtime/cuda_backend.h"
#include "runtime/launch.h"

namespace torchops {

// A tensor of one axis, as a finisher reads it. It may be undefined.
inline AnyVector vector_to_read(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {const_cast<void*>(tensor.const_data_ptr()), dtype_of(tensor.scalar_type()),
          tensor.stride(-1)};
}

// The same for one that it writes.
inline AnyVector vector_to_write(const Tensor& tensor) {
  if (tensor.defined()) tensor.mutable_data_ptr();  // which gives a lazy clone memory of its own
  return vector_to_read(tensor);
}

class TwoPasses {
 public:
  // Plans both, so that nothing has been written if one is refused. One of them may be null, and
  // their programs must be slow to start. The first leaves the partial sums of all its reduced
  // outputs; `totals` has a stride for each axis of its loop, and numbers their totals. A second
  // pass that has no output is not run.
  TwoPasses(Launch* first, at::IntArrayRef totals, Launch* second);

  template <class Finisher>
  void run(Finisher finisher, const Bands& bands) {
    static const ProgramInfo info{typeid(Finisher), Finisher::header, nullptr, 0, nullptr};
    const c10::OptionalDeviceGuard guard(to_guard(device_));
    const auto finish_the_rest = [&] {
      if (finisher.jobs[0].results + finisher.jobs[1].results == 0) return;
      RECORD_FUNCTION("torchops::finish", c10::ArrayRef<const c10::IValue>());
      device_.is_cpu() ? cpu::finish(finisher, dtype_)
                       : finish_on_gpu(info, finisher, dtype_, device_.index());
    };
    if (try_on_chip(bands, info, finisher, Finisher::kFields)) return finish_the_rest();

    if (second_ && !second_->call_.has(Role::kOutput)) {
      second_ = nullptr;
      finisher.jobs[0] = {};  // whose results only that pass reads
    }
    if (first_) finisher.partials = divert_sums(Finisher::kFields);
    finisher.loop_follows = second_ != nullptr;
    if (const Index at_once = bands_at_once(bands)) {
      const Index sets = finisher.jobs[0].results / bands.count;  // of a band
      run_by_bands(bands, at_once, [&](Index begin, Index end) {
        cpu::finish_results(finisher, dtype_, /*job=*/0, begin * sets, end * sets);
      });
      // Only the second job is left, whose results span the bands.
      finisher.jobs[0] = {};
      return finish_the_rest();
    }
    if (first_) first_->start(first_plan_);
    finish_the_rest();
    if (second_) second_->start(second_plan_);
  }

 private:
  // Memory for partial sums, which lasts as long as this object.
  void* allocate(size_t bytes);
  Partials divert_sums(int fields);
  // Runs both passes in one launch if it can, and takes the jobs that this did out of `finisher`.
  bool try_on_chip(const Bands& bands, const ProgramInfo& info, Finishing& finisher, int fields);
  Index bands_at_once(const Bands& bands) const;
  void run_by_bands(const Bands& bands, Index at_once, FinishBands finish);

  Launch *first_, *second_;
  const c10::Device device_;
  Plan first_plan_, second_plan_;
  // The partial sums. There are none without a first pass.
  c10::DataPtr memory_;
  DType dtype_ = DType::kFloat32;
};

}  // namespace torchops
