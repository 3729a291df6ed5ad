// Feeds the inner loop, which takes only whole vectors of one dtype, from operands of any layout.
#pragma once

#include "cpu/kernels.h"
#include "cpu/view.h"
#include "plan/plan.h"

namespace torchops::cpu {

// See Note [Streaming stores].
bool is_worth_streaming(const Call& call, const Plan& plan);

// One thread's state for one call.
class Runner {
 public:
  Runner(const Call& call, const Plan& plan, Kernel kernel, Index room, bool streams);
  ~Runner() {
    if (streams_) finish_streaming();
  }

  // The buffer of a broadcast operand or a reduced output: `room` elements of the compute type.
  template <class C>
  C* values(int slot) const {
    return static_cast<C*>(buffer(slot));
  }

  // Reads `count` elements of a broadcast operand, from `position` of `view`, into its buffer.
  void load(int slot, const View& view, Index position, Index count) const {
    view.gather(position, count, buffer(slot), held_[slot]);
  }
  // Reads one element, and repeats it kRunMultiple times.
  void load_constant(int slot, const View& view, Index position) const;

  // Whether a run from here uses every full-size operand, and any mask, where it lies.
  bool is_direct_from(Index position) const {
    return is_direct_ && (position % 8 == 0 || !has_mask_);
  }

  // Runs the program on `count` elements from `position`. Operands that are not contiguous, or of
  // another dtype, pass through buffers that stay in the cache. So does a last partial vector,
  // which thus takes the same instructions as every other. `count` may exceed `room` only if
  // is_direct_from(position).
  void operator()(Index position, Index count, Ring ring) const;
  // The same with the loop for short planes. `room` must cover their span, and kRunMultiple more.
  void operator()(Index position, Planes planes) const;

 private:
  void* buffer(int slot) const { return start_ + slot * slot_bytes_; }
  // Of a direct operand, or a mask, at `position`; a broadcast operand's buffer; null if it is
  // absent.
  void* address(int slot, Index position) const {
    return origins_[slot] + (position * bits_[slot] >> 3);
  }
  void run_direct(Index position, Index count, Ring ring) const;
  void run_buffered(Index position, Index count, Ring ring) const;
  void run_tail(Index position, Index count, Index turn, bool is_constant) const;
  // `first` is the first plane's place in the buffers of broadcast operands and reduced outputs.
  void run_planes(Index position, Index first, Planes planes, bool writes_directly) const;
  void write_back(int slot, Index position, Index count, void* from) const;

  const Call& call_;
  const Kernel kernel_;
  const bool shares_mask_bytes_, buffers_all_, has_mask_, streams_;
  const Index numel_, slot_bytes_;
  char* const start_;
  bool is_direct_;
  // Each slot's address at position 0, and the bits by which an element moves it.
  char* origins_[kMaxSlots];
  int bits_[kMaxSlots];
  DType held_[kMaxSlots];  // the dtype in which the inner loop takes each slot
  c10::SmallVector<View, 12> views_;
};

}  // namespace torchops::cpu
