// The kernels that nvcc compiles with the library, so that common calls never wait for NVRTC. They
// are the same kernels: torchops/_kernels/gpu.py only looks here first. A family may list its own,
// in a .cu file of its folder.
#pragma once

#include <initializer_list>

#include "cuda/finish.cuh"
#include "cuda/flat.cuh"
#include "cuda/on_chip.cuh"
#include "cuda/planes.cuh"
#include "cuda/rows.cuh"
#include "cuda/strided.cuh"
#include "plan/plan.h"

namespace torchops::cuda {

// `stub` is the host's function for a kernel, whose template arguments are `types` and `dtype`.
void add_stub(KernelKind kind, std::initializer_list<const std::type_info*> types, DType dtype,
              const void* stub);

template <class Program, DType kType, KernelKind kKind>
auto stub_of() {
  if constexpr (kKind == KernelKind::kFlat) return flat_kernel<Program, kType>;
  if constexpr (kKind == KernelKind::kRows) return rows_kernel<Program, kType>;
  if constexpr (kKind == KernelKind::kPlanes) return planes_kernel<Program, kType>;
  if constexpr (kKind == KernelKind::kStrided) return strided_kernel<Program, kType>;
  if constexpr (kKind == KernelKind::kFinish) return finish_kernel<Program, kType>;
}

template <class Program, DType kType, KernelKind... kKinds>
void precompile() {
  (add_stub(kKinds, {&typeid(Program)}, kType,
            reinterpret_cast<const void*>(stub_of<Program, kType, kKinds>())),
   ...);
}

template <class First, class Finisher, class Second, DType kType>
void precompile_on_chip() {
  add_stub(KernelKind::kOnChip, {&typeid(First), &typeid(Finisher), &typeid(Second)}, kType,
           reinterpret_cast<const void*>(on_chip_kernel<First, Finisher, Second, kType>));
}

}  // namespace torchops::cuda
