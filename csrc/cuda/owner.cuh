// The threads that own a row: a block's threadIdx.x. They are a power of two within a warp, or
// whole warps. An owner never waits for another.
#pragma once

#include "cuda/thread.cuh"

namespace torchops::cuda {

// The value of the thread whose lane differs from this one's by the bits of `apart`.
template <class Value>
TORCHOPS_INLINE Value exchanged(unsigned lanes, const Value& own, int apart) {
  unsigned words[sizeof(Value) / 4];
  memcpy(words, &own, sizeof(Value));
  TORCHOPS_UNROLL
  for (unsigned& word : words) word = __shfl_xor_sync(lanes, word, apart);
  Value other;
  memcpy(&other, words, sizeof(Value));
  return other;
}

// With kSharesBlock, an owner of several warps may have others beside it in its block.
template <int kThreads, bool kSharesBlock>
class Owner {
 public:
  // Whether it has another row. With kInStep, all owners of a warp then go the same way through the
  // program, and their shuffles are quicker for being done together.
  template <bool kInStep>
  TORCHOPS_INLINE bool goes_on(bool has_row) {
    if constexpr (kThreads < kWarp && kInStep) {
      lanes_ = __ballot_sync(lanes_, has_row);
    } else if constexpr (kThreads < kWarp) {
      lanes_ = ((1u << kThreads) - 1) << (threadIdx.y * kThreads % kWarp);
    }
    return has_row;
  }

  TORCHOPS_INLINE void sync() const {
    if constexpr (kThreads <= kWarp) {
      __syncwarp(lanes_);
    } else if constexpr (kSharesBlock) {
      asm volatile("bar.sync %0, %1;" ::"r"(threadIdx.y + 1), "n"(kThreads) : "memory");
    } else {
      __syncthreads();
    }
  }

  // The sum of all its threads' parts. Each of them gets the same bits.
  template <class Total>
  TORCHOPS_INLINE Total add_up(Total part) {
    TORCHOPS_UNROLL
    for (int apart = min(kThreads, kWarp) / 2; apart > 0; apart /= 2) {
      part = part + exchanged(lanes_, part, apart);
    }
    if constexpr (kThreads > kWarp) {
      // Two buffers take turns, so that a warp can write the next while others still read the last.
      constexpr int kWarpsOfOwner = kThreads / kWarp;
      __shared__ __align__(16) char buffers[2][kLargestOwner / kWarp * sizeof(Total)];
      Total* const of_warps =
          reinterpret_cast<Total*>(buffers[turn_ ^= 1]) + threadIdx.y * kWarpsOfOwner;
      if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = part;
      sync();
      part = of_warps[0];
      TORCHOPS_UNROLL
      for (int warp = 1; warp < kWarpsOfOwner; ++warp) part = part + of_warps[warp];
    }
    return part;
  }

 private:
  unsigned lanes_ = kWholeWarp;  // those of the warp that shuffle together, one bit each
  int turn_ = 0;
};

}  // namespace torchops::cuda
