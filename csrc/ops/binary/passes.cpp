#include "ops/binary/passes.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/result_type.h>

#include "runtime/allocation.h"
#include "runtime/launch.h"
#include "runtime/lookup.h"
#include "runtime/registration.h"

namespace torchops {
namespace {

using S = BinarySlots;

template <int... kIndex>
struct OperationTable {
  static constexpr std::string_view names[] = {BinaryEntry<kIndex>::name...};
  static constexpr Reads by_x[] = {BinaryEntry<kIndex>::by_x_reads...},
                         by_y[] = {BinaryEntry<kIndex>::by_y_reads...};
};
template <int... kIndex>
OperationTable<kIndex...> table_of(std::integer_sequence<int, kIndex...>);
using Table = decltype(table_of(std::make_integer_sequence<int, kOperations>{}));

// Whether an operand of this shape is full-size. A 0-d one does not widen the arithmetic, so it
// stays a broadcast operand beside a single element.
bool is_full(c10::SymIntArrayRef shape, const Tensor& result) {
  return shape.empty() ? result.dim() == 0 : c10::multiply_integers(shape) == result.sym_numel();
}

// Memory for a result: dense, in the order of axes of the first full-size operand.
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
  bool has_broadcast;
  bool swapped;  // x is the broadcast operand

  template <template <class, bool> class Program>
  const ProgramInfo& program(const Pair& pair) const {
    if (pair.operation < Arithmetic::kEnd) {
      return has_broadcast ? kProgramInfo<Program<Arithmetic, true>>
                           : kProgramInfo<Program<Arithmetic, false>>;
    }
    return has_broadcast ? kProgramInfo<Program<Power, true>> : kProgramInfo<Program<Power, false>>;
  }
  std::array<double, 4> params(const Pair& pair, bool wants_x = false, bool wants_y = false) const {
    std::array<double, 4> params;
    params[S::kWhichOperation] = pair.operation;
    params[S::kIsSwapped] = swapped;
    params[S::kWantsX] = wants_x;
    params[S::kWantsY] = wants_y;
    return params;
  }
};

Tensor launch_forward(const Pair& pair, c10::SymIntArrayRef shape, Tensor out, const Tensor& onto) {
  if (!out.defined())
    out = empty_for(shape, pair.x.options().dtype(pair.result_type()), {pair.x, pair.y});
  if (!has_work(out)) return out;
  const at::DimVector order = axis_order(out);
  const bool x_full = is_full(pair.x.sym_sizes(), out);
  const bool y_full = pair.y.defined() && is_full(pair.y.sym_sizes(), out);
  // If both are broadcast, one is read through strides of zero. That should not be along the
  // fastest axis.
  const auto fastest =
      std::find_if(order.rbegin(), order.rend(), [&](int64_t axis) { return out.size(axis) > 1; });
  const bool swapped = !x_full && (y_full || broadcast_stride(pair.x.sizes(), pair.x.strides(),
                                                              kNoDim, out.dim(), *fastest) == 0);
  const Arrangement slots{!(x_full && y_full), swapped};
  const Tensor x = pair.operation == kFill ? Tensor() : pair.x;
  Launch launch(pair.label(), slots.program<BinaryForward>(pair), slots.params(pair), out, order);
  launch.expect(slots.program<BinaryBackward>(pair));
  launch.with(S::kFull, swapped ? pair.y : x)
      .with(S::kOther, swapped ? x : pair.y, kNoDim, pair.number)
      .with(S::kOnto, onto)
      .with(S::kOut, out)
      .run();
  return out;
}

Tensor forward_op(const Tensor& x, const MaybeTensor& y, double number, std::string_view name,
                  const MaybeTensor& onto) {
  const char* op = "torchops._binary";
  const Pair pair{x, y.value_or(Tensor()), number, Pair::find(op, name)};
  const c10::SymDimVector shape = pair.check(op);
  if (onto) {
    check_float_tensor(op, {"onto", *onto});
    check_device(op, {"onto", *onto}, {"x", x});
    TORCH_CHECK(same_shape(onto->sym_sizes(), shape), op, ": onto must have the shape ", shape);
  }
  return launch_forward(pair, shape, {}, onto.value_or(Tensor()));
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
  const bool y_is_broadcast =
      grad_y.defined() ? is_broadcast(grad_y) : y_is_number || is_broadcast(saved.y);
  const Arrangement slots{swapped || y_is_broadcast, swapped};
  const Tensor &of_full = swapped ? grad_y : grad_x, &of_other = swapped ? grad_x : grad_y;

  const Tensor& lead = of_full.defined() ? of_full : grad;
  const at::DimVector order =
      axis_order(lead.dim() == grad.dim() ? lead : lead.expand(grad.sizes()));
  Launch(saved.label().of_backward(), slots.program<BinaryBackward>(saved),
         slots.params(saved, grad_x.defined(), grad_y.defined()), grad, order)
      .with(S::kFull, swapped ? saved.y : saved.x)
      .with(S::kOther, swapped ? saved.x : saved.y, kNoDim, saved.number)
      .with(S::kGrad, grad)
      .with(S::kGradFull, of_full)
      .with(S::kGradOther, of_other)
      .run();
}

std::tuple<MaybeTensor, MaybeTensor> backward_op(const Tensor& grad, const MaybeTensor& x,
                                                 const MaybeTensor& y, double number,
                                                 std::string_view name, c10::SymIntArrayRef x_shape,
                                                 c10::SymIntArrayRef y_shape, MaybeType x_type,
                                                 MaybeType y_type) {
  const char* op = "torchops._binary_backward";
  const Pair saved{x.value_or(Tensor()), y.value_or(Tensor()), number, Pair::find(op, name)};
  check_float_tensor(op, {"grad", grad});
  const int reads = saved.reads(x_type.has_value(), y_type.has_value());
  TORCH_CHECK((x || !(reads & kReadsX)) && (y || !y_type || !(reads & kReadsY)), op, ": ", name,
              " needs its operands");
  TORCH_CHECK(y || !(reads & kReadsY) || same_shape(x_shape, grad.sym_sizes()), op,
              ": beside a number, x of shape ", x_shape, " cannot have a grad of shape ",
              grad.sym_sizes());

  const auto allocate = [&](Named operand, c10::SymIntArrayRef shape, MaybeType type) {
    if (operand.tensor.defined()) {
      check_float_tensor(op, operand);
      check_device(op, operand, {"grad", grad});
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

int Pair::find(const char* op, std::string_view name, bool for_users) {
  return find_name(Table::names, op, "op", name, for_users);
}

std::string_view Pair::name() const { return Table::names[operation]; }

int Pair::reads(bool by_x, bool by_y) const {
  return (by_x ? Table::by_x[operation] : 0) | (by_y ? Table::by_y[operation] : 0);
}

at::ScalarType Pair::result_type() const {
  const bool promotes = y.defined() && y.dtype() != x.dtype() && operation != kFill;
  return promotes ? at::result_type(x, y) : x.scalar_type();
}

c10::SymDimVector Pair::check(const char* op) const {
  check_float_tensor(op, {"x", x});
  if (!y.defined()) return c10::SymDimVector(x.sym_sizes());
  check_float_tensor(op, {"y", y});
  check_device(op, {"y", y}, {"x", x});
  try {
    return at::infer_size_symdimvector(x.sym_sizes(), y.sym_sizes());
  } catch (const c10::Error&) {
    TORCH_CHECK(false, op, ": x of shape ", x.sym_sizes(), " and y of shape ", y.sym_sizes(),
                " do not broadcast together");
  }
}

Tensor forward_pass(const Pair& pair, c10::SymIntArrayRef shape, const Tensor& out,
                    const Tensor& onto) {
  // The helper op would check the operands again, which shows in the time of a small call.
  if (out.defined() || is_unobserved()) return launch_forward(pair, shape, out, onto);
  return call_helper<forward_op>("torchops::_binary", pair.x, optional(pair.y), pair.number,
                                 pair.name(), optional(onto));
}

Tensors backward_pass(const Tensor& grad, const Pair& saved, Gradient x, Gradient y) {
  return tensors_in(call_helper<backward_op>(
      "torchops::_binary_backward", grad, optional(saved.x), optional(saved.y), saved.number,
      saved.name(), c10::fromIntArrayRefKnownNonNegative(x.shape),
      c10::fromIntArrayRefKnownNonNegative(y.shape), x.dtype, y.dtype));
}

TORCH_LIBRARY_FRAGMENT(torchops, m) {
  define_helper<forward_op>(
      m, "_binary(Tensor x, Tensor? y, float number, str op, Tensor? onto) -> Tensor");
  define_helper<backward_op>(
      m,
      "_binary_backward(Tensor grad, Tensor? x, Tensor? y, float number, str op,"
      " SymInt[] x_shape, SymInt[] y_shape, ScalarType? x_dtype, ScalarType? y_dtype)"
      " -> (Tensor?, Tensor?)");
}

}  // namespace torchops
