// Note [Bands]
// A norm's second pass over a set needs only that set's sums. A band is a share of the elements
// that holds whole sets: a group, a sample or a channel. A CPU's thread takes a few bands through
// the first pass, the finisher and the second pass before it goes on to the next few, so the second
// pass reads from the cache. The tasks keep their sums apart as in whole passes, and the results
// have the same bits either way.
#pragma once

#include "plan/call.h"

namespace torchops {

struct Plan;

// The loop's positions, as a table of [repeats, count, length]. A band is one index of the middle
// axis. Its sets are consecutive results of the finisher's first job.
struct Bands {
  Index repeats, count, length;
};

// How many bands a thread should take at a time; or 0, if the passes are better run whole.
Index bands_at_once(const Bands& bands, const Plan& first, const Plan& second, DType dtype,
                    int threads);

}  // namespace torchops
