// cross_entropy: its schema, and which of its forms have kernels.
#include <ATen/autocast_mode.h>

#include "ops/cross_entropy/loss.h"
#include "runtime/autograd.h"
#include "runtime/registration.h"

namespace torchops {

class CrossEntropy final : public Differentiable<CrossEntropy> {
 public:
  static CrossEntropy checked(const char* op, const Tensor& input, const Tensor& target,
                              const MaybeTensor& weight, int64_t ignore_index,
                              std::string_view reduction, double smoothing, MaybeType dtype) {
    check_float_tensor(op, {"input", input});
    check_present(op, {"target", target});
    constexpr std::string_view kReductions[] = {"none", "mean", "sum"};  // as at::Reduction's
    const auto found = std::find(std::begin(kReductions), std::end(kReductions), reduction);
    TORCH_CHECK_VALUE(found != std::end(kReductions), op, ": ", reduction,
                      " is not a valid value for reduction, which is 'none', 'mean' or 'sum'");
    TORCH_CHECK(!(smoothing > 1), op, ": label_smoothing must be between 0.0 and 1.0, but is ",
                smoothing);

    CrossEntropy call;
    call.name = op;
    call.recorded_shapes = 0;
    // PyTorch takes a negative smoothing for none.
    call.loss_ = {input,
                  target,
                  or_undefined(weight),
                  ignore_index,
                  found - kReductions,
                  smoothing > 0 ? smoothing : 0};
    call.dtype_ = dtype ? *dtype : call.stock_type();
    check_float(op, "dtype", call.dtype_);
    call.has_kernels = input.dim() == 2 && target.dim() == 1 && !target.is_floating_point();
    if (!call.has_kernels) return call;
    if (target.scalar_type() == at::kByte) call.loss_.target = target.to(at::kLong);
    call.loss_.check(op);
    TORCH_CHECK(!weight || !weight->requires_grad() || !at::GradMode::is_enabled(), op,
                ": the loss is not differentiable with respect to weight, which requires grad");
    call.has_kernels = !TORCH_GUARD_OR_FALSE(input.sym_numel().sym_eq(0));
    return call;
  }

 private:
  // Autocast gives PyTorch's loss in float32, on either device.
  at::ScalarType stock_type() const {
    const Tensor& logits = loss_.logits;
    const bool widens = (logits.is_cpu() || logits.is_cuda()) &&
                        at::autocast::is_autocast_enabled(logits.device().type());
    const at::ScalarType given =
        c10::promoteTypes(logits.scalar_type(), loss_.target.scalar_type());
    return widens ? c10::promoteTypes(given, at::kFloat) : given;
  }

  Inputs inputs() override {
    return {{"input", &loss_.logits}, {"target", &loss_.target}, {"weight", &loss_.weight}};
  }
  Label label() const override { return {"cross_entropy", ""}; }
  void fields(Record& record) override {
    record(loss_.ignore_index, loss_.reduction, loss_.smoothing);
  }

  Tensors reference(const Tensor& /*onto*/) override {
    return {call_python("torchops::_cross_entropy_reference", loss_.logits, loss_.target,
                        optional(loss_.weight), loss_.ignore_index, loss_.reduction,
                        loss_.smoothing, dtype_)
                .toTensor()};
  }

  Tensors fused_forward(const Tensor& /*out*/, const Tensor& /*onto*/) override {
    Tensors results = loss_forward(loss_, dtype_);
    if (wanted) extras.push_back(std::move(results[1]));
    return {std::move(results[0])};
  }

  Tensors fused_backward(at::TensorList grads) override {
    return {loss_backward(grads[0], loss_, extras[0]), {}, {}};
  }

  Tensors reference_backward(at::TensorList grads) override {
    dtype_ = c10::promoteTypes(grads[0].scalar_type(), extras[0].scalar_type());
    return differentiate_reference(grads, wanted);
  }

  Loss loss_;
  at::ScalarType dtype_ = at::kFloat;  // of the result
};

TORCH_LIBRARY_FRAGMENT(torchops, m) {
  define_op(m, {"cross_entropy"},
            "Tensor input, Tensor target, Tensor? weight=None, int ignore_index=-100,"
            " str reduction='mean', float label_smoothing=0.0, ScalarType? dtype=None",
            CrossEntropy::checked);
}

}  // namespace torchops
