// The inner loops that this library has, by program and dtype. Each family adds its own, from a
// file of its folder whose name starts with `cpu`. That file is compiled for every instruction set.
#pragma once

#include "cpu/row.h"
#include "cpu/run_planes.h"
#include "plan/call.h"

namespace torchops::cpu {

// A program's inner loops for one dtype. Only some programs have the second, and a row program
// has the third alone.
struct Kernel {
  Run run;
  RunPlanes run_planes = nullptr;
  RunRows run_rows = nullptr;
};

void add_kernel(const ProgramInfo& program, DType dtype, Kernel kernel);

template <class Program, class T>
Kernel kernel_of() {
  if constexpr (Program::kRowUse != RowUse::kNone) {
    return {nullptr, nullptr, run_rows<Program, T>};
  } else if constexpr (Program::kSlowToStart) {
    return {run<Program, T>, run_planes<Program, T>};
  } else {
    return {run<Program, T>};
  }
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

// The kernel that came with a generated program. For a built-in one, its own or else that of its
// first fallback that has one; the call then gets the slots of that program.
Kernel find_kernel(Call& call);

}  // namespace torchops::cpu
