// The ways of seeing a call as a table, which the CPU's and the GPU's selector choose among.
#pragma once

#include "plan/plan.h"

namespace torchops {

// The number of fastest axes along which no broadcast operand varies: a plane.
int constant_axes(const Call& call);

// Whether no broadcast operand varies within any `lanes` elements that start a multiple of that in.
bool has_uniform_packets(const Call& call, Index lanes);

// The fewest fastest axes that hold all variation of the broadcast operands: a period.
int period_axes(const Call& call);

// The number of fastest axes over which each full-size operand is one contiguous stretch or, if it
// is only read, one value, as the gradient of a sum is.
int contiguous_axes(const Call& call);

// The number of elements in the `count` fastest axes.
Index leading_extent(const Call& call, int count);

// Throws Unfit if the loop is not for a call with these broadcast operands and these fastest
// strides.
void check_fit(const Call& call, Loop loop);

// The `axes` fastest axes are the inner ones. The flat loop if they are all.
Plan as_planes(const Call& call, int axes);

// Note [Folded rows]
// Broadcast operands repeat with their period, so any whole number of periods can serve as a row. A
// row of `fold` periods can be made a multiple of the vector width whatever the period: odd widths,
// three channels and 7x7 planes all become wide, aligned rows. Only the last may be short.
//
// The outer axes are the `axes` fastest ones, repeated `fold` times. The inner axis has strides
// only if the call's remaining axes are evenly spaced.
Plan as_rows(const Call& call, int axes, Index fold);

// Note [Blocks of rows]
// A broadcast operand of shape [B, 1, D] on [B, T, D] has no short period, but it repeats down the
// T rows of each block. So the blocks are an outer axis, as the columns are.
//
// The first axis, past the fastest, that has at least `fewest` such rows; 0 if none has.
int block_axis(const Call& call, Index fewest);

// `axis` is the inner axis, and all others are outer. If `fold` does not divide it, each block's
// last row is short, which only a CPU's loop allows.
Plan as_blocks(const Call& call, int axis, Index fold);

// The fold that takes a block's rows towards `width`, as far as they divide evenly.
Index even_fold(const Call& call, int axis, Index width);

// The smallest fold that makes a row a multiple of `multiple`.
Index fold_for(Index period, Index multiple);

// The outer axes are those along which a reduced output varies.
Plan as_strided(const Call& call);

// Whether a call is for the loop of owned rows. A row program's is. So is one with an operand for
// each row beside one for each column, for which the rows loop would have a single long row.
bool takes_owned_rows(const Call& call, const Forced& forced);

// The first axis is the row. The other outer axes are those along which a task's columns must not
// change: their sums, or an elementwise program's broadcast operands.
Plan as_owned_rows(const Call& call);

// The chunk, a multiple of `multiple`, that cuts `length` evenly into pieces of about `most`.
Index even_chunk(Index length, Index most, Index multiple);

// Whether chunks along the inner axes of planes, or the rows, start inside a byte of a mask.
bool splits_mask_bytes(const Call& call, const Plan& plan);

}  // namespace torchops
