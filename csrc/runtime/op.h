// The skeleton of every op. It chooses the path of a call, writes to destinations, and saves and
// restores what a backward needs. A family fills in the virtual functions, in a class that derives
// from Differentiable (runtime/autograd.h).
//
// It is defined in op.cpp, destination.cpp, saving.cpp and backward.cpp.
#pragma once

#include <c10/util/flat_hash_map.h>

#include "runtime/checks.h"
#include "runtime/inspection.h"
#include "runtime/record.h"

namespace torchops {

// A tensor argument of an op. The tensor is undefined if the argument is absent.
struct Input {
  const char* name;  // as the user knows it
  Tensor* tensor;
  int64_t dim = kNoDim;  // the axis that it is laid along, counted from 0
};
using Inputs = c10::SmallVector<Input, 8>;
// What an autograd node stores besides saved tensors.
using SavedData = ska::flat_hash_map<std::string, c10::IValue>;

// One call, whose arguments have been checked.
//
// A public op is a composite around one of the run functions. So tracers see the reference or the
// helper ops, and never the public op. A backward gets a new Op, made from what the forward saved.
class Op {
 public:
  const char* name = "torchops";  // for errors

  // The three places where a result can go: new memory, the first input, and `out`.
  Tensors run();
  Tensor run_in_place();
  Tensor run_out(const Tensor& out, bool accumulate);
  // Checks `out` as far as that can be done without its address.
  void check_out(const Tensor& out);

 protected:
  // What every family defines.

  virtual Inputs inputs() = 0;
  virtual Label label() const = 0;
  // The results in stock ops. If `onto` is defined, the result is added to it.
  virtual Tensors reference(const Tensor& onto) = 0;
  // The results from the kernels. If `out` is defined, the result is written there. If any gradient
  // is `wanted`, this also leaves in `extras` what the backward needs besides inputs.
  virtual Tensors fused_forward(const Tensor& out, const Tensor& onto) = 0;
  // A gradient for each input, from the kernels. An empty list means that there is no kernel.
  virtual Tensors fused_backward(at::TensorList grads) = 0;

  // What a family may change.

  // The inputs that the backward reads. The others are undefined there.
  virtual Set saved_inputs() const { return kEvery; }
  // Names to `record` each member, other than a tensor, that the backward reads.
  virtual void fields(Record& /*record*/) {}
  // A gradient for each input, in stock ops, which can be differentiated, batched or traced in
  // turn. The engine casts each to its input's dtype.
  virtual Tensors reference_backward(at::TensorList grads);
  // What `out` must have. By default, it is what the first input has.
  virtual c10::SymDimVector result_sizes() {
    return c10::SymDimVector(inputs_[0].tensor->sym_sizes());
  }
  virtual at::ScalarType result_type() { return inputs_[0].tensor->scalar_type(); }
  // A call in place for which no kernel may write to `x`. It makes the result apart, and copies it.
  virtual Tensor copy_result_to(const Tensor& x);

  bool has_kernels = true;       // if false, the call takes the reference path
  Set differentiable = kEvery;   // the inputs that can have a gradient
  Set recorded_shapes = kEvery;  // the inputs whose shapes the backward needs

  // What the skeleton gives a family.

  Set wanted = 0;  // the inputs that need a gradient
  Tensors extras;  // saved tensors that are not inputs, such as a mask, a result or statistics
  // In a backward: each input's dtype and shape, as the forward saw them. An absent one has none.
  c10::SmallVector<MaybeType, 8> dtypes;
  c10::SmallVector<at::DimVector, 8> shapes;

  MaybeType gradient_type(size_t i) const { return has(wanted, i) ? dtypes[i] : std::nullopt; }
  // Starts a call: takes the inputs, waits for any that a collective still writes, and finds
  // `wanted`. The run functions do this themselves.
  void start();
  // Chooses the path of a started call: true for the kernels, and false for the reference.
  bool fuses(const Tensor& out = {}) const;
  // Runs a started call with the kernels, in place if `x` is defined.
  Tensors run_fused(const Tensor& x = {});
  // Puts zeros, of at least the `narrowest` dtype, in place of each input that was not saved. No
  // gradient depends on their values.
  void fill_unsaved_inputs(c10::Device device, at::ScalarType narrowest = at::kBool);
  // Lets autograd differentiate reference() by these inputs, in float32 or wider.
  Tensors differentiate_reference(at::TensorList grads, Set by);

  // The halves of the autograd node that need none of autograd's headers.

  // Runs fused_forward under a node with an edge to each of `present`, in place if `x` is defined.
  virtual Tensors run_under_node(at::TensorList present, const Tensor& x) = 0;
  // Writes the record to `data`, and returns the tensors to save.
  Tensors save(SavedData& data);
  void load(const SavedData& data, c10::function_ref<bool(size_t edge)> is_wanted);
  // Returns a gradient for each edge.
  Tensors run_backward(std::vector<Tensor>& grads, std::vector<Tensor> saved,
                       const SavedData& data);

 private:
  Tensors run_reference(const Tensor& onto);
  // Names to `record` the skeleton's own members, and then the family's.
  void all_fields(Record& record);
  void check_versions(const SavedData& data, at::TensorList unpacked) const;

  Inputs inputs_;      // from inputs(), as the call or its backward starts
  Set saved_set_ = 0;  // the inputs that were saved: those of saved_inputs() that are present
};

}  // namespace torchops
