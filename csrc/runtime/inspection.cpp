#include "runtime/inspection.h"

#include <atomic>
#include <string>
#include <utility>

namespace torchops {
namespace {

// `kernel` is a Loop, or one of these.
enum : int { kSelectorDecides = -1, kReference = 4 };
struct alignas(8) Setting {
  int kernel, block_size;
};
std::atomic<Setting> setting{{kSelectorDecides, 0}};

using Listener = void (*)(const char* op, const char* function, bool backward, const char* kernel,
                          int vector_width, Index grid, int block_x, int block_y, int sums);
thread_local Listener listener = nullptr;

}  // namespace

extern "C" __attribute__((visibility("default"))) void torchops_force(int kernel, int block_size) {
  setting = {kernel, block_size};
}

// Returns the listener that this replaces.
extern "C" __attribute__((visibility("default"))) Listener torchops_listen(Listener next) {
  return std::exchange(listener, next);
}

Forced forced() {
  const auto [kernel, block_size] = setting.load(std::memory_order_relaxed);
  const bool is_loop = kernel != kSelectorDecides && kernel != kReference;
  return {is_loop ? std::optional(Loop(kernel)) : std::nullopt, block_size};
}

bool reference_is_forced() { return setting.load(std::memory_order_relaxed).kernel == kReference; }

void report(const Label& label, const char* kernel, const Geometry& geometry, int sums) {
  if (!listener) return;
  listener(label.op, std::string(label.function).c_str(), label.backward, kernel,
           geometry.vector_width, geometry.grid, geometry.block_x, geometry.block_y, sums);
}

}  // namespace torchops
