// batch_norm and group_norm: their schemas, what they save, and their backward in stock ops.
#include <ATen/autocast_mode.h>
#include <ATen/ops/leaky_relu_backward.h>
#include <ATen/ops/sigmoid_backward.h>
#include <ATen/ops/tanh_backward.h>
#include <ATen/ops/threshold_backward.h>
#include <ATen/ops/zeros.h>

#include "ops/norm/passes.h"
#include "runtime/autograd.h"
#include "runtime/launch.h"
#include "runtime/mask.h"
#include "runtime/registration.h"

namespace torchops {

class NormAct final : public Differentiable<NormAct> {
 public:
  NormAct() = default;
  // Checks the arguments. Without a `dtype`, the result has that of x and the residual together.
  NormAct(const char* op, Norm norm, MaybeType dtype, bool prefers_output)
      : norm_(std::move(norm)) {
    norm_.check(op);
    dtype_ = dtype.value_or(norm_.promoted_type());
    check_float(op, "dtype", dtype_);
    kept_ = kept_for(norm_.act, norm_.residual.defined(), prefers_output);
    name = op;
    differentiable = only(kRunningMean) - 1;
    recorded_shapes = 0;
  }

 private:
  enum : int { kX, kWeight, kBias, kResidual, kRunningMean, kRunningVar };
  enum : int { kStatistics, kMaskOrOutput };  // of `extras`

  Inputs inputs() override {
    return {{"input", &norm_.x},
            {"weight", &norm_.weight},
            {"bias", &norm_.bias},
            {"residual", &norm_.residual},
            {"running_mean", &norm_.running_mean},
            {"running_var", &norm_.running_var}};
  }

  Label label() const override { return norm_.label(); }

  Set saved_inputs() const override {
    return only(kX) | only(kWeight) | (reads_z(norm_.act, kept_) ? only(kBias) : 0) |
           (kept_ == Kept::kResidual ? only(kResidual) : 0);
  }

  void fields(Record& record) override {
    BoundFunction& act = norm_.act;
    record(act.function, act.values[0], act.values[1], norm_.groups, norm_.training, norm_.eps,
           kept_, order_);
  }

  Tensors reference(const Tensor& /*onto*/) override {
    const Norm& n = norm_;
    return {call_python("torchops::_norm_reference", n.x, optional(n.weight), optional(n.bias),
                        optional(n.residual), optional(n.running_mean), optional(n.running_var),
                        n.groups, n.training, n.momentum, n.eps, n.act.info().name,
                        n.act.params().vec(), dtype_)
                .toTensor()};
  }

  Tensors fused_forward(const Tensor& /*out*/, const Tensor& /*onto*/) override {
    norm_.check_writable(name);
    auto [out, statistics, mask] = norm_forward(norm_, dtype_, wanted && kept_ == Kept::kMask);
    if (wanted) {
      extras.push_back(std::move(statistics));
      if (kept_ == Kept::kMask) extras.push_back(std::move(mask));
      if (kept_ == Kept::kOutput) extras.push_back(out);
      order_ = axis_order(out);
    }
    return {std::move(out)};
  }

  Tensors fused_backward(at::TensorList grads) override {
    const Tensor& grad = grads[0];
    // With no function, the incoming gradient is z's already.
    const NormWanted asked{has(wanted, kX), gradient_type(kWeight), gradient_type(kBias),
                           has(wanted, kResidual) && !norm_.is_identity()};
    const Tensor& kept = extras.size() > kMaskOrOutput ? extras[kMaskOrOutput] : norm_.residual;
    Tensors found;
    if (asked.x || asked.weight || asked.bias || asked.z) {
      found = norm_backward(grad, norm_, extras[kStatistics], kept, order_, asked);
    }
    found.resize(kRunningVar + 1);
    if (norm_.is_identity()) found[kResidual] = grad;
    return found;
  }

  Tensors reference_backward(at::TensorList grads) override {
    dtype_ = c10::promoteTypes(norm_.statistics_type(), grads[0].scalar_type());
    Tensor grad = grads[0].to(dtype_);
    if (kept_ == Kept::kMask || kept_ == Kept::kOutput) {
      grad = gradient_of_z(grad);
      norm_.act = BoundFunction::find(name, Identity::name);
    }
    // No gradient depends on the values of an input that was not saved.
    const Tensor zero = at::zeros({}, grad.options().dtype(norm_.statistics_type()));
    if (dtypes[kBias] && !norm_.bias.defined()) norm_.bias = zero.expand_symint({grad.sym_size(1)});
    if (dtypes[kResidual] && !norm_.residual.defined()) norm_.residual = zero.expand_as(grad);
    // The running statistics may have changed since, and must not be updated again.
    if (!norm_.training) {
      norm_.running_mean = extras[kStatistics][0];
      norm_.running_var = extras[kStatistics][1].pow(-2);
      norm_.eps = 0;
    }
    return differentiate_reference({grad}, wanted);
  }

  // In stock ops, from a mask or from the output.
  Tensor gradient_of_z(const Tensor& grad) {
    const BoundFunction& act = norm_.act;
    if (kept_ == Kept::kOutput) {
      const Tensor y = extras[kMaskOrOutput].to(grad.scalar_type());
      if (act.info().name == Relu::name) return at::threshold_backward(grad, y, 0);
      return act.info().name == Tanh::name ? at::tanh_backward(grad, y)
                                           : at::sigmoid_backward(grad, y);
    }
    Tensor signs = signs_of(extras[kMaskOrOutput], grad, order_);
    // The next derivative is zero, but as with stock ops it must find the inputs in the graph.
    if (const auto node = running_node(); node && at::GradMode::is_enabled()) {
      torch_private::set_gradient_edge(signs, {node, 0});
    }
    const double on = act.slope(act.info().on), off = act.slope(act.info().off);
    return off == 0 ? at::threshold_backward(grad * on, signs, 0)
                    : at::leaky_relu_backward(grad, signs, off, /*self_is_result=*/false);
  }

  Norm norm_;
  at::ScalarType dtype_ = at::kFloat;  // of the result
  Kept kept_ = Kept::kNothing;
  at::DimVector order_;  // of the result's axes, and so of a mask's bits
};

namespace {

using Numbers = std::optional<at::ArrayRef<double>>;

BoundFunction find_act(const char* op, std::string_view act, Numbers params) {
  return BoundFunction::find(op, act, params.value_or(at::ArrayRef<double>()), {},
                             /*for_users=*/true);
}

NormAct batch_norm(const char* op, const Tensor& input, const MaybeTensor& running_mean,
                   const MaybeTensor& running_var, const MaybeTensor& weight,
                   const MaybeTensor& bias, bool training, double momentum, double eps,
                   const MaybeTensor& residual, std::string_view act, Numbers params,
                   bool prefers_output) {
  return {op,
          {input, or_undefined(weight), or_undefined(bias), or_undefined(residual),
           or_undefined(running_mean), or_undefined(running_var), std::nullopt, training, momentum,
           eps, find_act(op, act, params)},
          std::nullopt,
          prefers_output};
}

NormAct group_norm(const char* op, const Tensor& input, int64_t num_groups,
                   const MaybeTensor& weight, const MaybeTensor& bias, double eps,
                   const MaybeTensor& residual, std::string_view act, Numbers params,
                   bool prefers_output, MaybeType dtype) {
  Norm norm{.x = input,
            .weight = or_undefined(weight),
            .bias = or_undefined(bias),
            .residual = or_undefined(residual),
            .groups = num_groups,
            .eps = eps,
            .act = find_act(op, act, params)};
  // On CUDA, autocast runs PyTorch's group norm in float32.
  if (!dtype && input.defined() && input.is_cuda() &&
      at::autocast::is_autocast_enabled(at::kCUDA)) {
    norm.check_operands(op);
    dtype = c10::promoteTypes(norm.promoted_type(), at::kFloat);
  }
  return {op, std::move(norm), dtype, prefers_output};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, m) {
  const std::string joined =
      "Tensor? residual=None, str act='identity', float[]? params=None, bool prefers_output=False";
  define_op(m, {"batch_norm"},
            "Tensor input, Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor? weight=None, "
            "Tensor? bias=None, bool training=False, float momentum=0.1, float eps=1e-05, " +
                joined,
            batch_norm);
  define_op(
      m, {"group_norm"},
      "Tensor input, int num_groups, Tensor? weight=None, Tensor? bias=None, float eps=1e-05, " +
          joined + ", ScalarType? dtype=None",
      group_norm);
}

}  // namespace torchops
