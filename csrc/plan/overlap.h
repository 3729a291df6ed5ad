// Whether strided views share memory. PyTorch's own checks answer for dense tensors only, and
// comparing first and last addresses would refuse the interleaved halves that `chunk` makes.
#pragma once

#include <vector>

#include "common.h"

namespace torchops {

// A view with at least one element. All is in bytes, and no stride is negative.
struct Region {
  struct Span {
    Index size, stride;
  };
  Index address;
  Index element;
  std::vector<Span> spans;
};

// The question is NP-hard, so both give up and say yes after a million steps. Views made by
// slicing and permuting one tensor take a handful.
bool may_overlap(const Region& a, const Region& b);
bool may_overlap_itself(const Region& region);

}  // namespace torchops
