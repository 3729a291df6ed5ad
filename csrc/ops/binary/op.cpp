// The public ops binary and fill_.
#include "ops/binary/passes.h"
#include "runtime/autograd.h"
#include "runtime/registration.h"

namespace torchops {

class Binary final : public Differentiable<Binary> {
 public:
  Binary() = default;
  Binary(const char* op, Pair pair) : pair_(std::move(pair)), sizes_(pair_.check(op)) { name = op; }

 private:
  Inputs inputs() override { return {{"x", &pair_.x}, {"y", &pair_.y}}; }
  Label label() const override { return pair_.label(); }
  Set saved_inputs() const override { return pair_.reads(has(wanted, 0), has(wanted, 1)); }
  void fields(Record& record) override { record(pair_.operation, pair_.number); }
  c10::SymDimVector result_sizes() override { return sizes_; }
  at::ScalarType result_type() override { return pair_.result_type(); }

  Tensors reference(const Tensor& onto) override {
    const Tensor result = call_python("torchops::_binary_reference", pair_.x, optional(pair_.y),
                                      pair_.number, pair_.name())
                              .toTensor();
    return {onto.defined() ? onto.add(result) : result};
  }

  Tensors fused_forward(const Tensor& out, const Tensor& onto) override {
    return {forward_pass(pair_, sizes_, out, onto)};
  }

  Tensors fused_backward(at::TensorList grads) override {
    const Tensor& grad = grads[0];
    // A gradient that is the incoming one is not written again.
    const auto missing = [&](int i, bool is_incoming) -> Gradient {
      is_incoming &= dtypes[i] == grad.scalar_type() && at::IntArrayRef(shapes[i]) == grad.sizes();
      return {is_incoming ? std::nullopt : gradient_type(i), shapes[i]};
    };
    const Gradient x = missing(0, pair_.operation == kAdd || pair_.operation == kSub),
                   y = missing(1, pair_.operation == kAdd);
    if (!x.dtype && !y.dtype) return {grad, grad};
    const Tensors found = backward_pass(grad, pair_, x, y);
    return {x.dtype ? found[0] : grad, y.dtype ? found[1] : grad};
  }

  // Only fill_ works in place. Its reference is the stock op, which needs no copy.
  Tensor copy_result_to(const Tensor& x) override {
    if (fuses()) return Op::copy_result_to(x);
    report_reference(label());
    return pair_.y.defined() ? x.fill_(pair_.y) : x.fill_(pair_.number);
  }

  Pair pair_{};
  c10::SymDimVector sizes_;  // of the result
};

namespace {

double real_number(const char* op, const at::Scalar& number) {
  TORCH_CHECK_TYPE(!number.isComplex(), op, ": a number must be real, but is ", number);
  return number.toDouble();
}

Binary binary(const char* op, const Tensor& x, const Tensor& y, std::string_view name) {
  const int operation = Pair::find(op, name, /*for_users=*/true);
  check_present(op, {"x", x});
  check_present(op, {"y", y});
  return Binary(op, {moved_if_scalar(op, {"x", x}, y.device()),
                     moved_if_scalar(op, {"y", y}, x.device()), 0, operation});
}

Binary binary_of_number(const char* op, const Tensor& x, const at::Scalar& y,
                        std::string_view name) {
  const int operation = Pair::find(op, name, /*for_users=*/true);
  const double number = real_number(op, y);
  return Binary(op, {x, {}, number, operation});
}

Binary fill(const char* op, const Tensor& x, const Tensor& value) {
  check_present(op, {"x", x});
  check_present(op, {"value", value});
  const bool is_whole = c10::isIntegralType(value.scalar_type(), /*includeBool=*/true);
  if (!is_whole) check_float(op, "value", value.scalar_type());
  check_memory(op, {"value", value});
  TORCH_CHECK(value.dim() == 0, op, ": value must be a number or a 0-d tensor, but has shape ",
              value.sym_sizes());
  Tensor y =
      moved_if_scalar(op, {"value", is_whole ? value.to(x.scalar_type()) : value}, x.device());
  // One of x's own elements would be read while it is written.
  if (is_in_storage(x) && is_in_storage(y) && y.is_alias_of(x)) y = y.clone();
  return Binary(op, {x, y, 0, kFill});
}

Binary fill_with_number(const char* op, const Tensor& x, const at::Scalar& value) {
  const double number = real_number(op, value);
  Binary call(op, {x, {}, number, kFill});
  const at::ScalarType dtype = x.scalar_type();
  const float single = number;
  const double stored = dtype == at::kDouble  ? number
                        : dtype == at::kFloat ? single
                        : dtype == at::kHalf  ? float(at::Half(single))
                                              : float(at::BFloat16(single));
  TORCH_CHECK(std::isfinite(stored) || !std::isfinite(number), op, ": value is ", number,
              ", which overflows x's dtype, ", c10::getDtypeNames(dtype).first);
  return call;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, m) {
  define_op(m, {"binary", "", "binary.out"}, "Tensor x, Tensor y, str op", binary);
  define_op(m, {"binary.Scalar", "", "binary.Scalar_out", "binary_number"},
            "Tensor x, Scalar y, str op", binary_of_number);
  // First, or a 0-d tensor would be taken for a Scalar, and lose its gradient.
  define_op(m, {"", "fill_.Tensor", "", "fill"}, "Tensor x, Tensor value", fill);
  define_op(m, {"", "fill_", "", "fill_number"}, "Tensor x, Scalar value", fill_with_number);
}

}  // namespace torchops
