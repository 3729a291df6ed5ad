// The selector: which loop runs a call, and how the work is cut up.
#pragma once

#include <c10/util/FunctionRef.h>

#include <optional>
#include <stdexcept>

#include "finisher.h"
#include "plan/bands.h"
#include "plan/call.h"
#include "plan/on_chip.h"
#include "plan/row_shape.h"

namespace torchops {

enum class Loop { kFlat, kRows, kPlanes, kStrided, kOwnedRows };
inline constexpr std::array kLoopNames = {"flat", "rows", "planes", "strided", "owned_rows"};

// What torchops.force asks of a selector.
struct Forced {
  std::optional<Loop> loop;
  int block_size = 0;  // a power of two, or 0
};

// A selector throws this, with the reason, for what it was forced to do and cannot.
using Unfit = std::domain_error;

// How a loop divides a call. Every loop is a nest of two: a task takes a few positions of the outer
// axes, loads their broadcast operands once, and then goes over one chunk of the inner axes.
//
//   loop      outer axes                    inner axes
//   flat      none                          all
//   rows      the columns                   the rows
//   planes    the planes                    the elements of one plane
//   strided   the axes that a sum keeps     the other axes
//   owned     the columns, and the axes     the other axes of the rows
//    rows     that their sums keep
//
// So each chunk, or split, leaves one partial sum per outer position. A plan with a sum depends on
// shapes, strides and the kind of device alone, which fixes the order of the sum.
struct Plan {
  Loop loop;
  Axes outer;
  Axes inner;
  bool outer_is_fastest = false;   // neighbours in memory differ in their outer position
  Index numel;                     // less than the table's size when the last row is short
  Index width = 0;                 // of rows and owned rows: the outer positions in one row
  Index across = 1;                // outer positions per task
  Index chunk;                     // inner positions per task
  bool shares_mask_bytes = false;  // tasks meet inside bytes of a mask, which must start out zero
  int block = 0;   // threads in a GPU's block; on a CPU, the columns in a piece of an owned row
  RowShape shape;  // of owned rows
  bool interleaves = false;       // a GPU's planes take the kernel in cuda/interleaved.cuh
  bool has_short_planes = false;  // or the one in cuda/short_planes.cuh
  bool buffers_all = false;       // a CPU copies even operands that it could use where they lie

  Index splits() const { return ceil_div(extent(inner), chunk); }
  // Of the rows loop: the elements in one block of rows, or all of them if it has no blocks.
  Index block_length() const { return numel / (extent(outer) / width); }
  // Of owned rows: the tiles of a row; and the columns, the inner axes and the other outer ones.
  Index tiles() const { return ceil_div(width, across); }
  Axes axes_of_owned_rows() const {
    Axes axes{outer[0]};
    axes.append(inner.begin(), inner.end());
    axes.append(outer.begin() + 1, outer.end());
    return axes;
  }
};

// Both take a call whose axes are collapsed and which has at least one element.
Plan plan_cpu(const Call& call, const Forced& forced);
Plan plan_cuda(const Call& call, const Forced& forced, int multiprocessors);
// The part of plan_cuda that is in cuda_owned_rows.cpp.
Plan plan_owned_rows_on_gpu(const Call& call, const Forced& forced, int multiprocessors);

// The kinds of kernel that a GPU has, each in cuda/<name>.cuh.
enum class KernelKind {
  kFlat,
  kRows,
  kPlanes,
  kStrided,
  kInterleaved,
  kList,
  kShortPlanes,
  kFinish,
  kOnChip,
  kOwnedRows
};
inline constexpr std::array kKernelKindNames = {
    "flat", "rows",         "planes", "strided", "interleaved",
    "list", "short_planes", "finish", "on_chip", "owned_rows"};

// The kind that runs a plan. The flat kernel takes no tensor as a broadcast operand, so such a call
// runs as a single plane.
inline KernelKind kernel_for(const Call& call, const Plan& plan) {
  if (plan.loop == Loop::kOwnedRows) return KernelKind::kOwnedRows;
  if (plan.interleaves) return KernelKind::kInterleaved;
  if (plan.has_short_planes) return KernelKind::kShortPlanes;
  if (plan.loop == Loop::kFlat && !call.has_broadcast()) return KernelKind::kFlat;
  if (plan.loop == Loop::kRows) return KernelKind::kRows;
  return plan.loop == Loop::kStrided ? KernelKind::kStrided : KernelKind::kPlanes;
}

// Drops axes of size 1 and merges neighbours that every operand crosses evenly. Leaves at least
// one axis, and never changes the order of the elements or a row program's row.
void collapse(Call& call);

// Whether the loop can write a reduced output where it belongs, with nothing left to add up.
bool sums_are_final(const Plan& plan, int slot);

// Points a reduced output at memory for its partial sums, and makes `sum`, a new call, add those up
// into the output. `allocate` is given a size in bytes.
void divert_sums(Call& call, Plan& plan, int slot, c10::function_ref<void*(size_t)> allocate,
                 Call& sum);

// Lays out the partial sums of all reduced outputs for a finishing launch, with `fields` values in
// each. Those outputs have the same strides, which number their totals. `allocate` is given a size
// in bytes.
Partials divert_to_finisher(Call& call, Plan& plan, int fields,
                            c10::function_ref<void*(size_t)> allocate);

// What torchops.explain reports of a launch.
struct Geometry {
  int vector_width;  // elements
  Index grid = 0;    // these are for a GPU
  int block_x = 0, block_y = 0;
};

// Makes the finisher's results for the bands from `begin` to `end`.
using FinishBands = c10::function_ref<void(Index begin, Index end)>;

// What the core needs of a kind of device.
struct Backend {
  Plan (*plan)(const Call&, const Forced&);
  Geometry (*launch)(Call&, const Plan&);
  // Takes the calls from `begin` on, as many as one launch can, and moves `begin` past them.
  Geometry (*launch_list)(const CallList&, size_t& begin);
  // Runs two passes, `at_once` bands at a time. Only a CPU has it. See Note [Bands].
  std::array<Geometry, 2> (*launch_by_bands)(Call& first, const Plan&, Call& second, const Plan&,
                                             const Bands&, Index at_once, FinishBands) = nullptr;
};

}  // namespace torchops
