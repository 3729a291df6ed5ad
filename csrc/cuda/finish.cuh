// A finishing launch on a GPU. A power of two of neighbouring threads share each result.
#pragma once

#include "cuda/thread.cuh"
#include "finisher.h"

namespace torchops::cuda {

struct Device {
  static TORCHOPS_INLINE double load(const AnyVector& vector, Index i) {
    return Element::fetch(vector.data, vector.dtype, i * vector.stride)
        .decode<double>(vector.dtype);
  }
  static TORCHOPS_INLINE void store(const AnyVector& vector, Index i, double value) {
    Element::store(vector.data, vector.dtype, i * vector.stride, value);
  }
  static TORCHOPS_INLINE void prefetch(const AnyVector& vector, Index i) {
    if (vector.data)
      cuda::prefetch(static_cast<char*>(vector.data) + i * vector.stride * size_of(vector.dtype));
  }
  static TORCHOPS_INLINE double sqrt(double x) { return ::sqrt(x); }
};

// The sum over `threads` neighbours in a warp, in the first of them.
TORCHOPS_INLINE Sums sum_in_warp(Sums sum, int threads) {
#pragma unroll 1
  for (int apart = threads / 2; apart > 0; apart /= 2) {
    sum += {__shfl_down_sync(kWholeWarp, sum.first, apart),
            __shfl_down_sync(kWholeWarp, sum.second, apart)};
  }
  return sum;
}

// The same in a block.
TORCHOPS_INLINE Sums sum_in_block(Sums sum, int threads) {
  __shared__ Sums of_warps[kLargestFinishBlock / kWarp];
  sum = sum_in_warp(sum, min(threads, kWarp));
  if (threads <= kWarp) return sum;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, warps = threads / kWarp;
  if (lane == 0) of_warps[warp] = sum;
  __syncthreads();
  return sum_in_warp(of_warps[(warp & -warps) + (lane & (warps - 1))], warps);
}

// The sum of every `threads`th term of a result, from number `turn` on. The terms of a single
// member are not weighted yet.
template <class T, class Finisher>
TORCHOPS_INLINE Sums sum_terms(const Finisher& finisher, int which, Index result, double origin,
                               int turn, int threads) {
  const Job& job = finisher.jobs[which];
  const Partials& partials = finisher.partials;
  const Index terms = job.members * partials.terms;
  // A batch is loaded before any of it is used. Past the end it repeats a term, which is dropped.
  Sums sum{};
#pragma unroll 1
  for (Index first = turn; first < terms; first += kFinishBatch * threads) {
    Index members[kFinishBatch];
    Partial<T, Finisher::kFields> batch[kFinishBatch];
    TORCHOPS_UNROLL
    for (int i = 0; i < kFinishBatch; ++i) {
      const Index at = min(first + i * threads, terms - 1);
      members[i] = job.members == 1 ? 0 : at / partials.terms;
      const Index total = result * job.result_stride + members[i] * job.member_stride;
      batch[i] = partials.at<T, Finisher::kFields>(total, at - members[i] * partials.terms);
    }
    TORCHOPS_UNROLL
    for (int i = 0; i < kFinishBatch; ++i) {
      Sums part = finisher.term(origin, batch[i]);
      if (job.members > 1)
        part = finisher.template weighted<Device>(which, result, members[i], part);
      if (first + i * threads < terms) sum += part;
    }
  }
  return sum;
}

// The partial sums are of kType.
template <class Finisher, DType kType>
__global__ void __launch_bounds__(kLargestFinishBlock)
    finish_kernel(const __grid_constant__ Finisher finisher) {
  using T = Compute<kType>;
  const int which = blockIdx.x >= finisher.jobs[0].blocks;
  const Job& job = finisher.jobs[which];
  const Index block = blockIdx.x - (which ? finisher.jobs[0].blocks : 0);
  const Index result = (block * blockDim.x + threadIdx.x) >> (__ffs(job.threads) - 1);
  const int turn = threadIdx.x & (job.threads - 1);
  const bool exists = result < job.results;
  if (exists && turn == 0) finisher.template prefetch<Device>(which, result);
  await_earlier_kernels(finisher.loop_follows);

  const double origin = exists ? finisher.template origin<T>(result) : 0;
  Sums sum = exists ? sum_terms<T>(finisher, which, result, origin, turn, job.threads) : Sums{};
  sum = sum_in_block(sum, job.threads);
  if (turn > 0 || !exists) return;
  if (job.members == 1) sum = finisher.template weighted<Device>(which, result, 0, sum);
  finisher.template finish<Device>(which, result, origin, sum);
}

}  // namespace torchops::cuda
