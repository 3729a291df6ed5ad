// The planes loop for rows that start at any address, such as the halves of a packed gate of odd
// width. Their operands are out of step with one another, so no thread has a packet of all of them.
//
// Here a thread's lanes lie a warp apart. Each load or store is of one element per thread, and the
// warp's are adjacent, so they coalesce at any alignment. There are no side tensors and no masks.
#pragma once

#include "cuda/arguments.h"
#include "cuda/thread.cuh"

#ifndef X_AHEAD
#define X_AHEAD 1
#endif
#ifndef X_LEAD
#define X_LEAD 1
#endif
#ifndef X_BLOCKS
#define X_BLOCKS 4
#endif

namespace torchops::cuda {

template <class Program, DType kType>
__global__ void __launch_bounds__(kBlock, Program::kCrowded ? 2 : X_BLOCKS)
    interleaved_kernel(const __grid_constant__ VectorArguments<Program> args) {
  constexpr int kLanes = kPacketBytes / size_of(kType), kWidth = kWarp * kLanes;
  constexpr int kSlots = Program::kSlots;
  using T = Compute<kType>;
  const auto dtype = [](auto slot) {
    return Program::template kStored<decltype(slot)::value, kType>;
  };

  Index split = static_cast<Index>(blockIdx.x) * blockDim.y + threadIdx.y;
  const Index row = divide(split, args.tasks_per_row);
  if (row >= args.held) return;
  Index origin[kSlots];
  find_held<Program>(args, row, origin);
  const Index begin = split * args.chunk;
  char* start[kSlots];
  int lead = 0;
  for_slots<Program, Role::kInput, Role::kOutput>([&](auto slot) {
    start[slot] = static_cast<char*>(args.operands[slot].data) +
                  (origin[slot] + begin) * size_of(dtype(slot));
  });
  for_slots<Program, Role::kOutput>([&](auto slot) {
    if (X_LEAD && args.operands[slot].data)
      lead = reinterpret_cast<unsigned long long>(start[slot]) % 32 / size_of(dtype(slot));
  });
  const int lowest = split == 0 ? 0 : -lead;
  const int end = args.walked - begin <= args.chunk ? args.walked - begin : args.chunk - lead;

  const auto for_present_inputs = [&](const auto& body) {
    for_slots<Program, Role::kInput>([&](auto slot) {
      if (!(Program::kOptional >> slot & 1) || args.operands[slot].data) body(slot);
    });
  };
  const auto prefetch_step = [&](int first) {
    const int at = max(first + static_cast<int>(threadIdx.x) * kLanes, lowest);
    if (at >= end) return;
    for_present_inputs([&](auto slot) { prefetch(start[slot] + at * size_of(dtype(slot))); });
  };
  for (int i = 0; i < X_AHEAD; ++i) prefetch_step(i * kWidth - lead);
  await_earlier_kernels(/*sum_follows=*/false);

  FrameOf<Program, LanesOf<Program, kType, kLanes>> frame(params_of<T>(args));
  for_slots<Program, Role::kSide>(
      [&](auto slot) { frame[slot] = static_cast<T>(args.operands[slot].number); });
  Program::prepare(frame);

#pragma unroll 1
  for (int first = -lead; first < end; first += kWidth) {
    const int at = first + threadIdx.x;
    const auto exists = [&](int lane) {
      return (lane > 0 || at >= lowest) && lane * kWarp < end - at;
    };
    Element elements[kSlots][kLanes] = {};
    for_present_inputs([&](auto slot) {
      const char* from = start[slot] + at * size_of(dtype(slot));
      TORCHOPS_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (exists(i)) elements[slot][i] = Element::fetch<true>(from, dtype(slot), i * kWarp);
      }
    });
    if (X_AHEAD) prefetch_step(first + X_AHEAD * kWidth);

    for_slots<Program, Role::kInput>([&](auto slot) { frame[slot] = T(-0.0); });
    for_present_inputs([&](auto slot) {
      TORCHOPS_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        frame[slot].part[i] = elements[slot][i].template decode<T, true>(dtype(slot));
      }
    });
    Program::apply(frame);
    for_slots<Program, Role::kOutput>([&](auto slot) {
      if (!args.operands[slot].data) return;
      char* to = start[slot] + at * size_of(dtype(slot));
      TORCHOPS_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (exists(i)) Element::store<true>(to, dtype(slot), i * kWarp, frame[slot].part[i]);
      }
    });
  }
}

}  // namespace torchops::cuda
