// The kernels that a built-in program has.
#pragma once

#include "cuda/kernels.h"
#include "cuda/planes.cuh"
#include "cuda/rows.cuh"
#include "cuda/strided.cuh"

namespace torchops::cuda {

// The lean programs of Note [Few kernels] would gain nothing in the strided loop. The general ones
// have the same slots, and find their parameters as the numbers of absent side operands.
template <class Program>
struct ForStrided : Tag<Program> {};
template <template <class, Join, bool> class Program>
struct ForStrided<Program<Any, Join::kNone, false>> : Tag<Program<Any, Join::kAny, true>> {};

template <class Given>
const void* strided_instance(DType dtype) {
  using Program = typename ForStrided<Given>::type;
  return reinterpret_cast<const void*>(
      dtype == DType::kFloat64   ? strided_kernel<Program, double, false>
      : dtype == DType::kFloat32 ? strided_kernel<Program, float, false>
                                 : strided_kernel<Program, float, Program::kApproximates>);
}

template <class Program, DType kType>
const void* vector_instance(Loop loop) {
  return reinterpret_cast<const void*>(loop == Loop::kRows ? rows_kernel<Program, kType>
                                                           : planes_kernel<Program, kType>);
}

template <bool kBackward>
const void* instance(const ProgramId& program, Loop loop, DType dtype) {
  const void* kernel = nullptr;
  visit_program<kBackward>(program, [&](auto tag) {
    using Program = typename decltype(tag)::type;
    kernel = loop == Loop::kStrided     ? strided_instance<Program>(dtype)
             : dtype == DType::kFloat32 ? vector_instance<Program, DType::kFloat32>(loop)
             : dtype == DType::kFloat16 ? vector_instance<Program, DType::kFloat16>(loop)
                                        : vector_instance<Program, DType::kBFloat16>(loop);
  });
  return kernel;
}

}  // namespace torchops::cuda
