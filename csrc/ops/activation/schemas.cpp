// The public ops that apply a function of the catalogue: their schemas and their checks.
#include "ops/activation/op.h"
#include "runtime/registration.h"

namespace torchops {
namespace {

using Numbers = std::optional<at::ArrayRef<double>>;

Keep find_keep(const char* op, std::string_view keep) {
  if (keep == "_rounded_output") return Keep::kRoundedOutput;
  if (keep == "_copy") return Keep::kCopy;
  TORCH_CHECK_VALUE(keep == "mask" || keep == "output", op,
                    ": keep must be 'mask' or 'output', but is '", keep, "'");
  return keep == "mask" ? Keep::kMask : Keep::kOutput;
}

BiasAct checked(const char* op, Terms terms, std::string_view name, Numbers params = {},
                std::string_view keep = "mask") {
  const BoundFunction act =
      BoundFunction::find(op, name, params.value_or(at::ArrayRef<double>()),
                          {terms.first.defined(), terms.second.defined()}, /*for_users=*/true);
  terms.check(op, act);
  return BiasAct(op, std::move(terms), act, find_keep(op, keep));
}

BiasAct relu(const char* op, const Tensor& input, bool propagate_nan, std::string_view keep) {
  check_present(op, {"input", input});
  check_memory(op, {"input", input});
  const auto act = BoundFunction::find(op, propagate_nan ? Relu::name : ReluDroppingNan::name);
  const Keep kept = find_keep(op, keep);
  // relu of another dtype than the floats is PyTorch's, even for 8-bit integers.
  return BiasAct(op, {input}, act, kept, /*stock=*/!is_float(input.scalar_type()));
}

BiasAct add_bias(const char* op, const Tensor& x, const Tensor& bias, std::optional<int64_t> dim) {
  check_present(op, {"bias", bias});
  return checked(op, {.x = x, .bias = bias, .dim = dim}, Identity::name);
}

BiasAct bias_act(const char* op, const Tensor& x, const MaybeTensor& bias, std::string_view name,
                 Numbers params, std::optional<int64_t> dim, const MaybeTensor& residual,
                 std::string_view keep, const MaybeTensor& first, const MaybeTensor& second) {
  Terms terms = Terms::of(x, bias, residual, first, second, dim, false);
  // Beside a float operand an 8-bit one is promoted, unless the result is written over it.
  if (x.defined() && terms.other.defined()) {
    const at::ScalarType own = x.scalar_type(), other = terms.other.scalar_type();
    if (is_byte(own)) check_memory(op, {"x", x});
    if (is_byte(other)) check_memory(op, {"residual", terms.other});
    if (is_float(own) && is_byte(other)) terms.other = terms.other.to(own);
    if (is_byte(own) && is_float(other) && std::string_view(op).back() != '_')
      terms.x = x.to(other);
  }
  return checked(op, std::move(terms), name, params, keep);
}

BiasAct activation(const char* op, const Tensor& x, std::string_view name, Numbers params,
                   std::optional<int64_t> dim, std::string_view keep, const MaybeTensor& first,
                   const MaybeTensor& second) {
  return bias_act(op, x, {}, name, params, dim, {}, keep, first, second);
}

BiasAct gated(const char* op, const Tensor& gate, const MaybeTensor& up, std::string_view name,
              Numbers params, const MaybeTensor& first, const MaybeTensor& second) {
  return checked(op, Terms::of(gate, {}, up, first, second, {}, true), name, params);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, m) {
  // A tensor in one of these takes the place of that entry of `params`.
  const std::string tensors = "Tensor? first=None, Tensor? second=None";
  define_op(m, {"relu", "relu_"}, "Tensor input, bool propagate_nan=True, str keep='mask'", relu);
  define_op(m, {"add_bias", "add_bias_", "add_bias.out"}, "Tensor x, Tensor bias, int? dim=None",
            add_bias);
  define_op(m, {"activation", "activation_", "activation.out"},
            "Tensor x, str act, float[]? params=None, int? dim=None, str keep='mask', " + tensors,
            activation);
  define_op(m, {"bias_act", "bias_act_", "bias_act.out"},
            "Tensor x, Tensor? bias, str act='relu', float[]? params=None, int? dim=None, "
            "Tensor? residual=None, str keep='mask', " +
                tensors,
            bias_act);
  define_op(m, {"gated"},
            "Tensor gate, Tensor? up=None, str act='silu', float[]? params=None, " + tensors,
            gated);
}

}  // namespace torchops
