#include "runtime/inspection.h"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <string>
#include <utility>

namespace torchops {
namespace {

// What torchops.force asks for. `loop` is past the last one if it names none.
struct alignas(8) Setting {
  uint8_t loop;
  bool reference;
  int block_size;
};
std::atomic<Setting> setting{{kLoopNames.size(), false, 0}};

using Listener = void (*)(const char* op, const char* function, bool backward, const char* kernel,
                          int vector_width, Index grid, int block_x, int block_y, int sums);
thread_local Listener listener = nullptr;

}  // namespace

extern "C" __attribute__((visibility("default"))) void torchops_force(const char* kernel,
                                                                      int block_size) {
  const std::string_view name = kernel;
  const auto loop = std::find(kLoopNames.begin(), kLoopNames.end(), name) - kLoopNames.begin();
  setting = {uint8_t(loop), name == "reference", block_size};
}

// Returns the listener that this replaces.
extern "C" __attribute__((visibility("default"))) Listener torchops_listen(Listener next) {
  return std::exchange(listener, next);
}

Forced forced() {
  const Setting now = setting.load(std::memory_order_relaxed);
  return {now.loop < kLoopNames.size() ? std::optional(Loop(now.loop)) : std::nullopt,
          now.block_size};
}

bool reference_is_forced() { return setting.load(std::memory_order_relaxed).reference; }

void report(const Label& label, const char* kernel, const Geometry& geometry, int sums) {
  if (!listener) return;
  listener(label.op, std::string(label.function).c_str(), label.backward, kernel,
           geometry.vector_width, geometry.grid, geometry.block_x, geometry.block_y, sums);
}

}  // namespace torchops
