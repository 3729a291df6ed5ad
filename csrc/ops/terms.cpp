#include "ops/terms.h"

#include "plan/overlap.h"

namespace torchops {
namespace {

Region region(const Tensor& tensor) {
  Region region{reinterpret_cast<intptr_t>(tensor.const_data_ptr()), tensor.element_size(), {}};
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
    region.spans.push_back({tensor.size(axis), tensor.stride(axis) * tensor.element_size()});
  }
  return region;
}

// Whether `term`, laid over x, is x itself: each element is then read before it is written.
template <class Stride>
bool is_exact_alias(const Tensor& term, const Tensor& x, const Stride& stride_along) {
  if (term.const_data_ptr() != x.const_data_ptr() || term.dtype() != x.dtype()) return false;
  for (int64_t axis = 0; axis < x.dim(); ++axis) {
    if (x.size(axis) > 1 && stride_along(axis) != x.stride(axis)) return false;
  }
  return true;
}

void check_apart(const char* op, const char* name, const Tensor& term, const Tensor& x) {
  TORCH_CHECK(!may_overlap(region(term), region(x)), op, ": ", name, " (shape ", term.sizes(),
              ", strides ", term.strides(), ") partly overlaps x (shape ", x.sizes(), ", strides ",
              x.strides(), "), which is written in place; pass a clone of ", name);
}

void check_dense(const char* op, const char* name, const Tensor& tensor) {
  if (!tensor.defined()) return;
  const c10::Layout layout = tensor.layout();
  if (layout == at::kJagged) return;
  TORCH_CHECK(layout == at::kStrided && !tensor.is_nested(), op, ": ", name,
              " must be dense or jagged, but is ", tensor.is_nested() ? "nested and " : "", layout);
}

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

void check_present(const char* op, const char* name, const Tensor& tensor) {
  TORCH_CHECK_TYPE(tensor.defined(), op, ": ", name, " must be a tensor, but is None");
}

void check_float(const char* op, const char* name, at::ScalarType dtype) {
  TORCH_CHECK(is_float(dtype), op, ": ", name,
              " must be float16, bfloat16, float32 or float64, but is ",
              c10::getDtypeNames(dtype).first);
}

void check_device(const char* op, const char* name, const Tensor& tensor, const Tensor& x) {
  TORCH_CHECK(tensor.device() == x.device(), op, ": ", name, " is on ", tensor.device(),
              ", but x is on ", x.device(), "; they must be on the same device");
}

void check_full(const char* op, const char* name, const Tensor& tensor, const Tensor& x) {
  check_float(op, name, tensor.scalar_type());
  check_device(op, name, tensor, x);
  const c10::SymIntArrayRef shape = tensor.sym_sizes(), full = x.sym_sizes();
  TORCH_CHECK(std::equal(shape.begin(), shape.end(), full.begin(), full.end(), match), op, ": ",
              name, " has shape ", shape, ", but must have the shape of x, ", full);
}

void check_side_shape(const char* op, c10::SymIntArrayRef shape, const Tensor& x,
                      std::optional<int64_t> dim) {
  const c10::SymIntArrayRef full = x.sym_sizes();
  if (!dim) {
    bool fits = shape.size() <= full.size();
    for (size_t i = 1; fits && i <= shape.size(); ++i) {
      const c10::SymInt& size = shape[shape.size() - i];
      fits = is_one(size) || match(size, full[full.size() - i]);
    }
    TORCH_CHECK(fits, op, ": bias of shape ", shape, " does not broadcast to x of shape ", full,
                "; to lay a vector along one axis, pass dim");
    return;
  }
  const c10::SymInt* length = nullptr;
  for (const c10::SymInt& size : shape) {
    if (is_one(size)) continue;
    TORCH_CHECK(!length, op, ": with dim=", *dim,
                ", bias must be a vector (at most one extent above 1), but has shape ", shape);
    length = &size;
  }
  const c10::SymInt& wanted = full[*dim < 0 ? *dim + x.dim() : *dim];
  TORCH_CHECK(!length || match(*length, wanted), op, ": bias has ", *length,
              " elements, but x of shape ", full, " has ", wanted, " along dim=", *dim);
}

Terms Terms::checked(const char* op, const Tensor& x, const std::optional<Tensor>& bias,
                     const std::optional<Tensor>& residual, std::optional<int64_t> dim) {
  Terms terms{x, bias.value_or(Tensor()), residual.value_or(Tensor()), dim};
  check_present(op, "x", x);
  check_float(op, "x", x.scalar_type());
  if (terms.bias.defined() || terms.residual.defined()) {
    check_dense(op, "x", x);
    check_dense(op, "bias", terms.bias);
    check_dense(op, "residual", terms.residual);
  }
  if (dim) {
    TORCH_CHECK_INDEX(*dim >= -x.dim() && *dim < x.dim(), op, ": dim=", *dim,
                      " is out of range for x of shape ", x.sym_sizes(), ", which has ", x.dim(),
                      x.dim() == 1 ? " axis" : " axes");
    if (*dim < 0) terms.dim = *dim + x.dim();
  }
  if (terms.bias.defined()) {
    check_float(op, "bias", bias->scalar_type());
    check_device(op, "bias", *bias, x);
    check_side_shape(op, bias->sym_sizes(), x, dim);
  }
  if (terms.residual.defined()) check_full(op, "residual", *residual, x);
  return terms;
}

void Terms::check_writable(const char* op) const {
  if (x.numel() == 0) return;
  TORCH_CHECK(x.is_non_overlapping_and_dense() || !may_overlap_itself(region(x)), op,
              ": cannot write in place to a tensor that overlaps itself (shape ", x.sizes(),
              ", strides ", x.strides(), "); pass a clone");
  if (bias.defined() && !is_exact_alias(bias, x, [&](int64_t axis) {
        return side_stride(bias, dim, x.dim(), axis);
      })) {
    check_apart(op, "bias", bias, x);
  }
  if (residual.defined() &&
      !is_exact_alias(residual, x, [&](int64_t axis) { return residual.stride(axis); })) {
    check_apart(op, "residual", residual, x);
  }
}

void Terms::check_holdable(const char* op) const {
  for (const auto& [name, term] : {std::pair{"x", &x}, {"bias", &bias}, {"residual", &residual}}) {
    TORCH_CHECK(!term->defined() || !term->is_inference(), op, ": ", name,
                " must be held for the backward, but was made in inference mode; pass a clone");
  }
}

int64_t side_stride(const Tensor& side, std::optional<int64_t> dim, int64_t rank, int64_t axis) {
  if (!dim) {
    const int64_t own = axis - (rank - side.dim());
    return own >= 0 && side.size(own) != 1 ? side.stride(own) : 0;
  }
  for (int64_t own = 0; axis == *dim && own < side.dim(); ++own) {
    if (side.size(own) != 1) return side.stride(own);
  }
  return 0;
}

}  // namespace torchops
