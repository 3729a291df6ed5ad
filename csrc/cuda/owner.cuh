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
template <bool kSharesBlock>
class Owner {
 public:
  static TORCHOPS_INLINE void sync() {
    if (blockDim.x <= kWarp) return __syncwarp(lanes());
    if (!kSharesBlock) return __syncthreads();
    asm volatile("bar.sync %0, %1;" ::"r"(threadIdx.y + 1), "r"(blockDim.x) : "memory");
  }

  // The sum of all its threads' parts. Each of them gets the same bits.
  template <class Total>
  TORCHOPS_INLINE Total add_up(Total part) {
    if (blockDim.x < kWarp) {
#pragma unroll 1
      for (int apart = blockDim.x / 2; apart > 0; apart /= 2) {
        part = part + exchanged(lanes(), part, apart);
      }
      return part;
    }
    TORCHOPS_UNROLL
    for (int apart = kWarp / 2; apart > 0; apart /= 2) {
      part = part + exchanged(kWholeWarp, part, apart);
    }
    if (blockDim.x == kWarp) return part;

    // Two buffers take turns, so that a warp can write the next while others still read the last.
    __shared__ __align__(16) char buffers[2][kLargestOwner / kWarp * sizeof(Total)];
    const int warps = blockDim.x / kWarp;
    Total* const of_warps = reinterpret_cast<Total*>(buffers[turn_ ^= 1]) + threadIdx.y * warps;
    if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = part;
    sync();
    Total total = of_warps[0] + of_warps[1];
#pragma unroll 1
    for (int warp = 2; warp < warps; ++warp) total = total + of_warps[warp];
    return total;
  }

 private:
  // Those of an owner within a warp, one bit each.
  static TORCHOPS_INLINE unsigned lanes() {
    return kWholeWarp >> (kWarp - blockDim.x) << (threadIdx.y * blockDim.x % kWarp);
  }

  int turn_ = 0;
};

}  // namespace torchops::cuda
