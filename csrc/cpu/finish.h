// A finishing launch on a CPU. It reads few values, so one copy serves every instruction set.
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <cmath>

#include "cpu/parallel.h"
#include "cpu/tuning.h"
#include "finisher.h"

namespace torchops::cpu {

struct Device {
  static double load(const AnyVector& vector, Index i) {
    return visit(vector, i, [](auto& element) { return static_cast<double>(element); });
  }
  static void store(const AnyVector& vector, Index i, double value) {
    visit(vector, i, [&](auto& element) { element = value; });
  }
  static double sqrt(double x) { return std::sqrt(x); }

 private:
  template <class Body>
  static TORCHOPS_INLINE auto visit(const AnyVector& vector, Index i, const Body& body)
      -> std::invoke_result_t<Body, float&> {
    const Index at = i * vector.stride;
    if (vector.dtype == DType::kFloat32) return body(static_cast<float*>(vector.data)[at]);
    if (vector.dtype == DType::kFloat64) return body(static_cast<double*>(vector.data)[at]);
    if (vector.dtype == DType::kFloat16) return body(static_cast<c10::Half*>(vector.data)[at]);
    return body(static_cast<c10::BFloat16*>(vector.data)[at]);
  }
};

template <class T, class Finisher>
void finish_results_as(const Finisher& finisher, int which, Index begin, Index end) {
  const Partials& partials = finisher.partials;
  const Job& job = finisher.jobs[which];
  for (Index result = begin; result < end; ++result) {
    const double origin = finisher.template origin<T>(result);
    Sums sum{};
    for (Index member = 0; member < job.members; ++member) {
      const Index total = result * job.result_stride + member * job.member_stride;
      Sums part{};
      for (Index term = 0; term < partials.terms; ++term) {
        part += finisher.term(origin, partials.at<T, Finisher::kFields>(total, term));
      }
      sum += finisher.template weighted<Device>(which, result, member, part);
    }
    finisher.template finish<Device>(which, result, origin, sum);
  }
}

// Makes some of one job's results. The partial sums are of `dtype`.
template <class Finisher>
void finish_results(const Finisher& finisher, DType dtype, int job, Index begin, Index end) {
  dtype == DType::kFloat64 ? finish_results_as<double>(finisher, job, begin, end)
                           : finish_results_as<float>(finisher, job, begin, end);
}

// Makes all the results of all jobs, on PyTorch's threads.
template <class Finisher>
void finish(const Finisher& finisher, DType dtype) {
  // A term takes as long as several elements of a loop do.
  constexpr Index kTermsGrain = kGrain / 8;
  for (int which = 0; which < Finishing::kJobs; ++which) {
    const Job& job = finisher.jobs[which];
    const Index terms = job.members * finisher.partials.terms;
    parallel_for(
        job.results, std::max<Index>(1, kTermsGrain / (terms + 1)),
        [&](Index begin, Index end) { finish_results(finisher, dtype, which, begin, end); });
  }
}

}  // namespace torchops::cpu
