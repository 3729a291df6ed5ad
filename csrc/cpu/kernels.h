// The inner loops that this library has, by program and dtype. Each family adds its own, from a
// file of its folder whose name starts with `cpu`. That file is compiled for every instruction set.
#pragma once

#include "cpu/run_planes.h"
#include "plan/call.h"

namespace torchops::cpu {

// A program's inner loops for one dtype. Only some programs have the second.
struct Kernel {
  Run run;
  RunPlanes run_planes = nullptr;
};

void add_kernel(const ProgramInfo& program, DType dtype, Kernel kernel);

template <class Program, class T>
Kernel kernel_of() {
  if constexpr (Program::kSlowToStart) return {run<Program, T>, run_planes<Program, T>};
  return {run<Program, T>};
}

template <DType kType, class... Programs>
void add_kernels() {
  (add_kernel(kProgramInfo<Programs>, kType, kernel_of<Programs, TypeOf<kType>>()), ...);
}

// A variable of this type adds the programs in all four float types, as the library loads.
template <class... Programs>
struct Kernels {
  Kernels() {
    add_kernels<DType::kFloat16, Programs...>();
    add_kernels<DType::kBFloat16, Programs...>();
    add_kernels<DType::kFloat32, Programs...>();
    add_kernels<DType::kFloat64, Programs...>();
  }
};

// The kernel of the call's program, or else of its first fallback that has one. The call then gets
// the slots of that program.
Kernel find_kernel(Call& call);

}  // namespace torchops::cpu
