#include "runtime/destination.h"

#include "plan/overlap.h"
#include "runtime/torch_private.h"

namespace torchops {
namespace {

Region region(const Tensor& tensor) {
  Region region{reinterpret_cast<intptr_t>(tensor.const_data_ptr()), tensor.element_size(), {}};
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
    region.spans.push_back({tensor.size(axis), tensor.stride(axis) * tensor.element_size()});
  }
  return region;
}

bool is_exact_alias(const Tensor& operand, std::optional<int64_t> dim, const Tensor& of) {
  if (operand.const_data_ptr() != of.const_data_ptr() || operand.dtype() != of.dtype())
    return false;
  for (int64_t axis = 0; axis < of.dim(); ++axis) {
    if (of.size(axis) > 1 && broadcast_stride(operand, dim, of.dim(), axis) != of.stride(axis))
      return false;
  }
  return true;
}

}  // namespace

void check_out(const char* op, const Tensor& out, c10::SymIntArrayRef shape, at::ScalarType dtype,
               Named lead) {
  check_present(op, {"out", out});
  check_memory(op, {"out", out});
  check_dense(op, {"out", out});
  check_device(op, {"out", out}, lead);
  TORCH_CHECK(same_shape(out.sym_sizes(), shape), op, ": out has shape ", out.sym_sizes(),
              ", but the result has shape ", shape, ", and out is never resized");
  TORCH_CHECK(out.scalar_type() == dtype, op, ": out is ",
              c10::getDtypeNames(out.scalar_type()).first, ", but the result is ",
              c10::getDtypeNames(dtype).first);
  check_no_gradient(op, {"out", out});
  check_mutable(op, {"out", out});
}

void check_no_gradient(const char* op, Named operand) {
  TORCH_CHECK(!at::GradMode::is_enabled() || !requires_grad(operand.tensor), op,
              ": a call with out is not differentiable, but ", operand.name,
              " requires grad; leave out `out`, or use torch.no_grad()");
}

void check_mutable(const char* op, Named destination) {
  const auto& [name, tensor] = destination;
  TORCH_CHECK(!tensor.is_inference() || c10::InferenceMode::is_enabled() || !is_in_storage(tensor),
              op, ": cannot write to ", name,
              ", which is an inference tensor outside InferenceMode; pass a clone");
}

void check_writable(const char* op, Named destination) {
  const auto& [name, tensor] = destination;
  check_mutable(op, destination);
  TORCH_CHECK(tensor.numel() == 0 || tensor.is_non_overlapping_and_dense() ||
                  !may_overlap_itself(region(tensor)),
              op, ": cannot write to ", name, ", which overlaps itself (shape ", tensor.sizes(),
              ", strides ", tensor.strides(), "); pass a clone");
}

void check_apart(const char* op, Named operand, std::optional<int64_t> dim, Named destination) {
  const Tensor &read = operand.tensor, &written = destination.tensor;
  if (!read.defined() || written.numel() == 0 || is_exact_alias(read, dim, written)) return;
  TORCH_CHECK(!may_overlap(region(read), region(written)), op, ": ", operand.name, " (shape ",
              read.sizes(), ", strides ", read.strides(), ") partly overlaps ", destination.name,
              " (shape ", written.sizes(), ", strides ", written.strides(),
              "), which is written; pass a clone of ", operand.name);
}

Tensor assign(const Tensor& x, const Tensor& result) {
  // There copy_ becomes aten::copy, which has no derivative. Adding -0.0 changes no value.
  const bool functional = x.key_set().has(c10::DispatchKey::Functionalize) &&
                          !x.key_set().has(c10::DispatchKey::Python) && is_float(x.scalar_type());
  return functional ? x.fill_(-0.0).add_(result) : x.copy_(result);
}

void record_in_place(const char* op, const Tensor& x, c10::function_ref<Tensor()> write) {
  try {
    torch_private::check_inplace(x, true);
  } catch (const c10::Error& error) {
    TORCH_CHECK(false, op, ": ", error.what_without_backtrace());
  }
  torch_private::rebase_history(x, {write().grad_fn(), 0});
}

}  // namespace torchops
