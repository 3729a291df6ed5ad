// The part of the skeleton that writes a result into a tensor that exists: in place, or to `out`.
//
// Note [Writes under a mode]
// A dispatch mode may answer an op without running it, as selective checkpointing does from its
// cache. A write of ours could then be lost unnoticed. So under a mode a result is made in new
// memory and then copied, since modes know what to do with copy_.
#include "runtime/op.h"
#include "runtime/torch_private.h"

namespace torchops {
namespace {

// Refuses a destination that is immutable, overlaps itself, or partly overlaps an input.
void check_writable(const char* op, Named destination, const Inputs& inputs) {
  const auto& [name, written] = destination;
  check_mutable(op, destination);
  if (written.numel() == 0) return;
  check_distinct(op, destination);
  for (const Input& input : inputs) {
    const Tensor& read = *input.tensor;
    if (!read.defined() || is_exact_alias(read, written, input.dim)) continue;
    TORCH_CHECK(!may_overlap(region(read), region(written)), op, ": ", input.name, " (shape ",
                read.sizes(), ", strides ", read.strides(), ") partly overlaps ", name, " (shape ",
                written.sizes(), ", strides ", written.strides(),
                "), which is written; pass a clone of ", input.name);
  }
}

void check_no_gradient(const char* op, const char* name, const Tensor& tensor) {
  TORCH_CHECK(!at::GradMode::is_enabled() || !tensor.defined() || !tensor.requires_grad(), op,
              ": a call with out is not differentiable, but ", name,
              " requires grad; leave out `out`, or use torch.no_grad()");
}

// x.copy_(result). Under torch.func.functionalize that has no derivative, so there the result is
// added to -0.0, which changes no value.
Tensor assign(const Tensor& x, const Tensor& result) {
  const bool functional = x.key_set().has(c10::DispatchKey::Functionalize) &&
                          !x.key_set().has(c10::DispatchKey::Python) && is_float(x.scalar_type());
  return functional ? x.fill_(-0.0).add_(result) : x.copy_(result);
}

}  // namespace

Tensor Op::run_in_place() {
  const Tensor x = *inputs()[0].tensor;
  start();
  if (fuses()) {
    check_writable(name, {"x", *inputs_[0].tensor}, inputs_);
    // x is no longer the input if it was the pending result of a collective.
    if (x.is_same(*inputs_[0].tensor) && !torch_private::under_a_mode()) {
      run_fused(x);
      return x;
    }
  }
  check_mutable(name, {"x", x});
  return copy_result_to(x);
}

Tensor Op::copy_result_to(const Tensor& x) {
  const bool fused = fuses();
  const Tensor written = *inputs_[0].tensor;
  // As in run_fused, no backward may save x's storage. That of stock ops may save any input.
  for (size_t i = 0; i < inputs_.size(); ++i) {
    Tensor& tensor = *inputs_[i].tensor;
    if (!tensor.defined()) continue;
    if (fused && !(wanted && has(saved_inputs(), i))) continue;
    if (!fused || tensor.is_alias_of(written)) tensor = tensor.clone();
  }
  return assign(x, run()[0]);
}

void Op::check_out(const Tensor& out) {
  inputs_ = inputs();
  const c10::SymDimVector shape = result_sizes();
  check_present(name, {"out", out});
  check_memory(name, {"out", out});
  check_dense(name, {"out", out});
  check_device(name, {"out", out}, {inputs_[0].name, *inputs_[0].tensor});
  TORCH_CHECK(same_shape(out.sym_sizes(), shape), name, ": out has shape ", out.sym_sizes(),
              ", but the result has shape ", shape, ", and out is never resized");
  TORCH_CHECK(out.scalar_type() == result_type(), name, ": out is ",
              c10::getDtypeNames(out.scalar_type()).first, ", but the result is ",
              c10::getDtypeNames(result_type()).first);
  check_no_gradient(name, "out", out);
  check_mutable(name, {"out", out});
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (has(differentiable, i)) check_no_gradient(name, inputs_[i].name, *inputs_[i].tensor);
  }
}

Tensor Op::run_out(const Tensor& out, bool accumulate) {
  check_out(out);
  start();
  const Tensor onto = accumulate ? out : Tensor();
  if (!fuses(out)) return assign(out, run_reference(onto)[0]);
  check_writable(name, {"out", out}, inputs_);
  if (torch_private::under_a_mode()) return out.copy_(fused_forward({}, onto)[0]);
  fused_forward(out, onto);
  torch_private::bump_version(out);
  return out;
}

}  // namespace torchops
