// Note [On chip]
// Two passes read their inputs from memory twice. From Hopper on, the blocks of a cluster run
// together and can wait for each other. So a cluster can read a whole set into its shared memory,
// and run both passes and the finisher there, in one launch.
//
// A set is cut into slices, over each of which all broadcast operands are constant. A batch norm's
// channel is one slice, with a plane in each sample. A group has a slice for each of its channels.
// Each slice has warps of its own.
#pragma once

#include <optional>

#include "plan/bands.h"

namespace torchops {

// What a GPU has.
struct Chip {
  int multiprocessors;
  int largest_cluster;  // in blocks; 0 if it has no clusters
  int shared_bytes;     // the most for a block that shares its multiprocessor with one more
};

struct OnChip {
  Bands sets;
  Index plane;  // the elements of a slice that are next to each other
  int warps_of_slice, warps_of_set;
  int blocks;                        // of a cluster
  int warps_of_block, shared_bytes;  // not counting the finisher's warp
};

// Each band must be one set. Gives nothing if a set does not fit, or two passes would be quicker.
std::optional<OnChip> plan_on_chip(const Bands& sets, const Call& first, const Call& second,
                                   const Chip& chip);

}  // namespace torchops
