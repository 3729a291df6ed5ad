// From tensors to a Call, and from there to a device's library.
#pragma once

#include <ATen/core/DimVector.h>
#include <c10/util/FunctionRef.h>

#include <list>

#include "runtime/checks.h"
#include "runtime/inspection.h"

namespace torchops {

inline bool has_work(const Tensor& tensor) { return !tensor.is_meta() && tensor.numel() > 0; }

// The dtypes that the loops read, in the order of DType.
inline constexpr std::array kScalarTypes = {at::kHalf, at::kBFloat16, at::kFloat, at::kDouble,
                                            at::kChar, at::kByte,     at::kInt,   at::kShort,
                                            at::kLong, at::kBool};

DType dtype_of(at::ScalarType type);

// A tensor's axes from the slowest to the fastest.
at::DimVector axis_order(const Tensor& tensor);

// The same for a row program, whose row is the last axis wherever that lies.
at::DimVector row_order(const Tensor& tensor);

// One pass over memory: a program, a tensor for each of its slots, and run(). The tensors must have
// been checked. One that is undefined, or that the program has no use for, is absent.
class Launch {
 public:
  // The loop covers the shape of `like` on its device, in the given order of axes, or else its own.
  Launch(const Label& label, const ProgramInfo& program, c10::ArrayRef<double> params,
         const Tensor& like, at::IntArrayRef order = {});
  // The same over any shape. Its operands are then given with_strides().
  Launch(const Label& label, const ProgramInfo& program, c10::ArrayRef<double> params,
         const Tensor& like, at::IntArrayRef shape, at::IntArrayRef order);
  // For a generated program, whose arithmetic is at least as wide as `narrowest`.
  Launch(const Label& label, c10::ArrayRef<Role> roles, c10::ArrayRef<double> params,
         at::ScalarType narrowest, c10::Device device, at::IntArrayRef shape,
         at::IntArrayRef order);

  // Names the program that will most likely differentiate this one. See Call::backward.
  void expect(const ProgramInfo& backward) { call_.backward = &backward; }
  // Puts a tensor in a slot, whose role says how it is used. It broadcasts to the loop's shape, or
  // is laid along `dim` if that is given. An absent broadcast operand reads as `number`.
  Launch& with(int slot, const Tensor& tensor, int64_t dim = kNoDim, double number = -0.0) {
    call_.operands[slot].number = number;
    if (tensor.defined() && call_.operands[slot].role != Role::kUnused) attach(slot, tensor, dim);
    return *this;
  }
  // The same for a tensor that starts `offset` elements in, with a stride for each axis of the
  // loop.
  Launch& with_strides(int slot, const Tensor& tensor, at::IntArrayRef strides,
                       int64_t offset = 0) {
    if (tensor.defined() && call_.operands[slot].role != Role::kUnused)
      attach(slot, tensor, strides, offset);
    return *this;
  }
  // Note [Pairs]
  // The even and the odd elements of a tensor, as in `x[..., ::2]` and `x[..., 1::2]`, would each
  // take the strided loop. Together they are one contiguous operand of twice the width. So a loop
  // is given them as integers, in the first one's slot, and the program takes those apart.
  //
  // Does that for each two neighbouring slots that allow it. Returns the first slot of each.
  Set join_pairs();
  // Of a row program: whether its rows are narrow enough for it to have reduced outputs.
  bool can_sum_columns() const;
  // `find` gives the kernel of a generated program. If it has none, run() only returns false.
  using FindKernel = c10::function_ref<const void*(KernelKind, const RowShape&, DType)>;
  bool run(FindKernel find = {});
  // In place of run(), on a GPU: has the kernel compiled meanwhile, for a like launch to come.
  void compile_ahead();

 private:
  friend class Batch;
  friend class TwoPasses;

  // The halves of run(). Only the second reads or writes a tensor.
  Plan prepare(FindKernel find);
  void start(Plan& plan);

  void attach(int slot, const Tensor& tensor, int64_t dim);
  void attach(int slot, const Tensor& tensor, at::IntArrayRef strides, int64_t offset);
  // Sets all of an operand but its strides.
  Operand& point_at(int slot, const Tensor& tensor);
  int64_t axis(size_t fastest_first) const { return order_[order_.size() - 1 - fastest_first]; }

  const Backend& backend_;
  Call call_;
  const Label label_;
  const c10::Device device_;
  const at::DimVector order_;
  at::ScalarType dtype_;
};

// Launches of generated programs that all wait for run(), so that nothing has been written if one
// of them is refused. Those of one kernel on contiguous tensors are then launched together.
class Batch {
 public:
  // Without `joins`, each launch stays one of its own.
  explicit Batch(bool joins) : joins_(joins && !forced().loop && !forced().block_size) {}

  // The program has this many `params`. Returns false if there is no kernel.
  bool add(Launch& launch, size_t params, Launch::FindKernel find);
  void run();

 private:
  struct List {
    Label label;
    c10::Device device;
    CallList calls;
  };

  bool joins_;
  std::list<std::pair<Launch, Plan>> singles_;
  std::list<List> lists_;
};

}  // namespace torchops
