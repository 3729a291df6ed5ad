#include "ops/binary/passes.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/result_type.h>

#include "runtime/allocation.h"
#include "runtime/launch.h"
#include "runtime/registration.h"
#include "runtime/torch_private.h"

namespace torchops {
namespace {

using S = BinarySlots;

// A 0-d operand does not widen the arithmetic, so it stays a broadcast operand beside a single
// element.
bool is_full(c10::SymIntArrayRef shape, const Tensor& result) {
  return shape.empty() ? result.dim() == 0 : c10::multiply_integers(shape) == result.sym_numel();
}

// Dense, in the order of axes of the first full-size operand.
Tensor empty_for(c10::SymIntArrayRef shape, at::TensorOptions options, at::TensorList operands) {
  for (const Tensor& lead : operands) {
    if (!lead.defined() || lead.sym_numel() != c10::multiply_integers(shape)) continue;
    return unfilled_like(lead.sym_sizes() == shape ? lead : lead.expand_symint(shape),
                         options.dtype().toScalarType());
  }
  return unfilled(shape, options);
}

// How x and y take a program's slots.
struct Arrangement {
  bool has_side;
  bool swapped;  // x is the broadcast operand

  ProgramId program(Pass pass, const Pair& pair) const {
    return {.pass = pass, .function = pair.operation, .has_broadcast = has_side};
  }
  std::array<double, 4> params(const Pair& pair, bool wants_x = false, bool wants_y = false) const {
    std::array<double, 4> params;
    params[S::kWhichOperation] = pair.operation;
    params[S::kIsSwapped] = swapped;
    params[S::kWantsX] = wants_x;
    params[S::kWantsY] = wants_y;
    return params;
  }
  Launch& attach(Launch&& launch, const Tensor& x, const Tensor& y, double number) const {
    launch.full(S::kFull, swapped ? y : x);
    return has_side ? launch.side(S::kOther, swapped ? x : y, std::nullopt, number)
                    : launch.full(S::kOther, y);
  }
};

void launch_forward(const Pair& pair, const Tensor& onto, const Tensor& out) {
  if (!has_work(out)) return;
  const at::DimVector order = axis_order(out);
  const bool x_full = is_full(pair.x.sym_sizes(), out);
  const bool y_full = pair.y.defined() && is_full(pair.y.sym_sizes(), out);
  // If both are broadcast, one is read through strides of zero. That should not be along the
  // fastest axis.
  const auto fastest =
      std::find_if(order.rbegin(), order.rend(), [&](int64_t axis) { return out.size(axis) > 1; });
  const bool swapped =
      !x_full && (y_full || broadcast_stride(pair.x, std::nullopt, out.dim(), *fastest) == 0);
  const Arrangement slots{!(x_full && y_full), swapped};
  const Tensor x = pair.info().value_reads & kReadsX ? pair.x : Tensor();
  slots
      .attach(Launch(pair.label(), slots.program(Pass::kBinaryForward, pair), slots.params(pair),
                     out, order),
              x, pair.y, pair.number)
      .full(S::kOnto, onto)
      .full(S::kOut, out)
      .run();
}

Tensor binary_forward(const Tensor& x, const MaybeTensor& y, double number, std::string_view name,
                      const MaybeTensor& onto) {
  const char* op = "torchops._binary";
  const Pair pair{x, y.value_or(Tensor()), number, find_operation(op, name)};
  const c10::SymDimVector shape = pair.check(op);
  const Tensor out = empty_for(shape, x.options().dtype(pair.result_type()), {x, pair.y});
  if (onto) {
    check_memory(op, {"onto", *onto});
    check_full(op, {"onto", *onto}, {"the result", out});
    check_float(op, "onto", onto->scalar_type());
  }
  launch_forward(pair, onto.value_or(Tensor()), out);
  return out;
}

// Writes grad_x and grad_y, of which at most one is broadcast.
void launch_backward(const Tensor& grad, const Pair& saved, const Tensor& grad_x,
                     const Tensor& grad_y) {
  const auto is_broadcast = [&](const Tensor& operand) {
    return operand.defined() && !is_full(operand.sym_sizes(), grad);
  };
  const bool swapped =
      is_broadcast(grad_x) || (is_broadcast(saved.x) && !grad_x.defined() && !is_broadcast(grad_y));
  const bool y_is_number = !saved.y.defined() && !grad_y.defined();
  const bool y_is_side =
      grad_y.defined() ? is_broadcast(grad_y) : y_is_number || is_broadcast(saved.y);
  const Arrangement slots{swapped || y_is_side, swapped};
  const Tensor &of_full = swapped ? grad_y : grad_x, &of_other = swapped ? grad_x : grad_y;

  const Tensor& lead = of_full.defined() ? of_full : grad;
  const at::DimVector order =
      axis_order(lead.dim() == grad.dim() ? lead : lead.expand(grad.sizes()));
  Launch launch(saved.label(true), slots.program(Pass::kBinaryBackward, saved),
                slots.params(saved, grad_x.defined(), grad_y.defined()), grad, order);
  slots.attach(std::move(launch), saved.x, saved.y, saved.number)
      .full(S::kGrad, grad)
      .full(S::kGradFull, of_full);
  slots.has_side ? launch.side(S::kGradOther, of_other, std::nullopt)
                 : launch.full(S::kGradOther, of_other);
  launch.run();
}

std::tuple<MaybeTensor, MaybeTensor> binary_backward(const Tensor& grad, const MaybeTensor& x,
                                                     const MaybeTensor& y, double number,
                                                     std::string_view name,
                                                     c10::SymIntArrayRef x_shape,
                                                     c10::SymIntArrayRef y_shape, MaybeType x_type,
                                                     MaybeType y_type) {
  const char* op = "torchops._binary_backward";
  const Pair saved{x.value_or(Tensor()), y.value_or(Tensor()), number, find_operation(op, name)};
  check_present(op, {"grad", grad});
  check_memory(op, {"grad", grad});
  check_float(op, "grad", grad.scalar_type());
  const int reads = (x_type ? saved.info().by_x_reads : 0) | (y_type ? saved.info().by_y_reads : 0);
  TORCH_CHECK((x || !(reads & kReadsX)) && (y || !y_type || !(reads & kReadsY)), op, ": ", name,
              " needs its operands");
  TORCH_CHECK(y || !(reads & kReadsY) || same_shape(x_shape, grad.sym_sizes()), op,
              ": beside a number, x of shape ", x_shape, " cannot have a grad of shape ",
              grad.sym_sizes());

  const auto allocate = [&](Named operand, c10::SymIntArrayRef shape, MaybeType type) {
    if (operand.tensor.defined()) {
      check_float(op, operand.name, operand.tensor.scalar_type());
      check_device(op, operand, {"grad", grad});
      check_memory(op, operand);
      TORCH_CHECK(same_shape(operand.tensor.sym_sizes(), shape), op, ": ", operand.name,
                  " has shape ", operand.tensor.sym_sizes(), ", but had shape ", shape);
    }
    check_broadcast_shape(op, operand.name, shape, {"grad", grad}, std::nullopt);
    if (!type) return Tensor();
    check_float(op, "a gradient", *type);
    const at::TensorOptions options = grad.options().dtype(*type);
    if (!has_work(grad)) return at::empty_symint(shape, options).zero_();
    if (!is_full(shape, grad)) return at::empty_symint(shape, options);
    const Tensor full = empty_for(grad.sym_sizes(), options, {saved.x, saved.y, grad});
    return grad.sym_sizes() == shape ? full : full.view_symint(shape);
  };
  const Tensor grad_x = allocate({"x", saved.x}, x_shape, x_type);
  const Tensor grad_y = allocate({"y", saved.y}, y_shape, y_type);

  // Sums along different axes take a pass each, as one would need a partial sum for every element.
  if (has_work(grad) && x_type && y_type && !is_full(x_shape, grad) && !is_full(y_shape, grad)) {
    launch_backward(grad, saved, grad_x, {});
    launch_backward(grad, saved, {}, grad_y);
  } else if (has_work(grad) && (x_type || y_type)) {
    launch_backward(grad, saved, grad_x, grad_y);
  }
  return {optional(grad_x), optional(grad_y)};
}

}  // namespace

at::ScalarType Pair::result_type() const {
  const bool promotes = y.defined() && y.dtype() != x.dtype() && info().value_reads == kReadsBoth;
  return promotes ? at::result_type(x, y) : x.scalar_type();
}

c10::SymDimVector Pair::check(const char* op) const {
  check_present(op, {"x", x});
  for (const Named operand : {Named{"x", x}, Named{"y", y}}) {
    if (!operand.tensor.defined()) continue;
    check_float(op, operand.name, operand.tensor.scalar_type());
    check_dense(op, operand);
    check_device(op, operand, {"x", x});
    check_memory(op, operand);
  }
  if (!y.defined()) return c10::SymDimVector(x.sym_sizes());
  try {
    return at::infer_size_symdimvector(x.sym_sizes(), y.sym_sizes());
  } catch (const c10::Error&) {
    TORCH_CHECK(false, op, ": x of shape ", x.sym_sizes(), " and y of shape ", y.sym_sizes(),
                " do not broadcast together");
  }
}

Tensor fused_binary(const Pair& pair, const Tensor& onto) {
  return call_helper<binary_forward>("torchops::_binary", pair.x, optional(pair.y), pair.number,
                                     pair.info().name, optional(onto));
}

void fused_binary_into(const Tensor& out, const Pair& pair, bool accumulate) {
  launch_forward(pair, accumulate ? out : Tensor(), out);
  torch_private::bump_version(out);
}

std::pair<Tensor, Tensor> fused_binary_backward(const Tensor& grad, const Pair& saved, Gradient x,
                                                Gradient y) {
  const auto [grad_x, grad_y] = call_helper<binary_backward>(
      "torchops::_binary_backward", grad, optional(saved.x), optional(saved.y), saved.number,
      saved.info().name, c10::fromIntArrayRefKnownNonNegative(x.shape),
      c10::fromIntArrayRefKnownNonNegative(y.shape), x.dtype, y.dtype);
  return {grad_x.value_or(Tensor()), grad_y.value_or(Tensor())};
}

TORCH_LIBRARY_FRAGMENT(torchops, m) {
  define_helper(m, "_binary(Tensor x, Tensor? y, float number, str op, Tensor? onto) -> Tensor",
                TORCH_FN(binary_forward));
  define_helper(m,
                "_binary_backward(Tensor grad, Tensor? x, Tensor? y, float number, str op,"
                " SymInt[] x_shape, SymInt[] y_shape, ScalarType? x_dtype, ScalarType? y_dtype)"
                " -> (Tensor?, Tensor?)",
                TORCH_FN(binary_backward));
}

}  // namespace torchops
