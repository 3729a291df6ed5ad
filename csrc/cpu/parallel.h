// PyTorch's threads, through its C interface. at::parallel_for is inline, and would bring in the
// compiler's own OpenMP library, which need not be the one that torch.set_num_threads controls.
#pragma once

#include <torch/csrc/stable/c/shim.h>

#include <atomic>
#include <exception>
#include <stdexcept>

#include "common.h"

namespace torchops::cpu {

// Calls body(begin, end) for ranges of at least `grain` that together make [0, count).
template <class Body>
void parallel_for(Index count, Index grain, const Body& body) {
  if (count <= grain) return body(0, count);
  // The C interface would turn an exception into a status, so the first is carried past it.
  struct Work {
    const Body& body;
    std::atomic<bool> has_failed = false;
    std::exception_ptr error = nullptr;
  } work{body};
  const auto call = [](int64_t begin, int64_t end, void* context) {
    Work& work = *static_cast<Work*>(context);
    try {
      work.body(begin, end);
    } catch (...) {
      if (!work.has_failed.exchange(true)) work.error = std::current_exception();
    }
  };
  if (torch_parallel_for(0, count, grain, call, &work) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error("torchops: PyTorch could not start its CPU threads");
  }
  if (work.error) std::rethrow_exception(work.error);
}

}  // namespace torchops::cpu
