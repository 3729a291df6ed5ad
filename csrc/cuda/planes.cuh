// The planes loop: each warp takes one chunk of a plane, over which broadcast operands are
// constant. With a single plane, it serves the flat calls that have no kernel in flat.cuh.
#pragma once

#include "cuda/sweep.cuh"

namespace torchops::cuda {

template <class Program, DType kType>
__global__ void __launch_bounds__(kBlock, SweepShape<Program>::blocks)
    planes_kernel(const __grid_constant__ VectorArguments<Program> args) {
  using S = Sweep<Program, kType>;
  using T = Compute<kType>;
  constexpr int kLanes = S::kLanes;
  constexpr int kWidth = kWarp * kLanes;

  Index split = static_cast<Index>(block_of<Program>(args)) * blockDim.y + threadIdx.y;
  const Index plane = divide(split, args.tasks_per_row);
  if (plane >= args.outer) return;

  Index start[Program::kSlots];
  find_outer<Program>(args, plane, start);

  S sweep(args);
  const int in_warp = threadIdx.x * kLanes;
  const Index begin = split * args.chunk;
  const int length = args.inner - begin < args.chunk ? args.inner - begin : args.chunk;
  sweep.seek(
      [&](auto slot) { return start[slot] + (begin + in_warp) * args.operands[slot].lane_stride; });

  sweep.prefetch_batch(0, (length - in_warp + kWidth - 1) / kWidth);
  await_earlier_kernels(args.sum_follows);

  load_broadcast<Program>(args, start, sweep.frame);
  Program::prepare(sweep.frame);

  // The sample is the warp's first step. See Note [Origins].
  if constexpr (Program::kHasOrigin) {
    const int sample = min(length, kWidth);
    sweep.run(1, kLanes, lanes_of<kLanes>(sample - in_warp));
    const T mean = sum_of_warp(sweep.sums[Program::kSum]) / sample;
    sweep.frame[Program::kOrigin] = mean;
    sweep.clear_sums();
    const Index at = start[Program::kSum] + split * args.operands[Program::kSum].split_stride;
    if (threadIdx.x == 0) store_origin(args, at, mean, length);
  }

  // Planes of an odd size start inside a packet of a dense tensor. A short first part brings the
  // rest into line.
  int part = -static_cast<int>(plane * args.inner) & (kLanes - 1);
#pragma unroll 1
  for (int left = length; left > 0; left -= part, part = 0) {
    part = part == 0 ? left : min(part, left);
    const int steps = (part + kWidth - 1) / kWidth;
    sweep.run(steps, kLanes, lanes_of<kLanes>(part - (steps - 1) * kWidth - in_warp));
    sweep.skip(part);
  }

  for_slots<Program, Role::kReduced>([&](auto slot) {
    const auto& output = args.operands[slot];
    if (!output.data) return;
    const T sum = sum_of_warp(sweep.sums[slot]);
    if (threadIdx.x == 0) {
      Element::store(output.data, output.dtype, start[slot] + split * output.split_stride, sum);
    }
  });
}

}  // namespace torchops::cuda
