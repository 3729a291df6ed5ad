// PyTorch's threads, through its C interface. at::parallel_for is inline, and would bring in the
// compiler's own OpenMP library, which need not be the one that torch.set_num_threads controls.
#pragma once

#include <torch/csrc/stable/c/shim.h>

#include <stdexcept>

#include "common.h"

namespace torchops::cpu {

// Calls body(begin, end) for ranges of at least `grain` that together make [0, count).
template <class Body>
void parallel_for(Index count, Index grain, Body body) {
  if (count <= grain) return body(0, count);
  const auto call = [](int64_t begin, int64_t end, void* context) {
    (*static_cast<const Body*>(context))(begin, end);
  };
  // A body throws only if it cannot allocate, and PyTorch turns that into a status.
  if (torch_parallel_for(0, count, grain, call, &body) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error("torchops: a CPU thread could not allocate its buffers");
  }
}

}  // namespace torchops::cpu
