#include "ops/activation/terms.h"

namespace torchops {
namespace {

void check_storable(const char* op, Named operand) {
  const at::ScalarType dtype = operand.tensor.scalar_type();
  TORCH_CHECK(is_float(dtype) || is_byte(dtype), op, ": ", operand.name,
              " must be float16, bfloat16, float32, float64, int8 or uint8, but is ",
              c10::getDtypeNames(dtype).first);
}

void check_dtype(const char* op, const Terms& terms, int i, Named operand) {
  const at::ScalarType dtype = operand.tensor.scalar_type();
  if (!Terms::is_broadcast(i) && !terms.gated) {
    check_storable(op, operand);
    const at::ScalarType lead = terms.x.scalar_type();
    TORCH_CHECK(dtype == lead || (is_float(dtype) && is_float(lead)), op, ": x is ",
                c10::getDtypeNames(lead).first, " and residual is ",
                c10::getDtypeNames(dtype).first,
                ", but an 8-bit result needs both in its own dtype");
  } else if (Terms::is_broadcast(i) && is_byte(terms.x.scalar_type())) {
    TORCH_CHECK(!c10::isComplexType(dtype) && !c10::isQIntType(dtype), op, ": ", operand.name,
                " must be of a real dtype, but is ", c10::getDtypeNames(dtype).first);
  } else {
    check_float(op, operand.name, dtype);
  }
}

}  // namespace

Terms Terms::of(const Tensor& x, const MaybeTensor& bias, const MaybeTensor& other,
                const MaybeTensor& first, const MaybeTensor& second, std::optional<int64_t> dim,
                bool gated) {
  return {
      x,    or_undefined(bias), or_undefined(other), or_undefined(first), or_undefined(second), dim,
      gated};
}

Terms Terms::unpacked() const {
  Terms halves = *this;
  if (is_packed()) {
    const c10::SymInt half = x.sym_size(-1) / 2;
    halves.x = x.narrow_symint(-1, 0, half);
    halves.other = x.narrow_symint(-1, half, half);
  }
  return halves;
}

void Terms::check_memory(const char* op, const BoundFunction& act) const {
  for (int i = 0; i < kCount; ++i) {
    if ((*this)[i].defined()) torchops::check_memory(op, named(i, act));
  }
}

void Terms::check_metadata(const char* op, const BoundFunction& act) {
  check_present(op, named(kX, act));
  // Alone, x may have any layout that PyTorch's own function takes.
  const bool alone = !gated && !bias.defined() && !other.defined() && !has_params();
  for (int i = 0; i < kCount; ++i) {
    if (!(*this)[i].defined()) continue;
    check_dtype(op, *this, i, named(i, act));
    if (!alone) check_dense(op, named(i, act));
  }
  TORCH_CHECK_INDEX(!dim || (*dim >= -x.dim() && *dim < x.dim()), op, ": dim=", *dim,
                    " is out of range for x of shape ", x.sym_sizes(), ", which has ", x.dim(),
                    x.dim() == 1 ? " axis" : " axes");
  TORCH_CHECK(!is_packed() ||
                  (x.dim() > 0 && (x.sym_size(-1) % 2).sym_eq(0).expect_true(__FILE__, __LINE__)),
              op,
              ": without up, the last axis of gate is split in two and must have an even size, "
              "but gate has shape ",
              x.sym_sizes());

  const Tensor lead = is_packed() && has_params() ? unpacked().x : x;
  for (int i = kBias; i < kCount; ++i) {
    const Named term = named(i, act);
    if (!term.tensor.defined()) continue;
    if (i == kOther) {
      check_full(op, term, named(kX, act));
    } else {
      check_device(op, term, named(kX, act));
      check_broadcast_shape(op, term.name, term.tensor.sym_sizes(), {named(kX, act).name, lead},
                            dim);
    }
  }
  if (dim && *dim < 0) *dim += x.dim();
}

}  // namespace torchops
