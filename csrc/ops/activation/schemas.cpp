// The public ops that apply a function of the catalogue. Each is a composite: it checks its
// arguments, then takes the fused kernels or the reference path. Tracers therefore see one or the
// other, never the public op.
#include <ATen/core/grad_mode.h>

#include "ops/activation/op.h"
#include "ops/activation/passes.h"
#include "runtime/collectives.h"
#include "runtime/destination.h"
#include "runtime/path.h"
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

// A checked call, and the three places where its result can go.
struct Application {
  const char* op;
  Terms terms;
  BoundFunction act;
  Keep keep;

  Tensor to_new() {
    if (!fuses()) return by_reference(terms);
    if (!records()) return fused_forward(terms, act, false).first;
    check_holdable_terms();
    return record_bias_act(terms, act, keep, /*in_place=*/false);
  }

  Tensor in_place() {
    const Tensor given = terms.x;
    const bool fused = fuses(), record = records(), holds = record && saves_terms();
    const Tensor x = terms.x;
    if (fused) check_destination({"x", x});
    if (fused && record) check_holdable_terms();
    // A backward must not hold x's storage: it would be stale, or look it, once x is written. A
    // reference formula's own backward may hold anything.
    const bool apart = !fused || under_a_mode() || !x.is_same(given);
    for (int i = apart ? Terms::kX : Terms::kBias; i < Terms::kCount && (holds || !fused); ++i) {
      if (terms[i].defined() && (!fused || terms[i].is_alias_of(x))) terms[i] = terms[i].clone();
    }
    if (apart) {
      check_mutable(op, {"x", given});
      if (derives_from_output(terms, act, keep)) round_argument(given.scalar_type());
      return assign(given, to_new());
    }
    if (record) {
      record_in_place(op, x, [&] { return record_bias_act(terms, act, keep, /*in_place=*/true); });
    } else {
      fused_forward_into(x, terms, act, /*accumulate=*/false);
    }
    return x;
  }

  void check_fits(const Tensor& out) const {
    check_out(op, out, terms.x.sym_sizes(), terms.result_type(), {"x", terms.x});
    for (int i = 0; i < Terms::kCount && is_float(out.scalar_type()); ++i) {
      check_no_gradient(op, terms.named(i, act));
    }
  }

  Tensor to_out(const Tensor& out, bool accumulate) {
    check_fits(out);
    const Tensor onto = accumulate ? out : Tensor();
    if (!fuses(out)) return out.copy_(by_reference(terms, onto));
    check_destination({"out", out});
    if (under_a_mode()) return out.copy_(fused_forward(terms, act, false, onto).first);
    fused_forward_into(out, terms, act, accumulate);
    return out;
  }

  // relu of another dtype than the floats is PyTorch's, even for 8-bit integers.
  bool stock = false;

 private:
  bool fuses(const Tensor& out = {}) {
    await_collectives({&terms.x, &terms.bias, &terms.other, &terms.first, &terms.second});
    return !stock && !needs_reference(
                         {&terms.x, &terms.bias, &terms.other, &terms.first, &terms.second, &out});
  }
  Tensor by_reference(const Terms& given, const Tensor& onto = {}) const {
    report_reference(label_of(given, act));
    return reference(given, act, onto);
  }
  bool records() const {
    if (!at::GradMode::is_enabled() || !is_float(terms.x.scalar_type())) return false;
    for (int i = 0; i < Terms::kCount; ++i) {
      if (requires_grad(terms[i])) return true;
    }
    return false;
  }
  bool saves_terms() const {
    return needs_terms(terms, act) && !derives_from_output(terms, act, keep);
  }
  // Replaces the terms by their sum in `dtype`, if a residual makes that sum wider. The output that
  // the backward saves is then the one that x will hold.
  void round_argument(at::ScalarType dtype) {
    if (terms.result_type() == dtype) return;
    Application sum = *this;
    sum.act = BoundFunction::find(op, Identity::name);
    terms = {sum.to_new().to(dtype)};
  }
  void check_holdable_terms() const {
    for (int i = 0; i < Terms::kCount && saves_terms(); ++i) {
      check_savable(op, terms.named(i, act));
    }
  }
  void check_destination(Named destination) const {
    check_writable(op, destination);
    for (int i = 0; i < Terms::kCount; ++i) {
      check_apart(op, terms.named(i, act), Terms::is_broadcast(i) ? terms.dim : std::nullopt,
                  destination);
    }
  }
};

Application checked(const char* op, Terms terms, std::string_view name, Numbers params = {},
                    std::string_view keep = "mask") {
  const BoundFunction act =
      BoundFunction::find(op, name, params.value_or(at::ArrayRef<double>()),
                          {terms.first.defined(), terms.second.defined()}, /*for_users=*/true);
  terms.check(op, act);
  return {op, std::move(terms), act, find_keep(op, keep)};
}

Application relu(const char* op, const Tensor& input, bool propagate_nan, std::string_view keep) {
  check_present(op, {"input", input});
  check_memory(op, {"input", input});
  // Nothing may throw inside the braces below: GCC 12 would destroy the inner ones' tensors twice.
  const BoundFunction act =
      BoundFunction::find(op, propagate_nan ? Relu::name : ReluDroppingNan::name);
  const Keep kept = find_keep(op, keep);
  return {op, {input}, act, kept, /*stock=*/!is_float(input.scalar_type())};
}

Application add_bias(const char* op, const Tensor& x, const Tensor& bias,
                     std::optional<int64_t> dim) {
  check_present(op, {"bias", bias});
  return checked(op, {.x = x, .bias = bias, .dim = dim}, Identity::name);
}

Application bias_act(const char* op, const Tensor& x, const MaybeTensor& bias,
                     std::string_view name, Numbers params, std::optional<int64_t> dim,
                     const MaybeTensor& residual, std::string_view keep, const MaybeTensor& first,
                     const MaybeTensor& second) {
  Terms terms = Terms::of(x, bias, residual, first, second, dim, false);
  // Beside a float operand an 8-bit one is promoted, unless it is to hold the result.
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

Application activation(const char* op, const Tensor& x, std::string_view name, Numbers params,
                       std::optional<int64_t> dim, std::string_view keep, const MaybeTensor& first,
                       const MaybeTensor& second) {
  return bias_act(op, x, {}, name, params, dim, {}, keep, first, second);
}

Application gated(const char* op, const Tensor& gate, const MaybeTensor& up, std::string_view name,
                  Numbers params, const MaybeTensor& first, const MaybeTensor& second) {
  return checked(op, Terms::of(gate, {}, up, first, second, {}, true), name, params);
}

// Which forms an op has, each with those before it.
enum class Forms { kNew, kInPlace, kOut };

// Defines `name(Tensor first, rest)` and, if asked, `name_` and `name.out`, and their checks.
template <class... Rest>
void define_forms(torch::Library& m, const std::string& name, const char* first,
                  const std::string& rest,
                  Application (*prepare)(const char*, const Tensor&, Rest...),
                  Forms forms = Forms::kOut) {
  const std::string op = "torchops." + name;
  define_composite(
      m, c10::str(name, "(Tensor ", first, ", ", rest, ") -> Tensor"),
      [=](const Tensor& x, Rest... args) { return prepare(op.c_str(), x, args...).to_new(); });
  define_check(m, name, c10::str("Tensor ", first, ", ", rest),
               [=](const Tensor& x, Rest... args, bool in_place, const MaybeTensor& out) {
                 const std::string form = in_place ? op + "_" : op;
                 const Application call = prepare(form.c_str(), x, args...);
                 if (out) call.check_fits(*out);
               });
  if (forms == Forms::kNew) return;
  define_composite(m, c10::str(name, "_(Tensor(a!) ", first, ", ", rest, ") -> Tensor(a!)"),
                   [prepare, op = op + "_"](const Tensor& x, Rest... args) {
                     return prepare(op.c_str(), x, args...).in_place();
                   });
  if (forms == Forms::kInPlace) return;
  define_composite(m,
                   c10::str(name, ".out(Tensor ", first, ", ", rest,
                            ", *, bool accumulate=False, Tensor(a!) out) -> Tensor(a!)"),
                   [=](const Tensor& x, Rest... args, bool accumulate, const Tensor& out) {
                     return prepare(op.c_str(), x, args...).to_out(out, accumulate);
                   });
}

}  // namespace

TORCH_LIBRARY(torchops, m) {
  // A tensor in one of these takes the place of that entry of `params`.
  const std::string tensors = "Tensor? first=None, Tensor? second=None";
  define_forms(m, "relu", "input", "bool propagate_nan=True, str keep='mask'", relu,
               Forms::kInPlace);
  define_forms(m, "add_bias", "x", "Tensor bias, int? dim=None", add_bias);
  define_forms(m, "activation", "x",
               "str act, float[]? params=None, int? dim=None, str keep='mask', " + tensors,
               activation);
  define_forms(m, "bias_act", "x",
               "Tensor? bias, str act='relu', float[]? params=None, int? dim=None, "
               "Tensor? residual=None, str keep='mask', " +
                   tensors,
               bias_act);
  define_forms(m, "gated", "gate",
               "Tensor? up=None, str act='silu', float[]? params=None, " + tensors, gated,
               Forms::kNew);
}

}  // namespace torchops
