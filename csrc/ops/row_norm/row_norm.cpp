#include "ops/row_norm/row_norm.h"

namespace torchops {

void RowNormArguments::check_parameter_shape(const char* op, const char* name,
                                             c10::SymIntArrayRef shape) const {
  const c10::SymIntArrayRef row = x.sym_sizes().slice(x.dim() - axes);
  TORCH_CHECK(shape.size() >= row.size() && same_shape(shape.slice(shape.size() - axes), row), op,
              ": Expected ", name, " to be of same shape as normalized_shape, ", row,
              ", or to end in it, but it has shape ", shape);
  check_broadcast_shape(op, name, shape, {"input", x}, std::nullopt);
}

void RowNormArguments::check(const char* op) const {
  check_float_tensor(op, {"input", x});
  TORCH_CHECK(axes >= 1 && axes <= x.dim(), op, ": input of shape ", x.sym_sizes(),
              " has no rows of ", axes, " axes");
  if (residual.defined()) {
    check_float_tensor(op, {"residual", residual});
    check_full(op, {"residual", residual}, {"input", x});
  }
  TORCH_CHECK(centers || !bias.defined(), op, ": an RMS norm has no bias");
  for (const Named parameter : {Named{"weight", weight}, Named{"bias", bias}}) {
    if (!parameter.tensor.defined()) continue;
    check_float_tensor(op, parameter);
    check_device(op, parameter, {"input", x});
    check_parameter_shape(op, parameter.name, parameter.tensor.sym_sizes());
  }
}

}  // namespace torchops
