#include "cuda/driver.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>
#include <vector>

namespace torchops::cuda {
namespace {

// These mirror CUlaunchAttribute, CUlaunchConfig and a few constants of cuda.h.
struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};
struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};
constexpr int kClusterDimension = 4, kProgrammaticStreamSerialization = 6;
constexpr int kMultiprocessorCount = 16, kComputeCapabilityMajor = 75;
constexpr int kSharedOfMultiprocessor = 81, kClusterLaunch = 120, kDynamicSharedLimit = 8;
// Every GPU with clusters allows this many blocks in one.
constexpr int kPortableCluster = 8;
// A block's shared memory for the driver's own use, and for the variables that its kernel declares.
constexpr int kSetAside = 1024 + 128;

// A function of the driver. It returns a CUresult, which is 0 on success.
template <class... Args>
auto find(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  void* const function = library ? dlsym(library, name) : nullptr;
  if (!function) throw std::runtime_error(std::string("torchops: no NVIDIA driver has ") + name);
  return reinterpret_cast<int (*)(Args...)>(function);
}

void check(int status) {
  if (status == 0) return;
  const char* text = nullptr;
  find<int, const char**>("cuGetErrorString")(status, &text);
  throw std::runtime_error(std::string("torchops: CUDA error: ") + (text ? text : "unknown error"));
}

// What a function of the driver writes through its first argument.
template <class Answer, class... Args>
Answer ask(const char* name, Args... args) {
  Answer answer;
  check(find<Answer*, Args...>(name)(&answer, args...));
  return answer;
}

}  // namespace

const Gpu& Gpu::at(int index) {
  // Never destroyed, since other threads may still launch while the process exits.
  static const auto* const gpus = [] {
    auto* all = new std::vector<Gpu>;
    for (int i = 0; i < ask<int>("cuDeviceGetCount"); ++i) all->emplace_back(i);
    return all;
  }();
  return gpus->at(index);
}

Gpu::Gpu(int index) : device_(ask<int>("cuDeviceGet", index)) {
  const auto attribute = [&](int id) { return ask<int>("cuDeviceGetAttribute", id, device_); };
  chip_ = {attribute(kMultiprocessorCount), attribute(kClusterLaunch) ? kPortableCluster : 0,
           attribute(kSharedOfMultiprocessor) / 2 - kSetAside};
  // Graphs know of dependent launches from CUDA 12.3 on.
  has_dependent_launch_ =
      attribute(kComputeCapabilityMajor) >= 9 && ask<int>("cuDriverGetVersion") >= 12030;
}

// A new thread has no context until it calls the CUDA runtime, which PyTorch may not have done. It
// is given the device's primary context, which is the runtime's too.
void Gpu::make_current() const {
  static const auto current_device = find<int*>("cuCtxGetDevice");
  if (int current; current_device(&current) == 0 && current == device_) return;
  check(find<void*>("cuCtxSetCurrent")(ask<void*>("cuDevicePrimaryCtxRetain", device_)));
}

void Gpu::launch(const void* kernel, Grid grid, std::initializer_list<const void*> args,
                 void* stream) const {
  static const auto launch_kernel =
      find<const LaunchConfig*, const void*, const void* const*, void**>("cuLaunchKernelEx");
  make_current();
  LaunchAttribute attributes[2];
  unsigned count = 0;
  if (has_dependent_launch_) attributes[count++] = {kProgrammaticStreamSerialization, {1}};
  if (grid.cluster > 1) attributes[count++] = {kClusterDimension, {int(grid.cluster), 1, 1}};
  const LaunchConfig config{{grid.blocks, 1, 1}, {grid.block_x, grid.block_y, 1},
                            grid.shared_bytes,   stream,
                            attributes,          count};
  check(launch_kernel(&config, kernel, args.begin(), nullptr));
}

void Gpu::allow_shared_memory(const void* kernel) const {
  make_current();
  check(find<int, int, const void*, int>("cuKernelSetAttribute")(
      kDynamicSharedLimit, chip_.shared_bytes, kernel, device_));
}

void Gpu::zero(void* data, size_t bytes, void* stream) const {
  static const auto set_bytes = find<void*, unsigned char, size_t, void*>("cuMemsetD8Async");
  make_current();
  check(set_bytes(data, 0, bytes, stream));
}

}  // namespace torchops::cuda
