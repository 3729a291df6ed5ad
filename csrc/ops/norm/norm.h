// The arguments of a batch or group norm, and their checks.
#pragma once

#include "runtime/checks.h"
#include "runtime/inspection.h"
#include "runtime/lookup.h"

namespace torchops {

// The tensor from which a backward finds the function's derivative. With none, it finds z again.
enum class Kept { kNothing, kMask, kResidual, kOutput };

// An absent tensor is undefined.
struct Norm {
  Tensor x, weight, bias, residual;
  Tensor running_mean, running_var;
  std::optional<int64_t> groups;  // none for a batch norm
  bool training = true;           // whether the statistics are x's own, and not the running ones
  double momentum = 0, eps = 0;
  BoundFunction act{};

  // Checks all but what only a call that writes needs.
  void check(const char* op) const;
  // Checks x, and the operands that are present. A backward has no more.
  void check_operands(const char* op) const;
  // That a training batch norm may write to the running statistics.
  void check_writable(const char* op) const;

  bool is_identity() const { return act.info().name == Identity::name; }
  Label label() const {
    return {groups ? "group_norm" : "batch_norm", is_identity() ? "" : act.info().name};
  }
  c10::SymInt sets() const { return groups ? x.sym_size(0) * *groups : x.sym_size(1); }
  at::ScalarType statistics_type() const { return c10::promoteTypes(x.scalar_type(), at::kFloat); }
  // Of x and the residual together.
  at::ScalarType promoted_type() const {
    return residual.defined() ? c10::promoteTypes(x.scalar_type(), residual.scalar_type())
                              : x.scalar_type();
  }
};

// With `prefers_output`, relu's output takes the place of its mask.
inline Kept kept_for(const BoundFunction& act, bool has_residual, bool prefers_output = false) {
  const FunctionInfo& info = act.info();
  if (info.from_output == FromOutput::kAlways) return Kept::kOutput;
  if (!has_residual || info.form == Derivative::kConstant) return Kept::kNothing;
  if (prefers_output && info.name == Relu::name) return Kept::kOutput;
  return info.form == Derivative::kTwoValued ? Kept::kMask : Kept::kResidual;
}

// Whether a backward finds z again, for which it needs the bias.
inline bool reads_z(const BoundFunction& act, Kept kept) {
  return kept == Kept::kResidual ||
         (kept == Kept::kNothing && act.info().form != Derivative::kConstant);
}

}  // namespace torchops
