#include "ops/norm/norm.h"

#include <ATen/core/grad_mode.h>

namespace torchops {
namespace {

// A weight, a bias or a running statistic.
void check_per_channel(const char* op, Named operand, const Tensor& x) {
  const auto& [name, tensor] = operand;
  if (!tensor.defined()) return;
  check_float_tensor(op, operand);
  check_device(op, operand, {"input", x});
  TORCH_CHECK(!tensor.is_nested() && same_shape(tensor.sym_sizes(), x.sym_size(1)), op, ": ", name,
              " has shape ", tensor.sym_sizes(), ", but input of shape ", x.sym_sizes(), " has ",
              x.sym_size(1), " channels, and needs a vector of that length");
  TORCH_CHECK((tensor.scalar_type() == at::kDouble) == (x.scalar_type() == at::kDouble), op, ": ",
              name, " is ", c10::getDtypeNames(tensor.scalar_type()).first, " and input is ",
              c10::getDtypeNames(x.scalar_type()).first, ", but both or neither must be float64");
}

// A size that depends on data is taken not to be 1.
bool has_one_value(const c10::SymInt& elements, const c10::SymInt& parts) {
  return TORCH_GUARD_OR_FALSE(elements.sym_eq(parts).sym_and(parts.sym_ne(0)));
}

}  // namespace

void Norm::check_operands(const char* op) const {
  check_present(op, {"input", x});
  TORCH_CHECK(x.layout() == at::kStrided && !x.is_nested(), op, ": input must be dense, but is ",
              x.is_nested() ? "nested and " : "", x.layout());
  check_float_tensor(op, {"input", x});
  TORCH_CHECK(x.dim() >= 2, op, ": input must have a batch axis and a channel axis, but has shape ",
              x.sym_sizes());
  TORCH_CHECK(!groups || *groups > 0, op, ": num_groups must be positive, but is ", *groups);
  TORCH_CHECK(!groups || (x.sym_size(1) % *groups).sym_eq(0).expect_true(__FILE__, __LINE__), op,
              ": input of shape ", x.sym_sizes(), " has ", x.sym_size(1),
              " channels, which are not divisible by num_groups=", *groups);
  check_per_channel(op, {"weight", weight}, x);
  check_per_channel(op, {"bias", bias}, x);
  if (residual.defined()) {
    check_float_tensor(op, {"residual", residual});
    check_full(op, {"residual", residual}, {"input", x});
  }
}

void Norm::check(const char* op) const {
  check_operands(op);
  TORCH_CHECK_VALUE(eps >= 0, op, ": eps must not be negative, but is ", eps);
  // PyTorch counts a group norm's values over the whole batch.
  TORCH_CHECK_VALUE(
      !training || !has_one_value(x.sym_numel(), groups ? c10::SymInt(*groups) : x.sym_size(1)), op,
      ": Expected more than 1 value per channel when training, got input size ", x.sym_sizes());
  TORCH_CHECK(training || (running_mean.defined() && running_var.defined()), op, ": ",
              running_mean.defined() ? "running_var" : "running_mean",
              " must be defined in evaluation mode");
  TORCH_CHECK_VALUE(running_mean.defined() == running_var.defined(), op,
                    ": running_mean and running_var must either both be None or neither be None");
  TORCH_CHECK(!groups || !running_mean.defined(), op, ": a group norm has no running statistics");
  for (const Named running :
       {Named{"running_mean", running_mean}, Named{"running_var", running_var}}) {
    check_per_channel(op, running, x);
    TORCH_CHECK(!training || !running.tensor.defined() || !running.tensor.is_neg(), op,
                ": cannot update ", running.name, ", which is a lazily negated view");
    TORCH_CHECK(
        !running.tensor.defined() || !running.tensor.requires_grad() || !at::GradMode::is_enabled(),
        op, ": the result is not differentiable with respect to ", running.name,
        ", which requires grad");
  }
}

void Norm::check_writable(const char* op) const {
  if (!training || !running_mean.defined() || running_mean.is_meta() || x.numel() == 0) return;
  const Named all[] = {{"running_mean", running_mean},
                       {"running_var", running_var},
                       {"input", x},
                       {"weight", weight},
                       {"bias", bias},
                       {"residual", residual}};
  for (size_t i = 0; i < 2; ++i) {
    check_distinct(op, all[i]);
    for (const Named& other : c10::ArrayRef(all).slice(i + 1)) {
      TORCH_CHECK(!other.tensor.defined() || !other.tensor.is_alias_of(all[i].tensor) ||
                      !may_overlap(region(other.tensor), region(all[i].tensor)),
                  op, ": ", other.name, " overlaps ", all[i].name,
                  ", which is written; pass a clone of ", other.name);
    }
  }
}

}  // namespace torchops
