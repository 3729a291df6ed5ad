// A finishing launch on a GPU. A power of two of neighbouring threads share each result.
#pragma once

#include "cuda/thread.cuh"
#include "finisher.h"

namespace torchops::cuda {

struct Device {
  static TORCHOPS_INLINE double load(const AnyVector& vector, Index i) {
    return Element::fetch(vector.data, vector.dtype, i * vector.stride).decode<double>(vector.dtype);
  }
  static TORCHOPS_INLINE void store(const AnyVector& vector, Index i, double value) {
    Element::store(vector.data, vector.dtype, i * vector.stride, value);
  }
  static TORCHOPS_INLINE double sqrt(double x) { return ::sqrt(x); }
};

// The sum of the sums of `threads` neighbours, in the first of them. Called by the whole block.
TORCHOPS_INLINE Sums sum_of_neighbours(Sums sum, int threads) {
  __shared__ Sums of_warps[kWarps];
#pragma unroll 1
  for (int apart = min(threads, kWarp) / 2; apart > 0; apart /= 2) {
    sum += {__shfl_down_sync(kWholeWarp, sum.first, apart),
            __shfl_down_sync(kWholeWarp, sum.second, apart)};
  }
  if (threads <= kWarp) return sum;
  const int warp = threadIdx.x / kWarp;
  if (threadIdx.x % kWarp == 0) of_warps[warp] = sum;
  __syncthreads();
  for (int i = 1; (threadIdx.x & (threads - 1)) == 0 && i < threads / kWarp; ++i) sum += of_warps[warp + i];
  return sum;
}

// The partial sums are of kType.
template <class Finisher, DType kType>
__global__ void __launch_bounds__(kBlock) finish_kernel(const __grid_constant__ Finisher finisher) {
  using T = Compute<kType>;
  const int which = blockIdx.x >= finisher.jobs[0].blocks;
  const Job& job = finisher.jobs[which];
  const Partials& partials = finisher.partials;
  const Index block = blockIdx.x - (which ? finisher.jobs[0].blocks : 0);
  const Index result = (block * kBlock + threadIdx.x) >> (__ffs(job.threads) - 1);
  const int turn = threadIdx.x & (job.threads - 1);
  const Index terms = result < job.results ? job.members * partials.terms : 0;
  await_earlier_kernels(finisher.loop_follows);

  // A batch is loaded before any of it is used. Past the end it repeats a term, which is dropped.
  Sums sum{};
#pragma unroll 1
  for (Index first = turn; first < terms; first += kFinishBatch * job.threads) {
    Index totals[kFinishBatch];
    Sums batch[kFinishBatch];
    TORCHOPS_UNROLL
    for (int i = 0; i < kFinishBatch; ++i) {
      const Index at = min(first + i * job.threads, terms - 1);
      const Index member = job.members == 1 ? 0 : at / partials.terms;
      totals[i] = result * job.result_stride + member * job.member_stride;
      batch[i] = finisher.term(totals[i], partials.at<T>(totals[i], at - member * partials.terms));
    }
    TORCHOPS_UNROLL
    for (int i = 0; i < kFinishBatch; ++i) {
      const Sums part = finisher.template weighted<Device>(which, totals[i], batch[i]);
      if (first + i * job.threads < terms) sum += part;
    }
  }
  sum = sum_of_neighbours(sum, job.threads);
  if (turn == 0 && result < job.results) finisher.template finish<Device, T>(which, result, sum);
}

}  // namespace torchops::cuda
