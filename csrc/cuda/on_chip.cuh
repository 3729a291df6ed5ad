// Both passes of a norm, and the finisher between them, in one launch. See Note [On chip].
//
//   most warps                         the last warp of each block
//
//   copy the set to shared memory
//   first pass: a partial sum each
//   ------------------- the cluster waits -------------------
//                                      adds up the partial sums, and solves
//   -------------------- the block waits --------------------
//   second pass                        in the first block, writes the finisher's results
#pragma once

#include "cuda/finish.cuh"
#include "cuda/staged.cuh"

namespace torchops::cuda {

// For an older GPU, which never launches it, the kernel compiles to nothing.
#if __CUDA_ARCH__ >= 900
constexpr bool kHasClusters = true;
#else
constexpr bool kHasClusters = false;
#endif

// As __syncthreads(), but each warp may wait at a place of its own in the code.
TORCHOPS_INLINE void sync_block() { asm volatile("barrier.sync 0;" ::: "memory"); }

// Waits for all the cluster's threads, and for what they have written.
TORCHOPS_INLINE void sync_cluster(const OnChipArguments& chip) {
  if (chip.blocks == 1) return sync_block();
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// A warp's first pass. Each of its threads gets the partial sum.
template <int kFields, class First, DType kType, class Frame>
TORCHOPS_INLINE auto first_pass(const Staged<First, kType>& staged, Frame& frame) {
  using V = typename Frame::V;
  Partial<Compute<kType>, kFields> partial;
  const auto add_up = [&](int steps) {
    V sums[First::kSlots];
    for_slots<First, Role::kReduced>([&](auto slot) { sums[slot] = V(0); });
    staged.template run<First>(frame, steps, [&](int) {
      for_slots<First, Role::kReduced>([&](auto slot) { sums[slot] = sums[slot] + frame[slot]; });
    });
    for_slots<First, Role::kReduced>([&](auto slot) {
      constexpr int kField = kSlotCount<First, Role::kReduced, decltype(slot)::value>;
      partial.field[kField] = sum_of_warp(sums[slot]);
    });
  };
  // The sample is the warp's first step. See Note [Origins].
  if constexpr (First::kHasOrigin) {
    const int sample = min(staged.steps(), 1);
    add_up(sample);
    const auto mean = partial.field[First::kSumField] / sum_of_warp(V(sample));
    frame[First::kOrigin] = partial.field[First::kOriginField] = mean;
    partial.field[First::kCountField] = sum_of_warp(V(staged.steps()));
  }
  add_up(staged.steps());
  return partial;
}

// Resident blocks to ask for: as many as shared memory usually has room for.
template <class First>
constexpr int kOnChipBlocks = !kHasClusters                          ? 1
                              : kSlotCount<First, Role::kInput> == 1 ? 4
                                                                     : 3;

template <class First, class Finisher, class Second, DType kType>
__global__ void __launch_bounds__(kBlock + kWarp, kOnChipBlocks<First>)
    on_chip_kernel(const __grid_constant__ OnChipArguments chip,
                   const __grid_constant__ VectorArguments<First> first,
                   const __grid_constant__ Finisher finisher,
                   const __grid_constant__ VectorArguments<Second> second) {
  if (!kHasClusters) return __trap();
  using T = Compute<kType>;
  __shared__ T solved[2];
  const unsigned set = blockIdx.x / chip.blocks, block = blockIdx.x % chip.blocks;

  if (threadIdx.y == blockDim.y - 1) {
    finisher.template prefetch<Device>(0, set);
    await_earlier_kernels(chip.finisher_follows);
    sync_cluster(chip);
#pragma unroll 1
    for (int job = 0; job < chip.jobs; ++job) {
      const double origin = finisher.template origin<T>(set);
      Sums sums = sum_in_warp(sum_terms<T>(finisher, job, set, origin, threadIdx.x, kWarp), kWarp);
      if (finisher.jobs[job].members == 1) {
        sums = finisher.template weighted<Device>(job, set, 0, sums);
      }
      if (job == 0) {
        const TwoValues values = finisher.template solve<Device>(set, origin, sums);
        if (threadIdx.x == 0) solved[0] = values.first, solved[1] = values.second;
        sync_block();
        if (block > 0) return;
      }
      if (threadIdx.x == 0) finisher.template finish<Device>(job, set, origin, sums);
    }
    return;
  }

  const unsigned warp = block * (blockDim.y - 1) + threadIdx.y;
  const Staged<First, kType> staged(chip, set, warp);
  await_earlier_kernels(chip.finisher_follows);
  staged.start_loads(first);
  auto first_frame = staged.template frame<First>(first);
  constexpr unsigned kSolvedSlots = 1u << Second::kSolved | 1u << (Second::kSolved + 1);
  auto frame = staged.template frame<Second, kSolvedSlots>(second);
  await_copies();

  auto partial = first_pass<Finisher::kFields>(staged, first_frame);
  auto* const partials = static_cast<decltype(partial)*>(finisher.partials.data);
  if (threadIdx.x == 0 && warp < chip.warps_of_set) {
    partials[Index{set} * chip.warps_of_set + warp] = partial;
  }
  sync_cluster(chip);
  sync_block();

  frame[Second::kSolved] = solved[0];
  frame[Second::kSolved + 1] = solved[1];
  staged.template run<Second>(frame, second.writes ? staged.steps() : 0, [&](int step) {
    for_slots<Second, Role::kOutput>([&](auto slot) {
      const auto format = Operands<Second, kType, VectorArguments<Second>>::format(slot);
      char* const data = static_cast<char*>(second.operands[slot].data);
      format.store(data + staged.position(step) * format.kSize, format.encode(frame[slot]));
    });
  });
}

}  // namespace torchops::cuda
