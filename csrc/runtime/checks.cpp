#include "runtime/checks.h"

#include <c10/core/InferenceMode.h>

namespace torchops {
namespace {

// A size that depends on data is taken not to be 1, and a match is then checked when the graph
// runs.
bool is_one(const c10::SymInt& size) { return TORCH_GUARD_OR_FALSE(size.sym_eq(1)); }
bool match(const c10::SymInt& a, const c10::SymInt& b) {
  return a.sym_eq(b).expect_true(__FILE__, __LINE__);
}

}  // namespace

bool is_float(at::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf ||
         dtype == at::kDouble;
}

bool is_byte(at::ScalarType dtype) { return dtype == at::kChar || dtype == at::kByte; }

bool is_in_storage(const Tensor& tensor) {
  // Inside a meta kernel, a view of a fake tensor has only plain keys.
  return kPlainKeys.add(c10::DispatchKey::Negative).isSupersetOf(tensor.key_set()) &&
         tensor.has_storage() && tensor.storage().device_type() != at::kMeta;
}

void check_memory(const char* op, Named operand) {
  const Tensor& tensor = operand.tensor;
  if (!is_in_storage(tensor) || tensor.numel() == 0) return;
  const at::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  int64_t last = tensor.storage_offset();
  for (size_t axis = 0; axis < sizes.size(); ++axis) last += (sizes[axis] - 1) * strides[axis];
  const size_t needed = (last + 1) * tensor.itemsize(), found = tensor.storage().nbytes();
  TORCH_CHECK(needed <= found, op, ": ", operand.name, " of shape ", sizes, " has ",
              found ? "too little" : "no", " memory behind it: it needs ", needed,
              " bytes, but its storage has ", found);
}

void check_present(const char* op, Named operand) {
  TORCH_CHECK_TYPE(operand.tensor.defined(), op, ": ", operand.name,
                   " must be a tensor, but is None");
}

void check_float(const char* op, const char* name, at::ScalarType dtype) {
  TORCH_CHECK(is_float(dtype), op, ": ", name,
              " must be float16, bfloat16, float32 or float64, but is ",
              c10::getDtypeNames(dtype).first);
}

void check_dense(const char* op, Named operand) {
  const auto& [name, tensor] = operand;
  const c10::Layout layout = tensor.layout();
  if (layout == at::kJagged) return;
  TORCH_CHECK(layout == at::kStrided && !tensor.is_nested(), op, ": ", name,
              " must be dense or jagged, but is ", tensor.is_nested() ? "nested and " : "", layout);
}

void check_float_tensor(const char* op, Named operand) {
  check_present(op, operand);
  check_float(op, operand.name, operand.tensor.scalar_type());
  check_dense(op, operand);
  check_memory(op, operand);
}

void check_device(const char* op, Named operand, Named lead) {
  TORCH_CHECK(operand.tensor.device() == lead.tensor.device(), op, ": ", operand.name, " is on ",
              operand.tensor.device(), ", but ", lead.name, " is on ", lead.tensor.device(),
              "; they must be on the same device");
}

bool same_shape(c10::SymIntArrayRef a, c10::SymIntArrayRef b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), match);
}

bool broadcasts_to(c10::SymIntArrayRef shape, c10::SymIntArrayRef full) {
  bool fits = shape.size() <= full.size();
  for (size_t i = 1; fits && i <= shape.size(); ++i) {
    const c10::SymInt& size = shape[shape.size() - i];
    fits = is_one(size) || match(size, full[full.size() - i]);
  }
  return fits;
}

void check_full(const char* op, Named operand, Named lead) {
  check_device(op, operand, lead);
  const c10::SymIntArrayRef shape = operand.tensor.sym_sizes(), full = lead.tensor.sym_sizes();
  TORCH_CHECK(same_shape(shape, full), op, ": ", operand.name, " has shape ", shape,
              ", but must have the shape of ", lead.name, ", ", full);
}

void check_broadcast_shape(const char* op, const char* name, c10::SymIntArrayRef shape, Named lead,
                           std::optional<int64_t> dim) {
  const c10::SymIntArrayRef full = lead.tensor.sym_sizes();
  if (!dim) {
    const bool takes_dim = std::string_view(lead.name) == "x";
    TORCH_CHECK(broadcasts_to(shape, full), op, ": ", name, " of shape ", shape,
                " does not broadcast to ", lead.name, " of shape ", full,
                takes_dim ? "; to lay a vector along one axis, pass dim" : "");
    return;
  }
  const c10::SymInt* length = nullptr;
  for (const c10::SymInt& size : shape) {
    if (is_one(size)) continue;
    TORCH_CHECK(!length, op, ": with dim=", *dim, ", ", name,
                " must be a vector (at most one extent above 1), but has shape ", shape);
    length = &size;
  }
  const c10::SymInt& wanted = full[*dim < 0 ? *dim + full.size() : *dim];
  TORCH_CHECK(!length || match(*length, wanted), op, ": ", name, " has ", *length,
              " elements, but ", lead.name, " of shape ", full, " has ", wanted,
              " along dim=", *dim);
}

void check_savable(const char* op, Named operand) {
  TORCH_CHECK(!operand.tensor.is_inference(), op, ": ", operand.name,
              " must be saved for the backward, but was made in inference mode; pass a clone");
}

void check_mutable(const char* op, Named destination) {
  const auto& [name, tensor] = destination;
  TORCH_CHECK(!tensor.is_inference() || c10::InferenceMode::is_enabled() || !is_in_storage(tensor),
              op, ": cannot write to ", name,
              ", which is an inference tensor outside InferenceMode; pass a clone");
}

void check_distinct(const char* op, Named destination) {
  const auto& [name, written] = destination;
  TORCH_CHECK(written.is_non_overlapping_and_dense() || !may_overlap_itself(region(written)), op,
              ": cannot write to ", name, ", which overlaps itself (shape ", written.sizes(),
              ", strides ", written.strides(), "); pass a clone");
}

Region region(const Tensor& tensor) {
  Region region{reinterpret_cast<intptr_t>(tensor.const_data_ptr()), tensor.element_size(), {}};
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
    region.spans.push_back({tensor.size(axis), tensor.stride(axis) * tensor.element_size()});
  }
  return region;
}

bool is_exact_alias(const Tensor& read, const Tensor& written, int64_t dim) {
  bool same = read.const_data_ptr() == written.const_data_ptr() && read.dtype() == written.dtype();
  for (int64_t axis = 0; same && axis < written.dim(); ++axis) {
    const int64_t stride = broadcast_stride(read.sizes(), read.strides(), dim, written.dim(), axis);
    same = written.size(axis) == 1 || stride == written.stride(axis);
  }
  return same;
}

Tensor moved_if_scalar(const char* op, Named operand, c10::Device device) {
  const Tensor& tensor = operand.tensor;
  if (tensor.dim() > 0 || !tensor.is_cpu() || device.is_cpu()) return tensor;
  check_memory(op, operand);
  return tensor.to(device);
}

}  // namespace torchops
