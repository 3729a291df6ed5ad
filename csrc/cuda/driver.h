// A GPU, through NVIDIA's driver API. The driver is loaded at first use, and the little of its ABI
// that is needed is declared in driver.cpp, so a build needs no CUDA toolkit.
#pragma once

#include <cstddef>
#include <initializer_list>

#include "plan/on_chip.h"

namespace torchops::cuda {

struct Grid {
  unsigned blocks, block_x, block_y;
  unsigned cluster = 1;       // blocks
  unsigned shared_bytes = 0;  // of a block, beside those that the kernel declares
};

// Everything here throws std::runtime_error when the driver refuses.
class Gpu {
 public:
  static const Gpu& at(int index);
  explicit Gpu(int index);

  const Chip& chip() const { return chip_; }
  // Lets a kernel have up to Chip::shared_bytes.
  void allow_shared_memory(const void* kernel) const;
  // `kernel` is a CUkernel, which takes what `args` point to by value, and `stream` is a CUstream.
  void launch(const void* kernel, Grid grid, std::initializer_list<const void*> args,
              void* stream) const;
  void zero(void* data, size_t bytes, void* stream) const;

 private:
  void make_current() const;

  int device_;  // a CUdevice
  Chip chip_;
  bool has_dependent_launch_;  // see Note [Programmatic dependent launch]
};

}  // namespace torchops::cuda
