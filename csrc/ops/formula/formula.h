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

// One program of a formula. Its slots are the inputs, then the outputs or their gradients, then the
// gradients of the inputs, and last the outputs that were saved, if any were.
struct Request {
  Set outputs;  // the outputs that it computes, or whose gradients it reads
  Set wanted;   // the inputs that need a gradient; empty in a forward
};

// The slots that a program reads, and those that it writes.
struct Effects {
  Set reads, writes;
};

class Formula {
 public:
  struct Output {
    at::ScalarType dtype;
    Set shaped_by;  // the inputs whose shapes broadcast to its own
    Set reaches;    // the inputs to which it passes a gradient
    Set made_from;  // the other outputs to which it passes one
  };

  int64_t serial;    // a number that no other Formula ever has
  std::string name;  // for errors
  c10::Device device = c10::kCPU;
  std::vector<at::ScalarType> inputs;
  std::vector<Output> outputs;
  Set saved_inputs;   // the inputs that a backward reads
  Set saved_outputs;  // the outputs that a backward reads
  Set nonlinear;      // the inputs whose gradients are not linear in those of the outputs
  bool in_float64;
  bool contiguous;  // whether the outputs must be, whatever the layout of the inputs
  size_t params;    // how many of a call's numbers are for the kernel

  // Note [Handles]
  // A tensor with no elements owns the Formula, and its Python object refers to the graph. Python
  // and autograd nodes can both own that, and the last to let go frees all.
  static Formula& of(const Tensor& handle);
  // Nodes and helper ops find the handle by its serial, since compiled autograd and fake modes put
  // a fake tensor in place of a real one.
  static Tensor handle_of(int64_t serial);

  // The shape that these inputs broadcast to, given the shapes of all.
  at::DimVector broadcast(c10::ArrayRef<at::DimVector> shapes, Set members) const;

  Effects effects(const Tensor& handle, Request request);
  // The kernel of a program, for these `broadcast` inputs. Null if it cannot be compiled.
  const void* kernel(const Tensor& handle, Request request, Set broadcast, KernelKind kind,
                     DType dtype);

 private:
  Memo<std::array<int64_t, 2>, Effects> effects_;
  Memo<std::array<int64_t, 4>, const void*> kernels_;
};

// The two passes, in passes.cpp. Each returns an empty list if a kernel cannot be compiled.
Tensors forward_pass(const Tensor& handle, at::TensorList inputs, c10::ArrayRef<double> numbers);
// `saved` has each input, and then each output if any was saved. Those that were not are undefined,
// as is a gradient that does not exist, in `grads` and in the result. `shapes` are the inputs'.
Tensors backward_pass(const Tensor& handle, at::TensorList saved, at::TensorList grads,
                      c10::ArrayRef<at::DimVector> shapes, c10::ArrayRef<double> numbers,
                      Set wanted);

}  // namespace torchops
