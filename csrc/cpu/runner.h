// Feeds the inner loop, which takes only whole vectors of one dtype, from operands of any layout.
#pragma once

#include <memory>

#include "cpu/run.h"
#include "cpu/view.h"
#include "plan/plan.h"

namespace torchops::cpu {

// One thread's state for one call.
class Runner {
 public:
  Runner(const Call& call, const Plan& plan, Run run, Index room);

  // The buffer of a side operand or a reduced output: `room` elements of the compute type.
  template <class C>
  C* side(int slot) const {
    return static_cast<C*>(buffer(slot));
  }

  // Runs the program on `count` elements from `position`, at most `room`. Operands that are
  // not contiguous, or of another dtype, pass through buffers that stay in the cache. So does a
  // last partial vector, which thus takes the same instructions as every other.
  void operator()(Index position, Index count, Index wrap) const;

 private:
  void* buffer(int slot) const { return start_ + slot * slot_bytes_; }
  void run_whole(Index position, Index count, Index wrap) const;
  void run_tail(Index position, Index count, Index side_position) const;
  void write_back(int slot, Index position, Index count, void* from) const;

  const Call& call_;
  const Run run_;
  const bool shares_mask_bytes_, buffers_all_;
  const Index slot_bytes_;
  const std::unique_ptr<char[]> memory_;
  char* const start_;
  View views_[kMaxSlots];
};

}  // namespace torchops::cpu
