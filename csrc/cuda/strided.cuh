// The strided loop: any strides and any mix of dtypes, element by element, sums included.
#pragma once

#include "cuda/arguments.h"
#include "cuda/thread.cuh"

namespace torchops::cuda {

// A sum that carries its rounding errors along (Knuth's two-sum), so its length does not matter.
template <class T>
struct CompensatedSum {
  T sum = 0, error = 0;

  TORCHOPS_INLINE void add(T term) {
    const T next = sum + term;
    const T taken = next - sum;
    error += (sum - (next - taken)) + (term - taken);
    sum = next;
  }
  // An infinite sum has NaN for its error.
  TORCHOPS_INLINE T total() const { return error == error ? sum + error : sum; }
};

// kType sets the precision of the arithmetic alone. Each operand's dtype is read as the kernel
// runs.
template <class Program, DType kType>
__global__ void __launch_bounds__(kBlock)
    strided_kernel(const __grid_constant__ Arguments<Program::kSlots, kStridedAxes> args) {
  constexpr int kLanes = kStridedLanes;
  constexpr int kSlots = Program::kSlots;
  using T = Compute<kType>;
  using V = LanesOf<Program, kType, kLanes>;
  constexpr bool kIntegers = Program::kTakesIntegers && kType == DType::kFloat32;

  // Both sides of the block are powers of two. Neighbouring threads differ along the faster one.
  const int along = blockDim.x / args.across;
  const int fast = args.outer_is_fastest ? args.across : along;
  const int near = threadIdx.x & (fast - 1), far = threadIdx.x >> (__ffs(fast) - 1);
  Index minor = block_of<Program>(args);
  const Index major = divide(minor, args.tasks_per_row);
  const Index split = args.outer_is_fastest ? major : minor;
  const Index outer =
      args.outer_is_fastest ? minor * args.across + near : major * args.across + far;
  const int turn = args.outer_is_fastest ? far : near;

  Index start[kSlots];
  find_outer<Program>(args, outer, start);

  await_earlier_kernels(args.sum_follows);
  FrameOf<Program, V> frame(params_of<T>(args));
  CompensatedSum<T> sums[kSlots];
  const Index begin = split * args.chunk;
  const int length = args.inner - begin < args.chunk ? args.inner - begin : args.chunk;
  T origin = 0;
  // Takes kLanes elements for each thread, from inner position `done` of the chunk on.
  const auto step = [&](int done) {
    bool exists[kLanes];
    Index index[kLanes], at[kLanes][kSlots];
    TORCHOPS_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      const int position = done + i * along + turn;
      exists[i] = position < length && outer < args.outer;
      index[i] = begin + position;
      for_used_slots<Program>([&](auto slot) { at[i][slot] = start[slot]; });
    }
#pragma unroll 1
    for (int axis = 0; axis < args.inner_rank; ++axis) {
      TORCHOPS_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        Index coordinate = index[i];
        if (axis + 1 < args.inner_rank) index[i] = divide(coordinate, args.axes[axis]);
        for_used_slots<Program>(
            [&](auto slot) { at[i][slot] += coordinate * args.operands[slot].stride[axis]; });
      }
    }

    // A lane that does not exist reads an operand's first element, and its result is dropped.
    Element elements[kSlots][kLanes];
    for_slots<Program, Role::kInput, Role::kBroadcast>([&](auto slot) {
      const auto& input = args.operands[slot];
      if (!input.data) return;
      constexpr bool kAny = kIntegers || kHoldsIntegers<Program, decltype(slot)>;
      TORCHOPS_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        elements[slot][i] =
            Element::fetch<kAny>(input.data, input.dtype, exists[i] ? at[i][slot] : 0);
      }
    });
    for_slots<Program, Role::kMaskIn>([&](auto slot) {
      const auto* bytes = static_cast<const unsigned char*>(args.operands[slot].data);
      TORCHOPS_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        frame.mask.part[i] = bytes[exists[i] ? at[i][slot] >> 3 : 0] >> (at[i][slot] & 7) & 1;
      }
    });
    for_slots<Program, Role::kInput, Role::kBroadcast>([&](auto slot) {
      const auto& input = args.operands[slot];
      frame[slot] = static_cast<T>(input.number);
      if (!input.data) return;
      TORCHOPS_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        elements[slot][i].template decode_to<kIntegers>(frame[slot].part[i], input.dtype);
      }
    });

    if constexpr (Program::kHasOrigin) frame[Program::kOrigin] = origin;
    Program::prepare(frame);
    Program::apply(frame);

    for_slots<Program, Role::kOutput>([&](auto slot) {
      const auto& output = args.operands[slot];
      if (!output.data) return;
      TORCHOPS_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (exists[i])
          Element::store<kIntegers>(output.data, output.dtype, at[i][slot], frame[slot].part[i]);
      }
    });
    for_slots<Program, Role::kReduced>([&](auto slot) {
      if (!args.operands[slot].data) return;
      TORCHOPS_UNROLL
      for (int i = 0; i < kLanes; ++i) sums[slot].add(exists[i] ? frame[slot].part[i] : 0);
    });
    // A program that writes a mask has no sums, so it has no outer axes, and a warp has 32 elements
    // in a row.
    for_slots<Program, Role::kMaskOut>([&](auto slot) {
      auto* bytes = static_cast<unsigned char*>(args.operands[slot].data);
      if (!bytes) return;
      TORCHOPS_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        const unsigned bits = __ballot_sync(kWholeWarp, exists[i] && frame.mask.part[i]);
        if (exists[i] && threadIdx.x % 8 == 0)
          bytes[at[i][slot] >> 3] = bits >> threadIdx.x % kWarp;
      }
    });
  };

  // The sum over the threads of one outer position, in the one whose turn is 0.
  __shared__ T exchange[kBlock];
  const int spacing = args.outer_is_fastest ? args.across : 1;
  const auto sum_of_turns = [&](T sum) {
#pragma unroll 1
    for (int half = along / 2; half > 0; half /= 2) {
      // Each thread hands its sum over once, so no cell is written after it was read.
      if (turn >= half && turn < 2 * half) exchange[threadIdx.x] = sum;
      __syncthreads();
      if (turn < half) sum += exchange[threadIdx.x + half * spacing];
    }
    __syncthreads();
    return sum;
  };
  const bool stores = turn == 0 && outer < args.outer;
  const auto place_of = [&](int slot) {
    return start[slot] + split * args.operands[slot].split_stride;
  };

  // The sample is the first step. See Note [Origins].
  if constexpr (Program::kHasOrigin) {
    step(0);
    origin = sum_of_turns(sums[Program::kSum].total()) / min(length, along * kLanes);
    if (stores) store_origin(args, place_of(Program::kSum), origin, length);
    if (turn == 0) exchange[threadIdx.x] = origin;
    __syncthreads();
    origin = exchange[threadIdx.x - turn * spacing];
    sums[Program::kSum] = sums[Program::kSquares] = {};
  }

#pragma unroll 1
  for (int done = 0; done < length; done += along * kLanes) step(done);

  for_slots<Program, Role::kReduced>([&](auto slot) {
    const auto& output = args.operands[slot];
    if (!output.data) return;
    const T sum = sum_of_turns(sums[slot].total());
    if (stores) Element::store(output.data, output.dtype, place_of(slot), sum);
  });
}

}  // namespace torchops::cuda
