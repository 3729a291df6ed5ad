// The outer loops, which cut a call into tasks and give those to PyTorch's threads.
#pragma once

#include "cpu/kernels.h"
#include "cpu/view.h"
#include "plan/plan.h"

namespace torchops::cpu {

// A slot with a broadcast operand or a reduced output, seen along the outer axes.
struct Broadcast {
  int slot;
  View view;
  Index split_stride;
};
using Broadcasts = c10::SmallVector<Broadcast, 6>;

// Some of a loop's positions: `repeats` pieces of `length`, which start at `begin` and are `pitch`
// apart. Each piece has whole planes, or whole blocks of rows.
struct Part {
  Index begin, length;
  Index repeats = 1, pitch = 0;
};

// A call of a program, with all that its tasks share.
struct Pass {
  // Finds the kernel, and zeroes a mask whose bytes the tasks share.
  Pass(Call& call, const Plan& plan);

  // Only a program that is slow to start can be run on less than all its positions.
  void run(const Part& part) const;

  const Kernel kernel;
  const Call& call;
  const Plan& plan;
  const Broadcasts inputs, outputs;
  bool streams;   // see Note [Streaming stores]
  bool reversed;  // see Note [Reversed passes]
};

// Adds up the partial sums of another call.
void run_sum(const Call& call, const Plan& plan);

// Runs the calls of a list from `first` on.
void run_list(const CallList& list, size_t first);

}  // namespace torchops::cpu
