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

  Index split = static_cast<Index>(blockIdx.x) * blockDim.y + threadIdx.y;
  const Index plane = divide(split, args.tasks_per_row);
  if (plane >= args.outer) return;

  Index origin[Program::kSlots];
  find_outer<Program>(args, plane, origin);

  S sweep(args);
  const int in_warp = threadIdx.x * kLanes;
  const Index begin = split * args.chunk;
  const int length = args.inner - begin < args.chunk ? args.inner - begin : args.chunk;
  sweep.seek([&](auto slot) {
    return origin[slot] + (begin + in_warp) * args.operands[slot].lane_stride;
  });

  sweep.prefetch_batch(0, (length - in_warp + kWidth - 1) / kWidth);
  await_earlier_kernels(args.sum_follows);

  for_slots<Program, Role::kBroadcast>([&](auto slot) {
    const auto& operand = args.operands[slot];
    if (operand.data) {
      load_constant<Program>(slot, sweep.frame[slot], operand.data, operand.dtype, origin[slot]);
    } else {
      sweep.frame[slot] = static_cast<T>(operand.number);
    }
  });
  Program::prepare(sweep.frame);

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
    T sum = 0;
    TORCHOPS_UNROLL
    for (int i = 0; i < kLanes; ++i) sum += sweep.sums[slot].part[i];
    TORCHOPS_UNROLL
    for (int apart = kWarp / 2; apart > 0; apart /= 2) {
      sum += __shfl_down_sync(kWholeWarp, sum, apart);
    }
    if (threadIdx.x == 0) {
      Element::store(output.data, output.dtype, origin[slot] + split * output.split_stride, sum);
    }
  });
}

}  // namespace torchops::cuda
