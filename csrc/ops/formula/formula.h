// A user's formula, as traced for one combination of dtypes and device. torchops/_elementwise/ has
// the graph, and is asked for each program and kernel when that is first needed.
#pragma once

#include <ATen/core/DimVector.h>

#include "plan/plan.h"
#include "runtime/checks.h"
#include "runtime/memo.h"

namespace torchops {

constexpr size_t kMaxInputs = 8;
constexpr size_t kMaxOutputs = 4;
static_assert(2 * kMaxInputs + kMaxOutputs <= kMaxSlots);

// A set of inputs or of outputs, one bit each.
using Set = int64_t;
constexpr bool has(Set set, size_t member) { return set >> member & 1; }
constexpr Set only(size_t member) { return Set{1} << member; }

// One program of a formula. Its slots are the inputs, then the outputs or their gradients, then the
// gradients of the inputs, and last the outputs that were saved, if any were.
struct Request {
  Set outputs;
  Set wanted;  // the inputs whose gradients are; none for a forward
};

struct Effects {
  Set reads;   // slots
  Set writes;  // slots
};

class Formula {
 public:
  struct Output {
    at::ScalarType dtype;
    Set shaped_by;  // the inputs whose shapes broadcast to its own
    Set reaches;    // the inputs to which it passes a gradient
    Set made_from;  // the other outputs to which it does
  };

  int64_t serial;    // never that of another
  std::string name;  // for errors
  c10::Device device = c10::kCPU;
  std::vector<at::ScalarType> inputs;
  std::vector<Output> outputs;
  Set held;       // the inputs that a backward reads
  Set saved;      // the outputs that a backward reads
  Set nonlinear;  // the inputs whose gradients are not linear in those of the outputs
  bool in_float64;
  bool contiguous;  // whether the outputs must be, whatever the layout of the inputs
  size_t params;    // how many of a call's numbers are for the kernel

  // Note [Handles]
  // A tensor with no elements owns the Formula, and its Python object refers to the graph. Python
  // and autograd nodes can both hold that, and the last to let go frees all.
  static Formula& of(const Tensor& handle);
  // For a node, which compiled autograd gives a fake tensor in place of the handle that it holds.
  static Tensor handle_of(int64_t serial);

  Effects effects(const Tensor& handle, Request request);
  // Null if it cannot be compiled. `sides` are the inputs that are broadcast.
  const void* kernel(const Tensor& handle, Request request, Set sides, KernelKind kind,
                     DType dtype);

 private:
  Memo<std::array<int64_t, 2>, Effects> effects_;
  Memo<std::array<int64_t, 4>, const void*> kernels_;
};

}  // namespace torchops
