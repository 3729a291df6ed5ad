// The flat loop over many tensors in one launch, as for an optimizer's step. Each block finds its
// member of the list in a table, which comes in the kernel's arguments.
#pragma once

#include "cuda/flat.cuh"

namespace torchops::cuda {

// The member that a block works on: the last that starts at or before it.
TORCHOPS_INLINE int member_of(const ListArguments& args, unsigned block) {
  int member = 0;
  for (int left = args.members; left > 1;) {
    const int half = left / 2;
    member += args.first_block[member + half] <= block ? half : 0;
    left -= half;
  }
  return member;
}

template <class Program, DType kType>
__global__ void __launch_bounds__(kBlock, Program::kNeedsRegisters ? 2 : 4)
    list_kernel(const __grid_constant__ ListArguments list) {
  using F = Flat<Program, kType>;
  using T = Compute<kType>;
  constexpr int kElements = F::kSteps * F::kWidth;

  const int member = member_of(list, blockIdx.x);
  const ListWord* const row = list.rows + member * list.row_words;
  const T* const params = reinterpret_cast<const T*>(row + 1 + Program::kSlots);
  FlatArguments<Program::kSlots, T> args;  // in registers, as every index is a constant
  args.numel = args.aligned = row[0].numel;
  TORCHOPS_UNROLL
  for (int i = 0; i < kMaxParams; ++i) args.params[i] = i < list.params ? params[i] : 0;
  for_used_slots<Program>([&](auto slot) { args.operands[slot] = {row[1 + slot].data, 0, 1}; });
  for_slots<Program, Role::kInput, Role::kOutput>([&](auto slot) {
    if (!F::format(slot).is_aligned(static_cast<char*>(row[1 + slot].data))) args.aligned = 0;
  });

  // A block's warps lie side by side, and move on together.
  const int stride = blockDim.y * kElements;
  Index begin =
      Index{blockIdx.x - list.first_block[member]} * list.rounds * stride + threadIdx.y * kElements;
  F flat(args, begin + threadIdx.x * F::kLanes);
  await_earlier_kernels(/*sum_follows=*/false);
  flat.load_scalars();
#pragma unroll 1
  for (int round = 0; round < list.rounds && begin < args.numel; ++round, begin += stride) {
    begin + kElements <= args.aligned ? flat.stream() : flat.bounds_checked();
    flat.advance(stride);
  }
}

}  // namespace torchops::cuda
