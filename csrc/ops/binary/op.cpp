// The public ops binary and fill_, and their autograd node.
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/custom_function.h>

#include "ops/binary/passes.h"
#include "runtime/collectives.h"
#include "runtime/destination.h"
#include "runtime/path.h"
#include "runtime/registration.h"

namespace torchops {
namespace {

namespace autograd = torch::autograd;

Tensor by_reference(const Pair& pair) {
  return call_python("torchops::_binary_reference", pair.x, optional(pair.y), pair.number,
                     pair.info().name)
      .toTensor();
}

// Lets autograd differentiate the reference, so that the result can be differentiated, batched or
// traced in turn.
std::pair<Tensor, Tensor> backward_by_reference(const Tensor& grad, Pair pair, Gradient x,
                                                Gradient y) {
  report_reference(pair.label(/*backward=*/true));
  const bool create_graph = at::GradMode::is_enabled();
  const at::AutoGradMode grad_mode(true);
  const at::ScalarType compute = c10::promoteTypes(grad.scalar_type(), at::kFloat);
  // No gradient depends on the values of an operand that was not held.
  const auto stand_in = [&](at::IntArrayRef shape) {
    return at::zeros({}, at::device(grad.device()).dtype(compute)).expand(shape);
  };
  if (!pair.x.defined()) pair.x = stand_in(x.shape);
  if (!pair.y.defined() && y.dtype) pair.y = stand_in(y.shape);

  std::vector<Tensor> leaves;
  for (const auto& [operand, wanted] : {std::pair{&pair.x, x.dtype}, std::pair{&pair.y, y.dtype}}) {
    if (!wanted) continue;
    // The alias keeps apart operands that are one tensor, or that come from one another.
    *operand = operand->to(compute).alias();
    if (!operand->requires_grad()) *operand = operand->detach().set_requires_grad(true);
    leaves.push_back(*operand);
  }
  const Tensor out = by_reference(pair).expand_symint(grad.sym_sizes());
  const std::vector<Tensor> found =
      gradients({out}, leaves, {grad.to(out.scalar_type())}, create_graph);
  return {x.dtype ? found.front() : Tensor(), y.dtype ? found.back() : Tensor()};
}

}  // namespace

// Not in the unnamed namespace: its name is what users see as a result's grad_fn.
struct Binary : autograd::Function<Binary> {
  static constexpr bool is_traceable = true;  // see Note [Compiled autograd]

  // The two tensors repeat `pair`, for autograd to see.
  static Tensor forward(autograd::AutogradContext* ctx, const Tensor& x, const MaybeTensor& y,
                        const Pair& pair, bool in_place) {
    const int reads = reads_of(pair);
    ctx->save_for_backward({reads & kReadsX ? x : Tensor(), reads & kReadsY ? pair.y : Tensor()});
    // The operation, the dtypes, x's rank, and both shapes.
    std::vector<int64_t> record{pair.operation, int64_t(x.scalar_type()),
                                y ? int64_t(y->scalar_type()) : -1, x.dim()};
    record.insert(record.end(), x.sizes().begin(), x.sizes().end());
    if (y) record.insert(record.end(), y->sizes().begin(), y->sizes().end());
    ctx->saved_data["record"] = std::move(record);
    if (!y) ctx->saved_data["number"] = c10::List<double>{pair.number};

    if (!in_place) return fused_binary(pair);
    fused_binary_into(x, pair, /*accumulate=*/false);
    return x.tensor_data();
  }

  static autograd::variable_list backward(autograd::AutogradContext* ctx,
                                          const autograd::variable_list& incoming) {
    const std::vector<int64_t> record = ctx->saved_data.at("record").toIntVector();
    const bool has_y = record[2] >= 0;
    const at::IntArrayRef shapes = at::IntArrayRef(record).slice(4);
    Gradient x{std::nullopt, shapes.slice(0, record[3])}, y{std::nullopt, shapes.slice(record[3])};
    if (ctx->needs_input_grad(0)) x.dtype = at::ScalarType(record[1]);
    if (has_y && ctx->needs_input_grad(1)) y.dtype = at::ScalarType(record[2]);

    const autograd::variable_list held = ctx->get_saved_variables();
    const Pair saved{held[0], held[1],
                     has_y ? 0 : ctx->saved_data.at("number").toDoubleList().get(0),
                     int(record[0])};
    Tensor grad = incoming[0];
    await_collectives({&grad});
    if (at::GradMode::is_enabled() || needs_reference({&grad, &saved.x, &saved.y})) {
      auto [grad_x, grad_y] = backward_by_reference(grad, saved, x, y);
      return {std::move(grad_x), std::move(grad_y), {}, {}};
    }

    // A gradient that is the incoming one is not written again.
    const auto passes = [&](Gradient& wanted, bool unchanged) {
      unchanged &= wanted.dtype == grad.scalar_type() && wanted.shape == grad.sizes();
      if (unchanged) wanted.dtype.reset();
      return unchanged;
    };
    const std::string_view name = saved.info().name;
    const bool x_passes = passes(x, name == "add" || name == "sub"),
               y_passes = passes(y, name == "add");
    const auto [grad_x, grad_y] =
        x.dtype || y.dtype ? fused_binary_backward(grad, saved, x, y) : std::pair<Tensor, Tensor>();
    return {x_passes ? grad : grad_x, y_passes ? grad : grad_y, {}, {}};
  }

  // The operands that the gradients will need.
  static int reads_of(const Pair& pair) {
    return (requires_grad(pair.x) ? pair.info().by_x_reads : 0) |
           (requires_grad(pair.y) ? pair.info().by_y_reads : 0);
  }
};

namespace {

bool records(const Pair& pair) {
  return at::GradMode::is_enabled() && (requires_grad(pair.x) || requires_grad(pair.y));
}

// As in PyTorch, a 0-d CPU tensor goes with any device.
Tensor beside(const char* op, Named operand, const Tensor& other) {
  const Tensor& tensor = operand.tensor;
  if (tensor.dim() > 0 || !tensor.is_cpu() || other.is_cpu()) return tensor;
  check_memory(op, operand);
  return tensor.to(other.device());
}

Pair pair_of(const char* op, const Tensor& x, const Tensor& y, int operation) {
  check_present(op, {"x", x});
  check_present(op, {"y", y});
  return {beside(op, {"x", x}, y), beside(op, {"y", y}, x), 0, operation};
}

Pair pair_of(const char* op, const Tensor& x, const at::Scalar& y, int operation) {
  TORCH_CHECK_TYPE(!y.isComplex(), op, ": a number must be real, but is ", y);
  return {x, {}, y.toDouble(), operation};
}

template <class Y>
Pair checked(const Tensor& x, const Y& y, std::string_view name, const Tensor* out) {
  const char* op = "torchops.binary";
  const Pair pair = pair_of(op, x, y, find_operation(op, name, /*for_users=*/true));
  const auto shape = pair.check(op);
  if (out) {
    check_out(op, *out, shape, pair.result_type(), {"x", pair.x});
    check_no_gradient(op, {"x", pair.x});
    check_no_gradient(op, {"y", pair.y});
  }
  return pair;
}

template <class Y>
void check_binary(const Tensor& x, const Y& y, std::string_view name, bool /*in_place*/,
                  const MaybeTensor& out) {
  checked(x, y, name, out ? &*out : nullptr);
}

template <class Y>
Tensor binary(const Tensor& x, const Y& y, std::string_view name) {
  const char* op = "torchops.binary";
  Pair pair = checked(x, y, name, nullptr);
  await_collectives({&pair.x, &pair.y});
  if (needs_reference({&pair.x, &pair.y})) {
    report_reference(pair.label());
    return by_reference(pair);
  }
  if (!records(pair)) return fused_binary(pair);
  if (Binary::reads_of(pair) & kReadsX) check_savable(op, {"x", pair.x});
  if (Binary::reads_of(pair) & kReadsY) check_savable(op, {"y", pair.y});
  return Binary::apply(pair.x, optional(pair.y), pair, /*in_place=*/false);
}

template <class Y>
Tensor binary_out(const Tensor& x, const Y& y, std::string_view name, bool accumulate,
                  const Tensor& out) {
  const char* op = "torchops.binary";
  Pair pair = checked(x, y, name, &out);
  await_collectives({&pair.x, &pair.y});
  const Named operands[] = {{"x", pair.x}, {"y", pair.y}};
  if (needs_reference({&pair.x, &pair.y, &out})) {
    report_reference(pair.label());
    return accumulate ? out.add_(by_reference(pair)) : out.copy_(by_reference(pair));
  }
  check_writable(op, {"out", out});
  for (const Named& operand : operands) check_apart(op, operand, std::nullopt, {"out", out});
  if (under_a_mode()) return out.copy_(fused_binary(pair, accumulate ? out : Tensor()));
  fused_binary_into(out, pair, accumulate);
  return out;
}

Pair checked_fill(const Tensor& x, const at::Scalar& value) {
  const char* op = "torchops.fill_";
  const Pair pair = pair_of(op, x, value, find_operation(op, "_fill"));
  pair.check(op);
  const at::ScalarType dtype = x.scalar_type();
  const float single = pair.number;
  const double stored = dtype == at::kDouble  ? pair.number
                        : dtype == at::kFloat ? single
                        : dtype == at::kHalf  ? float(at::Half(single))
                                              : float(at::BFloat16(single));
  TORCH_CHECK(std::isfinite(stored) || !std::isfinite(pair.number), op, ": value is ", pair.number,
              ", which overflows x's dtype, ", c10::getDtypeNames(dtype).first);
  return pair;
}

Pair checked_fill(const Tensor& x, const Tensor& value) {
  const char* op = "torchops.fill_";
  check_present(op, {"x", x});
  check_present(op, {"value", value});
  const bool is_whole = c10::isIntegralType(value.scalar_type(), /*includeBool=*/true);
  if (!is_whole) check_float(op, "value", value.scalar_type());
  check_memory(op, {"value", value});
  TORCH_CHECK(value.dim() == 0, op, ": value must be a number or a 0-d tensor, but has shape ",
              value.sym_sizes());
  const Pair pair{x, beside(op, {"value", is_whole ? value.to(x.scalar_type()) : value}, x), 0,
                  find_operation(op, "_fill")};
  pair.check(op);
  return pair;
}

template <class Value>
void check_fill(const Tensor& x, const Value& value, bool /*in_place*/,
                const MaybeTensor& /*out*/) {
  checked_fill(x, value);
}

template <class Value>
Tensor fill(const Tensor& x, const Value& value) {
  const char* op = "torchops.fill_";
  Pair pair = checked_fill(x, value);
  if (needs_reference({&x, &pair.y})) {
    check_mutable(op, {"x", x});
    report_reference(pair.label());
    return pair.y.defined() ? x.fill_(pair.y) : x.fill_(pair.number);
  }
  check_writable(op, {"x", x});
  // One of x's own elements would be read while it is written.
  if (pair.y.defined() && pair.y.is_alias_of(x)) pair.y = pair.y.clone();
  if (under_a_mode()) {
    return x.copy_(records(pair) ? Binary::apply(x, optional(pair.y), pair, false)
                                 : fused_binary(pair));
  }
  if (records(pair)) {
    record_in_place(op, x,
                    [&] { return Binary::apply(x, optional(pair.y), pair, /*in_place=*/true); });
  } else {
    fused_binary_into(x, pair, /*accumulate=*/false);
  }
  return x;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, m) {
  const std::string out = ", str op, *, bool accumulate=False, Tensor(a!) out) -> Tensor(a!)";
  define_composite(m, "binary(Tensor x, Tensor y, str op) -> Tensor", TORCH_FN(binary<Tensor>));
  define_composite(m, "binary.Scalar(Tensor x, Scalar y, str op) -> Tensor",
                   TORCH_FN(binary<at::Scalar>));
  define_check(m, "binary", "Tensor x, Tensor y, str op", TORCH_FN(check_binary<Tensor>));
  define_check(m, "binary_number", "Tensor x, Scalar y, str op",
               TORCH_FN(check_binary<at::Scalar>));
  define_composite(m, "binary.out(Tensor x, Tensor y" + out, TORCH_FN(binary_out<Tensor>));
  define_composite(m, "binary.Scalar_out(Tensor x, Scalar y" + out,
                   TORCH_FN(binary_out<at::Scalar>));
  // First, or a 0-d tensor would be taken for a Scalar, and lose its gradient.
  define_composite(m, "fill_.Tensor(Tensor(a!) x, Tensor value) -> Tensor(a!)",
                   TORCH_FN(fill<Tensor>));
  define_composite(m, "fill_(Tensor(a!) x, Scalar value) -> Tensor(a!)",
                   TORCH_FN(fill<at::Scalar>));
  define_check(m, "fill", "Tensor x, Tensor value", TORCH_FN(check_fill<Tensor>));
  define_check(m, "fill_number", "Tensor x, Scalar value", TORCH_FN(check_fill<at::Scalar>));
}

}  // namespace torchops
