// The rows loop: each thread takes one packet's columns, keeps their broadcast operands and sums in
// registers, and goes down the rows.
#pragma once

#include "cuda/sweep.cuh"

namespace torchops::cuda {

template <class Program, DType kType>
__global__ void __launch_bounds__(kBlock,
                                  Program::kSlowToStart ? kLongBlocks : SweepShape<Program>::blocks)
    rows_kernel(const __grid_constant__ VectorArguments<Program> args) {
  // The few blocks of long tasks have registers to spare, unless they evaluate a smooth function.
  using S = Sweep<Program, kType, Program::kSlowToStart && !Program::kApproximates>;
  using T = Compute<kType>;
  constexpr int kLanes = S::kLanes;
  using F = Format<kType, kLanes>;
  constexpr bool kIntegers = Program::kTakesIntegers;
  // One value per column passes through here, so that finding its address is done once per block.
  __shared__ __align__(16) T exchange[kBlock * kLanes];

  Index tile = block_of<Program>(args);
  const Index split = divide(tile, args.tasks_per_row);
  const Index first = tile * args.across;
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, threads = blockDim.x * blockDim.y;
  const int columns = args.outer - first < args.across ? args.outer - first : args.across;

  S sweep(args);
  const Index column = first + threadIdx.x * kLanes;
  const Index top = split * args.chunk;
  const int rows = args.inner - top < args.chunk ? args.inner - top : args.chunk;
  const int down = blockDim.y;
  const int steps = (rows + down - 1 - threadIdx.y) >> (__ffs(down) - 1);
  const int warp_row = threadIdx.y;
  const Index row = top + (reverses<Program>(args) ? rows - 1 - warp_row : warp_row);
  Index offsets[Program::kSlots];
  if (args.has_blocks) find_outer<Program>(args, column, offsets);
  sweep.seek([&](auto slot) {
    const auto& operand = args.operands[slot];
    return row * operand.stride[0] +
           (args.has_blocks ? offsets[slot] : column * operand.lane_stride);
  });
  const int lanes = lanes_of<kLanes>(args.outer - column);
  const Index last = (top + threadIdx.y + (steps - 1) * down) * args.outer + column;
  const int last_lanes = min(lanes, lanes_of<kLanes>(args.numel - last));
  // Memory is kept busy while the broadcast operands arrive.
  sweep.prefetch_batch(0, lanes == 0 ? 0 : steps - (last_lanes == 0));

  // Whether the block's columns lie along the first outer axis alone, and so are evenly spaced.
  Index within = first;
  if (args.rank > 2) divide(within, args.axes[1]);
  const bool in_line = within + columns <= args.axes[1].size;
  // With few rows, each column has one thread, and broadcast operands and sums are much of the
  // traffic. This finds the thread's columns of one if they make a packet, and gives null
  // otherwise.
  const bool alone = !Program::kSlowToStart && in_line && down == 1;
  const auto packet_of = [&](auto slot, Index start) -> char* {
    const auto& operand = args.operands[slot];
    char* const own = static_cast<char*>(operand.data) + start * F::kSize;
    const bool fits = alone && columns % kLanes == 0 && operand.dtype == kType;
    return fits && operand.stride[1] == 1 && F::is_aligned(own) ? own + threadIdx.x * kPacketBytes
                                                                : nullptr;
  };
  // Calls body(i, sum) with the block's sum for each of its columns, which one thread gets.
  const auto for_column_sums = [&](const typename S::V& sums, const auto& body) {
    TORCHOPS_UNROLL
    for (int i = 0; i < kLanes; ++i) exchange[thread * kLanes + i] = sums.part[i];
    __syncthreads();
#pragma unroll 1
    for (int i = thread; i < columns; i += threads) {
      T sum = T(0) + exchange[i];
      if (down > 1) {
        TORCHOPS_UNROLL
        for (int y = 1; y < kWarps; ++y) sum += y < down ? exchange[y * args.across + i] : 0;
      }
      body(i, sum);
    }
    __syncthreads();
  };
  // Hands each thread its own columns of `exchange`.
  const auto take_columns = [&](typename S::V& values) {
    TORCHOPS_UNROLL
    for (int i = 0; i < kLanes; ++i) values.part[i] = exchange[threadIdx.x * kLanes + i];
    __syncthreads();
  };

  // With several broadcast operands, each thread loads one column of all at once, so that their
  // latencies overlap. That is its own if a packet's columns share their values, and otherwise one
  // for `exchange`.
  constexpr bool kLoadsEarly = kSlotCount<Program, Role::kBroadcast> > 1;
  const bool uniform = kLoadsEarly && args.packets_are_uniform;
  if constexpr (kLoadsEarly) {
    const int own = uniform ? threadIdx.x * kLanes : thread;
    find_outer<Program>(args, first + min(own, columns - 1), offsets);
  }
  await_earlier_kernels(args.sum_follows);
  Element early[Program::kSlots];
  for_slots<Program, Role::kBroadcast>([&](auto slot) {
    const auto& operand = args.operands[slot];
    if (!kLoadsEarly || !operand.data || alone || kHoldsIntegers<Program, decltype(slot)>) return;
    early[slot] = Element::fetch<kIntegers>(operand.data, operand.dtype, offsets[slot]);
  });

  for_slots<Program, Role::kBroadcast>([&](auto slot) {
    const auto& operand = args.operands[slot];
    sweep.frame[slot] = static_cast<T>(operand.number);
    if (!operand.data) return;
    if constexpr (kHoldsIntegers<Program, decltype(slot)>) {  // which `exchange` cannot hold
      TORCHOPS_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        const Index at = outer_offset(args, slot, min(column + i, args.outer - 1));
        Element::fetch<true>(operand.data, operand.dtype, at)
            .template decode_to<true>(sweep.frame[slot].part[i], operand.dtype);
      }
      return;
    }
    if (alone) {
      const Index start = outer_offset(args, slot, first);
      if (const char* packet = packet_of(slot, start)) {
        if (lanes > 0) F::decode(F::load(packet), sweep.frame[slot]);
        return;
      }
      Element elements[kLanes];
      TORCHOPS_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        const int own = min(static_cast<int>(threadIdx.x) * kLanes + i, columns - 1);
        elements[i] =
            Element::fetch<kIntegers>(operand.data, operand.dtype, start + own * operand.stride[1]);
      }
      TORCHOPS_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        sweep.frame[slot].part[i] = elements[i].template decode<T, kIntegers>(operand.dtype);
      }
      return;
    }
    if constexpr (kLoadsEarly) {
      const T loaded = early[slot].template decode<T, kIntegers>(operand.dtype);
      sweep.frame[slot] = loaded;
      if (uniform) return;
      exchange[thread] = loaded;
    }
#pragma unroll 1
    for (int i = thread + kLoadsEarly * threads; i < args.across; i += threads) {
      const Index at = outer_offset(args, slot, first + min(i, columns - 1));
      exchange[i] = Element::fetch<kIntegers>(operand.data, operand.dtype, at)
                        .template decode<T, kIntegers>(operand.dtype);
    }
    __syncthreads();
    if constexpr (!kHoldsIntegers<Program, decltype(slot)>) take_columns(sweep.frame[slot]);
  });
  Program::prepare(sweep.frame);

  // Takes up to `most` of the `left` steps that remain.
  const auto run = [&](int left, int most) {
    if (left > 0) sweep.run(min(left, most), lanes, left <= most ? last_lanes : lanes);
  };
  // The sample is each warp's first rows. See Note [Origins].
  if constexpr (Program::kHasOrigin) {
    const int sample = (rows - 1) / (down * Program::kSampleRatio) + 1;
    run(steps, sample);
    for_column_sums(sweep.sums[Program::kSum], [&](int i, T sum) {
      // The elements in the column's first `count` rows. The last row of all may be short.
      const auto present = [&](int count) {
        return count - ((top + count - 1) * args.outer + first + i >= args.numel);
      };
      exchange[i] = sum / max(present(min(rows, sample * down)), 1);
      const Index at = split * args.operands[Program::kSum].split_stride +
                       outer_offset(args, Program::kSum, first + i);
      store_origin(args, at, exchange[i], present(rows));
    });
    take_columns(sweep.frame[Program::kOrigin]);
    sweep.clear_sums();
  }

  // A long task adds up one chain at a time. The sums of the chains wait in shared memory, since
  // registers are short.
  constexpr int kSums = kSlotCount<Program, Role::kReduced>;
  if constexpr (Program::kSlowToStart && kSums > 0) {
    __shared__ T earlier[kSums * kLanes][kBlock];
    constexpr int kChain = chain_length(kLanes);
#pragma unroll 1
    for (int done = 0; done < steps; done += kChain) {
      sweep.clear_sums();
      run(steps - done, kChain);
      sweep.advance(kChain);
      for_slots<Program, Role::kReduced>([&](auto slot) {
        constexpr int kFirst = kSlotCount<Program, Role::kReduced, decltype(slot)::value> * kLanes;
        TORCHOPS_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          if (done > 0) sweep.sums[slot].part[i] += earlier[kFirst + i][thread];
          earlier[kFirst + i][thread] = sweep.sums[slot].part[i];
        }
      });
    }
  } else {
    run(steps, steps);
  }
  if (Program::kSlowToStart && args.finisher_follows) let_next_kernel_start();

  for_slots<Program, Role::kReduced>([&](auto slot) {
    const auto& output = args.operands[slot];
    if (!output.data) return;
    const Index start =
        split * output.split_stride + (in_line ? outer_offset(args, slot, first) : 0);
    if (char* packet = packet_of(slot, start)) {
      if (lanes > 0) F::store(packet, F::encode(sweep.sums[slot]));
      return;
    }
    for_column_sums(sweep.sums[slot], [&](int i, T sum) {
      const Index at = in_line ? i * output.stride[1] : outer_offset(args, slot, first + i);
      Element::store(output.data, output.dtype, start + at, sum);
    });
  });
}

}  // namespace torchops::cuda
