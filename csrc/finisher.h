// A finisher is to a finishing launch what a program is to a loop. The launch adds up the partial
// sums of two reduced outputs in float64, and the finisher makes its results from them.
//
// A finisher derives from Finishing, and has a `header` as a program does. It also has:
//
//   kFields                              the number of values in a partial sum
//   prefetch(job, result)                asks a GPU for what finish() will read
//   origin(result)                       a number that all of a result's terms need
//   term(origin, partial)                what one partial sum adds to its total
//   weighted(job, result, member, sums)  what a total, or any part of it, adds to its result
//   finish(job, result, origin, sums)    writes a result
//   solve(result, origin, sums)          the first job's two values, which the second pass reads
//
// Those that touch a vector take a Device, which has load(), store() and sqrt().
#pragma once

#include "common.h"

namespace torchops {

struct Sums {
  double first, second;

  TORCHOPS_INLINE void operator+=(const Sums& other) {
    first += other.first;
    second += other.second;
  }
};

struct TwoValues {
  double first, second;
};

// A vector of any float dtype. `data` is null if it is absent.
struct AnyVector {
  void* data;
  DType dtype;
  Index stride;
};

// What one task leaves for one outer position: a value of the compute type for each reduced output.
// It is aligned so that a GPU loads it at once.
template <class T, int kFields>
struct alignas(kFields * sizeof(T)) Partial {
  T field[kFields];
};

// What a loop has left: `terms` partial sums for each element, or total, of its reduced outputs.
struct Partials {
  void* data;
  Index terms;
  Index total_stride, term_stride;

  template <class T, int kFields>
  TORCHOPS_INLINE Partial<T, kFields> at(Index total, Index term) const {
    const T* const first = static_cast<const T*>(data) + total * total_stride + term * term_stride;
    return *reinterpret_cast<const Partial<T, kFields>*>(first);
  }
};

// One way of grouping the totals into results. Result r has `members` totals, which start at
// r * result_stride and are member_stride apart.
struct Job {
  Index results = 0, result_stride = 1;
  Index members = 1, member_stride = 1;
  // A GPU's launcher sets these: the threads that share a result, and the blocks of the job.
  int threads = 0;
  unsigned blocks = 0;
};

struct Finishing {
  static constexpr int kJobs = 2;

  Partials partials{};
  Job jobs[kJobs];
  // Whether one of our loops is launched next. See Note [Programmatic dependent launch].
  bool loop_follows = false;
};

}  // namespace torchops
