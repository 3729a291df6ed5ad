// A GPU, through NVIDIA's driver API. The driver is loaded at first use, and the little of its ABI
// that is needed is declared in driver.cpp, so a build needs no CUDA toolkit.
#pragma once

#include <cstddef>

namespace torchops::cuda {

struct Grid {
  unsigned blocks, block_x, block_y;
};

// Everything here throws std::runtime_error when the driver refuses.
class Gpu {
 public:
  static const Gpu& at(int index);
  explicit Gpu(int index);

  int multiprocessors() const { return multiprocessors_; }
  // `kernel` is a CUkernel, which takes `args` by value, and `stream` is a CUstream.
  void launch(const void* kernel, Grid grid, void* args, void* stream) const;
  void zero(void* data, size_t bytes, void* stream) const;

 private:
  void make_current() const;

  int device_;  // a CUdevice
  int multiprocessors_;
  bool has_dependent_launch_;  // see Note [Programmatic dependent launch]
};

}  // namespace torchops::cuda
