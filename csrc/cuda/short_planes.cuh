// The planes loop for planes of up to kShortPlane elements, which would leave most of a warp idle,
// or start inside a packet. A power of two of neighbouring threads take a plane in one step. Their
// elements are interleaved, so single loads and stores coalesce at any alignment.
#pragma once

#include "cuda/arguments.h"
#include "cuda/thread.cuh"

namespace torchops::cuda {

template <class Program, DType kType>
__global__ void __launch_bounds__(kBlock)
    short_planes_kernel(const __grid_constant__ VectorArguments<Program> args) {
  using T = Compute<kType>;
  using V = LanesOf<Program, kType, kShortLanes>;
  const int threads = blockDim.x, turn = threadIdx.x;
  const Index plane = static_cast<Index>(block_of<Program>(args)) * blockDim.y + threadIdx.y;
  const int length = args.inner;
  // A thread past the last plane, or a lane past a plane's end, repeats the last and stores
  // nothing.
  Index start[Program::kSlots];
  find_outer<Program>(args, min(plane, args.outer - 1), start);
  const auto position = [&](int lane) { return min(lane * threads + turn, length - 1); };
  const auto exists = [&](int lane) {
    return lane * threads + turn < length && plane < args.outer;
  };
  const auto address = [&](auto slot, int lane) {
    const auto& operand = args.operands[slot];
    constexpr int kSize = size_of(Program::template kStored<decltype(slot)::value, kType>);
    char* const first = static_cast<char*>(operand.data) + start[slot] * kSize;
    return first + position(lane) * operand.lane_stride * kSize;
  };
  // Each of the plane's threads gets the sum.
  const auto sum_of_plane = [&](const V& terms) {
    T sum = 0;
    TORCHOPS_UNROLL
    for (int i = 0; i < kShortLanes; ++i) sum += exists(i) ? terms.part[i] : 0;
#pragma unroll 1
    for (int apart = threads / 2; apart > 0; apart /= 2)
      sum += __shfl_xor_sync(kWholeWarp, sum, apart);
    return sum;
  };
  await_earlier_kernels(args.sum_follows);

  FrameOf<Program, V> frame(params_of<T>(args));
  for_slots<Program, Role::kInput>([&](auto slot) {
    constexpr DType kStored = Program::template kStored<decltype(slot)::value, kType>;
    TORCHOPS_UNROLL
    for (int i = 0; i < kShortLanes; ++i) {
      frame[slot].part[i] =
          Element::fetch(address(slot, i), kStored, 0).template decode<T>(kStored);
    }
  });
  for_slots<Program, Role::kMaskIn>([&](auto slot) {
    const auto* bytes = static_cast<const unsigned char*>(args.operands[slot].data);
    TORCHOPS_UNROLL
    for (int i = 0; i < kShortLanes; ++i) {
      const Index bit = start[slot] + position(i);
      frame.mask.part[i] = bytes[bit >> 3] >> (bit & 7) & 1;
    }
  });
  load_broadcast<Program>(args, start, frame);
  Program::prepare(frame);

  // The sample is the whole plane. See Note [Origins].
  if constexpr (Program::kHasOrigin) {
    Program::apply(frame);
    const T mean = sum_of_plane(frame[Program::kSum]) / length;
    frame[Program::kOrigin] = mean;
    if (exists(0) && turn == 0) store_origin(args, start[Program::kSum], mean, length);
  }
  Program::apply(frame);

  for_slots<Program, Role::kOutput>([&](auto slot) {
    constexpr DType kStored = Program::template kStored<decltype(slot)::value, kType>;
    if (!args.operands[slot].data) return;
    TORCHOPS_UNROLL
    for (int i = 0; i < kShortLanes; ++i) {
      if (exists(i)) Element::store(address(slot, i), kStored, 0, frame[slot].part[i]);
    }
  });
  for_slots<Program, Role::kReduced>([&](auto slot) {
    const auto& output = args.operands[slot];
    if (!output.data) return;
    const T sum = sum_of_plane(frame[slot]);
    if (exists(0) && turn == 0) Element::store(output.data, output.dtype, start[slot], sum);
  });
  // The first thread sets the bits of all the plane's threads, in a mask that starts out zero.
  for_slots<Program, Role::kMaskOut>([&](auto slot) {
    auto* words = static_cast<unsigned*>(args.operands[slot].data);
    if (!words) return;
    TORCHOPS_UNROLL
    for (int i = 0; i < kShortLanes; ++i) {
      const unsigned of_warp = __ballot_sync(kWholeWarp, exists(i) && frame.mask.part[i]);
      const unsigned bits = of_warp >> threadIdx.y * threads % kWarp & ~0u >> (kWarp - threads);
      const Index bit = start[slot] + i * threads;
      if (turn == 0) set_bits(words + (bit >> 5), bit & 31, bits);
    }
  });
}

}  // namespace torchops::cuda
