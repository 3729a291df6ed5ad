// A user's formula, as traced for one combination of dtypes and device. torchops/_elementwise/ has
// the graph, and is asked for each program and kernel when that is first needed.
#pragma once

#include "ops/formula/views.h"
#include "plan/plan.h"
#include "runtime/memo.h"

namespace torchops {

// A formula's *arguments* are the tensors that it is given. Its *inputs* are what a kernel sees:
// arguments, and views of them. Its *outputs* are its new results, and then the values that it
// writes to inputs.
constexpr size_t kMaxInputs = 20;  // and as many arguments
constexpr size_t kMaxResults = 4;
static_assert(2 * (kMaxInputs + kMaxResults) <= kMaxSlots);

// What a call gives besides its tensors.
struct Settings {
  c10::ArrayRef<double> numbers;
  at::IntArrayRef views;  // the description of each input's View; empty if each is an argument
};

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
  struct Input {
    std::string name;  // for errors
    at::ScalarType dtype;
    size_t argument;  // the one that it is, or is a view of
  };
  struct Write {
    size_t input;
    Set read_later;  // the inputs that the formula reads after its first write to this one
  };
  struct Output {
    at::ScalarType dtype;
    Set shaped_by;  // the inputs whose shapes broadcast to its own
    Set reaches;    // the inputs to which it passes a gradient
    Set made_from;  // the other outputs to which it passes one
  };

  int64_t serial;    // a number that no other Formula ever has
  std::string name;  // for errors
  c10::Device device = c10::kCPU;
  size_t arguments;
  std::vector<Input> inputs;
  std::vector<Output> outputs;
  std::vector<Write> writes;  // one for each of the last outputs
  Set saved_inputs;           // the inputs that a backward reads
  Set saved_outputs;          // the outputs that a backward reads
  Set nonlinear;              // the inputs whose gradients are not linear in those of the outputs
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

  size_t results() const { return outputs.size() - writes.size(); }
  Set arguments_of(Set of_inputs) const;
  Set inputs_of(Set of_arguments) const;
  // Each input's view, for arguments of these shapes. `words` are Settings::views.
  Views views(c10::ArrayRef<at::DimVector> shapes, at::IntArrayRef words) const;
  // The shape that these inputs broadcast to, given the views of all.
  at::DimVector broadcast(const Views& views, Set members) const;

  Effects effects(const Tensor& handle, Request request);
  // The kernel of a program, for these `broadcast` inputs and `pairs` of slots. Null if it cannot
  // be compiled.
  const void* kernel(const Tensor& handle, Request request, Set broadcast, Set pairs,
                     KernelKind kind, const RowShape& rows, DType dtype);

 private:
  Memo<std::array<int64_t, 2>, Effects> effects_;
  Memo<std::pair<std::array<int64_t, 5>, RowShape>, const void*> kernels_;
};

// The two passes, in passes.cpp. Each returns an empty list if a kernel cannot be compiled. The
// forward gives every output new memory. foreach.cpp has the calls that write to their inputs.
Tensors forward_pass(const Tensor& handle, at::TensorList arguments, const Settings& settings);
// `saved` has each argument, and then each output if any was saved. Those that were not are
// undefined, as is a gradient that does not exist, in `grads` and in the result. `shapes`, `wanted`
// and the result are by argument.
Tensors backward_pass(const Tensor& handle, at::TensorList saved, at::TensorList grads,
                      c10::ArrayRef<at::DimVector> shapes, const Settings& settings, Set wanted);

// Whether the kernels can take a call. Under a fake mode, even real tensors get the plain function.
bool can_fuse_formula(at::TensorList arguments);

}  // namespace torchops
