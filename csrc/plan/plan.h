// The selector: which loop runs a call, and how the work is cut up.
#pragma once

#include "plan/call.h"

namespace torchops {

enum class Loop { kFlat, kRows, kPlanes, kStrided };

// Every loop sees a call as a table of held x walked elements. A task holds a few positions of the
// first kind, with their side operands and running sums, while it walks one chunk of the second.
//
//   loop      held                          walked
//   flat      nothing                       everything
//   rows      the columns                   the rows
//   planes    the planes                    the elements of one plane
//   strided   the axes that a sum keeps     the other axes
//
// So each chunk, or split, leaves one partial sum per held position. A plan depends on shapes,
// strides and the kind of device alone, which fixes the order of every sum.
struct Plan {
  Loop loop;
  Axes held;
  Axes walked;
  bool held_is_fastest = false;  // neighbours in memory differ in their held position
  Index numel;                   // less than the table's size when the last row is short
  Index width = 0;   // of the rows loop: the held positions in one row; see Note [Blocks of rows]
  Index across = 1;  // held positions per task
  Index chunk;       // walked positions per task
  bool shares_mask_bytes = false;  // tasks meet inside bytes of a mask, which must start out zero

  Index splits() const { return ceil_div(extent(walked), chunk); }
};

// Both take a call whose axes are collapsed and which has at least one element.
Plan plan_cpu(const Call& call);
Plan plan_cuda(const Call& call, int multiprocessors);

// Drops axes of size 1 and merges neighbours that every operand crosses evenly. Leaves at least
// one axis, and never changes the order of the elements.
void collapse(Call& call);

// Whether the loop can write a reduced output where it belongs, with nothing left to add up.
bool sums_are_final(const Plan& plan, int slot);

// Points a reduced output at `scratch`, which holds extent(held) * splits() values of the compute
// type, and returns the call that adds those up into the output.
Call divert_sums(Call& call, Plan& plan, int slot, void* scratch);

// What a device's library gives the core.
struct Backend {
  Plan (*plan)(const Call&);
  void (*launch)(const Call&, const Plan&);
};

}  // namespace torchops
