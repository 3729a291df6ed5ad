// rotary: its checks, its passes and its schema.
#include <ATen/ops/zeros.h>

#include "ops/rotary/programs.h"
#include "runtime/allocation.h"
#include "runtime/autograd.h"
#include "runtime/launch.h"
#include "runtime/mask.h"
#include "runtime/registration.h"

namespace torchops {
namespace {

void check_rotary(const char* op, const Tensor& x, const Tensor& cos, const Tensor& sin) {
  check_float_tensor(op, {"x", x});
  TORCH_CHECK(x.dim() > 0, op, ": x must have an axis, but is 0-d");
  for (const Named table : {Named{"cos", cos}, Named{"sin", sin}}) {
    check_float_tensor(op, table);
    check_device(op, table, {"x", x});
    TORCH_CHECK(table.tensor.dim() > 0, op, ": ", table.name, " must have an axis, but is 0-d");
    const c10::SymIntArrayRef own = table.tensor.sym_sizes(), full = x.sym_sizes();
    TORCH_CHECK(broadcasts_to(own.slice(0, own.size() - 1), full.slice(0, full.size() - 1)), op,
                ": ", table.name, " of shape ", own, " does not broadcast to x of shape ", full,
                " along the axes before the last");
  }
  const c10::SymInt turned = cos.sym_size(-1);
  TORCH_CHECK(same_shape(turned, sin.sym_size(-1)), op, ": cos of shape ", cos.sym_sizes(),
              " and sin of shape ", sin.sym_sizes(), " must have the same last axis");
  TORCH_CHECK(
      (turned % 2).sym_eq(0).sym_and(turned.sym_le(x.sym_size(-1))).expect_true(__FILE__, __LINE__),
      op, ": the last axis of cos must be even and at most that of x, but cos has shape ",
      cos.sym_sizes(), " and x has ", x.sym_sizes());
}

// A launch over some columns of each row of x.
class Columns {
 public:
  // With `halves`, it covers the first half of `count`, and each tensor also fills the next slot
  // with its second half.
  Columns(bool backward, const ProgramInfo& program, const Tensor& x, int64_t first, int64_t count,
          bool halves)
      : shape_(shape_of(x, halves ? count / 2 : count)),
        first_(first),
        halves_(halves),
        launch_({"rotary", "", backward}, program, {}, x, shape_, row_order(x)) {}

  Columns& with(int slot, const Tensor& tensor) {
    if (!tensor.defined()) return *this;
    at::DimVector strides(shape_.size());
    for (size_t axis = 0; axis < shape_.size(); ++axis) {
      strides[axis] =
          broadcast_stride(tensor.sizes(), tensor.strides(), kNoDim, shape_.size(), axis);
    }
    launch_.with_strides(slot, tensor, strides, first_ * strides.back());
    if (halves_) launch_.with_strides(slot + 1, tensor, strides, shape_.back() * strides.back());
    return *this;
  }

  void run() { launch_.run(); }

 private:
  static at::DimVector shape_of(const Tensor& x, int64_t columns) {
    at::DimVector shape(x.sizes());
    shape.back() = columns;
    return shape;
  }

  const at::DimVector shape_;
  const int64_t first_;
  const bool halves_;
  Launch launch_;
};

template <class Pairing>
const ProgramInfo& rotation(bool backward) {
  return backward ? kProgramInfo<Rotate<Pairing, true>> : kProgramInfo<Rotate<Pairing, false>>;
}

// With an `order` of axes for its result, it is the backward, and x is the incoming gradient.
Tensor rotate(const Tensor& x, const Tensor& cos, const Tensor& sin, bool interleaved,
              at::ScalarType dtype, at::OptionalIntArrayRef order) {
  const char* op = "torchops._rotary";
  check_rotary(op, x, cos, sin);
  check_float(op, "dtype", dtype);
  const bool backward = order.has_value();
  if (backward) check_order(op, *order, x.dim());
  const Tensor out = backward ? unfilled(x.sym_sizes(), *order, x.options().dtype(dtype))
                              : unfilled_like(x, dtype);
  if (!has_work(out)) return out;

  using S = RotarySlots;
  const int64_t turned = cos.size(-1), rest = x.size(-1) - turned;
  if (turned > 0) {
    Columns(backward, interleaved ? rotation<ByNeighbours>(backward) : rotation<ByHalves>(backward),
            out, 0, turned, !interleaved)
        .with(S::kX, x)
        .with(S::kCos, cos)
        .with(S::kSin, sin)
        .with(S::kOut, out)
        .run();
  }
  if (rest > 0) {
    Columns(backward, kProgramInfo<PassThrough>, out, turned, rest, /*halves=*/false)
        .with(PassThrough::kX, x)
        .with(PassThrough::kOut, out)
        .run();
  }
  return out;
}

std::tuple<MaybeTensor, MaybeTensor> table_gradients(const Tensor& grad, const Tensor& x,
                                                     const Tensor& cos, const Tensor& sin,
                                                     bool interleaved, bool of_cos, bool of_sin) {
  const char* op = "torchops._rotary_table_gradients";
  check_rotary(op, x, cos, sin);
  check_float_tensor(op, {"grad", grad});
  check_full(op, {"grad", grad}, {"x", x});
  const auto allocate = [&](const Tensor& table) {
    const Tensor sums = unfilled(table.sym_sizes(), table.options());
    return has_work(x) ? sums : sums.zero_();
  };
  const Tensor grad_cos = of_cos ? allocate(cos) : Tensor();
  const Tensor grad_sin = of_sin ? allocate(sin) : Tensor();
  if (has_work(x) && has_work(cos)) {
    using S = RotarySlots;
    Columns(/*backward=*/true,
            interleaved ? kProgramInfo<RotaryTableGradients<ByNeighbours>>
                        : kProgramInfo<RotaryTableGradients<ByHalves>>,
            x, 0, cos.size(-1), !interleaved)
        .with(S::kX, x)
        .with(S::kGrad, grad)
        .with(S::kCos, grad_cos)
        .with(S::kSin, grad_sin)
        .run();
  }
  return {optional(grad_cos), optional(grad_sin)};
}

}  // namespace

class Rotary final : public Differentiable<Rotary> {
 public:
  static Rotary checked(const char* op, const Tensor& x, const Tensor& cos, const Tensor& sin,
                        bool interleaved, MaybeType dtype) {
    check_rotary(op, x, cos, sin);
    Rotary call;
    call.name = op;
    call.recorded_shapes = 0;
    call.x_ = x, call.cos_ = cos, call.sin_ = sin;
    call.interleaved_ = interleaved;
    call.dtype_ = dtype.value_or(x.scalar_type());
    check_float(op, "dtype", call.dtype_);
    return call;
  }

 private:
  enum : int { kX, kCos, kSin };

  Inputs inputs() override { return {{"x", &x_}, {"cos", &cos_}, {"sin", &sin_}}; }
  Label label() const override { return {"rotary", ""}; }
  bool wants_tables() const { return has(wanted, kCos) || has(wanted, kSin); }
  Set saved_inputs() const override { return wants_tables() ? kEvery : ~only(kX); }
  void fields(Record& record) override { record(interleaved_, order_); }

  Tensors reference(const Tensor& /*onto*/) override {
    return {call_python("torchops::_rotary_reference", x_, cos_, sin_, interleaved_, dtype_)
                .toTensor()};
  }

  Tensor rotated(const Tensor& x, at::ScalarType dtype, at::OptionalIntArrayRef order) {
    return call_helper<rotate>("torchops::_rotary", x, cos_, sin_, interleaved_, dtype, order);
  }

  Tensors fused_forward(const Tensor& /*out*/, const Tensor& /*onto*/) override {
    Tensor out = rotated(x_, dtype_, std::nullopt);
    if (wanted) order_ = axis_order(out);
    return {std::move(out)};
  }

  Tensors fused_backward(at::TensorList grads) override {
    Tensors found{has(wanted, kX) ? rotated(grads[0], *dtypes[kX], at::IntArrayRef(order_))
                                  : Tensor()};
    if (wants_tables()) {
      const Tensors of_tables = tensors_in(
          call_helper<table_gradients>("torchops::_rotary_table_gradients", grads[0], x_, cos_,
                                       sin_, interleaved_, has(wanted, kCos), has(wanted, kSin)));
      found.append(of_tables.begin(), of_tables.end());
    }
    found.resize(kSin + 1);
    return found;
  }

  Tensors reference_backward(at::TensorList grads) override {
    dtype_ = c10::promoteTypes(grads[0].scalar_type(), at::kFloat);
    // x's own gradient does not depend on x.
    if (!x_.defined())
      x_ = at::zeros({}, grads[0].options().dtype(*dtypes[kX])).expand_as(grads[0]);
    return differentiate_reference(grads, wanted);
  }

  Tensor x_, cos_, sin_;
  bool interleaved_ = false;
  at::ScalarType dtype_ = at::kFloat;  // of the result
  at::DimVector order_;                // of its axes, which x's gradient has too
};

TORCH_LIBRARY_FRAGMENT(torchops, m) {
  define_op(m, {"rotary"},
            "Tensor x, Tensor cos, Tensor sin, bool interleaved=False, ScalarType? dtype=None",
            Rotary::checked);
  define_helper<rotate>(m,
                        "_rotary(Tensor x, Tensor cos, Tensor sin, bool interleaved,"
                        " ScalarType dtype, int[]? order) -> Tensor");
  define_helper<table_gradients>(
      m,
      "_rotary_table_gradients(Tensor grad, Tensor x, Tensor cos, Tensor sin, bool interleaved,"
      " bool of_cos, bool of_sin) -> (Tensor?, Tensor?)");
}

}  // namespace torchops
