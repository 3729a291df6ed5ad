// The public ops. Each is a composite: it checks its arguments, then takes the fused kernels or
// the reference path. Tracers therefore see one or the other, never the public op.
#include <ATen/core/grad_mode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/library.h>

#include "ops/autograd.h"
#include "ops/kernels.h"
#include "ops/reference.h"

namespace torchops {
namespace {

using MaybeTensor = std::optional<Tensor>;

Keep find_keep(const char* op, std::string_view keep) {
  TORCH_CHECK_VALUE(keep == "mask" || keep == "output", op,
                    ": keep must be 'mask' or 'output', but is '", keep, "'");
  return keep == "mask" ? Keep::kMask : Keep::kOutput;
}

bool needs_gradient(const Terms& terms) {
  const auto needs = [](const Tensor& term) { return term.defined() && term.requires_grad(); };
  return at::GradMode::is_enabled() &&
         (needs(terms.x) || needs(terms.bias) || needs(terms.residual));
}

// A backward must not hold a view of x's storage: it would be stale, or look it, once x is written.
void clone_if_alias(Tensor& term, const Tensor& x) {
  if (term.defined() && term.is_alias_of(x)) term = term.clone();
}

// Note [Writes under a mode]
// A dispatch mode may answer an op without running it, as selective checkpointing does from its
// cache. A write of ours could then be lost unnoticed, whereas modes know what to do with copy_.
bool under_a_mode() { return c10::impl::TorchDispatchModeTLS::stack_len() > 0; }

template <bool kInPlace>
Tensor apply(const char* op, Terms terms, const Activation& act, Keep keep) {
  const Tensor x = terms.x;
  // Only relu lets other dtypes get this far; it treats them as PyTorch does.
  if (!is_float(x.scalar_type()) || needs_reference({&x, &terms.bias, &terms.residual})) {
    if (!kInPlace) return reference(terms, act);
    // With nothing to add, the formula's own backward would save x itself.
    if (!terms.bias.defined() && !terms.residual.defined()) terms.x = x.clone();
    return x.copy_(reference(terms, act));
  }
  const bool record = needs_gradient(terms);
  const bool holds_terms = record && act.info().form == Derivative::kSmooth;
  if (holds_terms) terms.check_holdable(op);
  if (!kInPlace) {
    return record ? record_bias_act(terms, act, keep) : fused_forward(terms, act, false).first;
  }

  terms.check_writable(op);
  if (holds_terms) {
    clone_if_alias(terms.bias, x);
    clone_if_alias(terms.residual, x);
  }
  if (under_a_mode()) {
    if (holds_terms) terms.x = x.clone();
    return x.copy_(apply<false>(op, std::move(terms), act, keep));
  }
  if (record) {
    record_bias_act_(op, terms, act, keep);
  } else {
    fused_forward_(terms, act, false);
  }
  return x;
}

template <bool kInPlace>
Tensor relu(const Tensor& input, bool propagate_nan, std::string_view keep) {
  const char* op = kInPlace ? "torchops.relu_" : "torchops.relu";
  check_present(op, "input", input);
  const Activation act = Activation::find(op, propagate_nan ? Relu::name : ReluDroppingNan::name);
  return apply<kInPlace>(op, {input}, act, find_keep(op, keep));
}

template <bool kInPlace>
Tensor add_bias(const Tensor& x, const Tensor& bias, std::optional<int64_t> dim) {
  const char* op = kInPlace ? "torchops.add_bias_" : "torchops.add_bias";
  check_present(op, "bias", bias);
  return apply<kInPlace>(op, Terms::checked(op, x, bias, std::nullopt, dim),
                         Activation::find(op, Identity::name), Keep::kMask);
}

template <bool kInPlace>
Tensor bias_act(const Tensor& x, const MaybeTensor& bias, std::string_view name,
                std::optional<at::ArrayRef<double>> params, std::optional<int64_t> dim,
                const MaybeTensor& residual, std::string_view keep) {
  const char* op = kInPlace ? "torchops.bias_act_" : "torchops.bias_act";
  const Activation act =
      Activation::find(op, name, params.value_or(at::ArrayRef<double>()), /*for_users=*/true);
  return apply<kInPlace>(op, Terms::checked(op, x, bias, residual, dim), act, find_keep(op, keep));
}

}  // namespace

TORCH_LIBRARY(torchops, m) {
  // Defines name(Tensor first, rest) and its in-place twin.
  const auto define = [&](const std::string& name, const char* first, const char* rest, auto kernel,
                          auto kernel_in_place) {
    m.def(c10::str(name, "(Tensor ", first, ", ", rest, ") -> Tensor").c_str(),
          {at::Tag::pt2_compliant_tag});
    m.def(c10::str(name, "_(Tensor(a!) ", first, ", ", rest, ") -> Tensor(a!)").c_str(),
          {at::Tag::pt2_compliant_tag});
    for (const auto key : kCompositeKeys) {
      m.impl(name.c_str(), torch::dispatch(key, decltype(kernel)(kernel)));
      m.impl((name + "_").c_str(),
             torch::dispatch(key, decltype(kernel_in_place)(kernel_in_place)));
    }
  };
  define("relu", "input", "bool propagate_nan=True, str keep='mask'", TORCH_FN(relu<false>),
         TORCH_FN(relu<true>));
  define("add_bias", "x", "Tensor bias, int? dim=None", TORCH_FN(add_bias<false>),
         TORCH_FN(add_bias<true>));
  define("bias_act", "x",
         "Tensor? bias, str act='relu', float[]? params=None, int? dim=None, "
         "Tensor? residual=None, str keep='mask'",
         TORCH_FN(bias_act<false>), TORCH_FN(bias_act<true>));
}

}  // namespace torchops
