// The kernels that a built-in program has.
#pragma once

#include "cuda/kernels.h"
#include "cuda/planes.cuh"
#include "cuda/rows.cuh"
#include "cuda/strided.cuh"

namespace torchops::cuda {

// In the strided loop, the general program of Note [Few kernels] stands in for the other shared
// ones. It has the same slots, and finds their parameters as the numbers of absent side operands.
template <class Program>
struct ForStrided : Tag<Program> {};
template <template <class, Join, bool> class Program, int kParams, Join kJoin, bool kSideParams>
struct ForStrided<Program<AnyWith<kParams>, kJoin, kSideParams>>
    : Tag<Program<Any, Join::kAny, true>> {};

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
  const auto find = [&](auto tag) {
    using Program = typename decltype(tag)::type;
    kernel = loop == Loop::kStrided     ? strided_instance<Program>(dtype)
             : dtype == DType::kFloat32 ? vector_instance<Program, DType::kFloat32>(loop)
             : dtype == DType::kFloat16 ? vector_instance<Program, DType::kFloat16>(loop)
                                        : vector_instance<Program, DType::kBFloat16>(loop);
  };
  if constexpr (kBackward) {
    visit_backward(program, find);
  } else {
    visit_forward(program, find);
  }
  return kernel;
}

}  // namespace torchops::cuda
