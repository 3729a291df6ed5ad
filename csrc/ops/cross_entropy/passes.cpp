#include "ops/cross_entropy/loss.h"
#include "ops/cross_entropy/programs.h"
#include "runtime/allocation.h"
#include "runtime/launch.h"
#include "runtime/registration.h"

namespace torchops {

void Loss::check(const char* op) const {
  check_float_tensor(op, {"input", logits});
  check_present(op, {"target", target});
  check_dense(op, {"target", target});
  check_memory(op, {"target", target});
  check_device(op, {"target", target}, {"input", logits});
  TORCH_CHECK(logits.dim() == 2 && target.dim() == 1, op,
              ": input must have two axes and target one, but their shapes are ",
              logits.sym_sizes(), " and ", target.sym_sizes());
  TORCH_CHECK_VALUE(same_shape(target.sym_sizes(), logits.sym_size(0)), op,
                    ": Expected input batch_size (", logits.sym_size(0),
                    ") to match target batch_size (", target.sym_size(0), ").");
  TORCH_CHECK(target.scalar_type() == at::kLong, op, ": target must be int64, but is ",
              c10::getDtypeNames(target.scalar_type()).first);
  TORCH_CHECK(reduction >= 0 && reduction < at::Reduction::END, op, ": there is no reduction ",
              reduction);
  if (!weight.defined()) return;
  check_float_tensor(op, {"weight", weight});
  check_device(op, {"weight", weight}, {"input", logits});
  TORCH_CHECK(same_shape(weight.sym_sizes(), logits.sym_size(1)), op,
              ": weight tensor should be defined either for all ", logits.sym_size(1),
              " classes or no classes, but has shape ", weight.sym_sizes());
}

namespace {

constexpr int64_t kRowByRow[] = {0, 1};

// A GPU's kernel asserts this instead, so that nothing waits for it.
void check_targets(const Loss& loss) {
  const int64_t *const targets = loss.target.const_data_ptr<int64_t>(),
                       classes = loss.logits.size(1);
  for (int64_t row = 0, rows = loss.target.size(0), stride = loss.target.stride(0); row < rows;
       ++row) {
    const int64_t target = targets[row * stride];
    TORCH_CHECK_INDEX(target == loss.ignore_index || (target >= 0 && target < classes),
                      "torchops.cross_entropy: Target ", target, " is out of bounds. It is in row ",
                      row, ", and input has ", classes, " classes");
  }
}

// A launch with the operands that the forward and the backward share.
template <template <bool> class Program>
Launch over_logits(const Loss& loss, const Tensor& statistics, bool backward) {
  using S = LossProgram;
  double params[S::kIgnored + S::kIgnoredParts] = {1 - loss.smoothing,
                                                   loss.smoothing / loss.logits.size(1)};
  uint64_t bits = loss.ignore_index;
  for (int i = S::kIgnoredParts - 1; i >= 0; --i, bits >>= S::kIgnoredBits) {
    params[S::kIgnored + i] = bits % (1 << S::kIgnoredBits);
  }
  Launch launch({"cross_entropy", "", backward},
                loss.smoothing > 0 ? kProgramInfo<Program<true>> : kProgramInfo<Program<false>>,
                params, loss.logits, kRowByRow);
  launch.with(S::kLogits, loss.logits)
      .with(S::kTarget, loss.target, /*dim=*/0)
      .with(S::kWeights, loss.weight, kNoDim, 1)
      .with(S::kWeightOfTarget, loss.weight, kNoDim, 1)
      .with_strides(S::kLargest, statistics, {2, 0})
      .with_strides(S::kFactor, statistics, {2, 0}, 1);
  return launch;
}

std::tuple<Tensor, Tensor> forward_op(const Tensor& logits, const Tensor& target,
                                      const MaybeTensor& weight, int64_t ignore_index,
                                      int64_t reduction, double smoothing, at::ScalarType dtype) {
  const char* op = "torchops._cross_entropy";
  const Loss loss{logits, target, or_undefined(weight), ignore_index, reduction, smoothing};
  loss.check(op);
  check_float(op, "dtype", dtype);
  const bool reduces = reduction != at::Reduction::None;
  const auto compute = logits.options().dtype(c10::promoteTypes(logits.scalar_type(), at::kFloat));
  const Tensor out =
      unfilled(reduces ? c10::SymIntArrayRef() : target.sym_sizes(), compute.dtype(dtype));
  const Tensor statistics = unfilled({2 * logits.sym_size(0) + int64_t{reduces}}, compute);
  if (logits.is_meta()) return {out, statistics};
  TORCH_CHECK(logits.numel() > 0, op, ": input is empty");
  if (logits.is_cpu()) check_targets(loss);

  using S = RowLossSlots;
  const int64_t rows = logits.size(0);
  Launch of_rows = over_logits<RowLoss>(loss, statistics, /*backward=*/false);
  if (!reduces) {
    of_rows.with(S::kLoss, out, /*dim=*/0).run();
    return {out, statistics};
  }
  const Tensor terms = unfilled({2, rows}, compute);
  of_rows.with_strides(S::kLoss, terms, {1, 0}).with_strides(S::kCount, terms, {1, 0}, rows).run();
  Launch({"cross_entropy", "total"}, kProgramInfo<TotalLoss>,
         double(reduction == at::Reduction::Mean), terms, {rows}, {0})
      .with_strides(TotalLoss::kLosses, terms, {1})
      .with_strides(TotalLoss::kCounts, terms, {1}, rows)
      .with_strides(TotalLoss::kTotal, out, {0})
      .with_strides(TotalLoss::kDivisor, statistics, {0}, 2 * rows)
      .run();
  return {out, statistics};
}

Tensor backward_op(const Tensor& grad, const Tensor& logits, const Tensor& target,
                   const MaybeTensor& weight, const Tensor& statistics, int64_t ignore_index,
                   int64_t reduction, double smoothing) {
  const char* op = "torchops._cross_entropy_backward";
  const Loss saved{logits, target, or_undefined(weight), ignore_index, reduction, smoothing};
  saved.check(op);
  const bool reduces = reduction != at::Reduction::None;
  const auto check_shape = [&](Named operand, c10::SymIntArrayRef shape) {
    check_float_tensor(op, operand);
    check_device(op, operand, {"input", logits});
    TORCH_CHECK(same_shape(operand.tensor.sym_sizes(), shape), op, ": ", operand.name,
                " must have shape ", shape, ", but has ", operand.tensor.sym_sizes());
  };
  check_shape({"grad", grad}, reduces ? c10::SymIntArrayRef() : target.sym_sizes());
  check_shape({"statistics", statistics}, 2 * logits.sym_size(0) + int64_t{reduces});
  const Tensor out = unfilled(logits.sym_sizes(), logits.options());
  if (!has_work(out)) return out;

  using S = LogitGradientSlots;
  const Tensor dense = statistics.contiguous();
  over_logits<LogitGradients>(saved, dense, /*backward=*/true)
      .with(S::kGrad, grad, /*dim=*/0)
      .with(S::kDivisor, Tensor(), kNoDim, 1)
      .with_strides(S::kDivisor, reduces ? dense : Tensor(), {0, 0}, 2 * logits.size(0))
      .with(S::kGradLogits, out)
      .run();
  return out;
}

}  // namespace

Tensors loss_forward(const Loss& loss, at::ScalarType dtype) {
  return tensors_in(call_helper<forward_op>("torchops::_cross_entropy", loss.logits, loss.target,
                                            optional(loss.weight), loss.ignore_index,
                                            loss.reduction, loss.smoothing, dtype));
}

Tensor loss_backward(const Tensor& grad, const Loss& saved, const Tensor& statistics) {
  return call_helper<backward_op>("torchops::_cross_entropy_backward", grad, saved.logits,
                                  saved.target, optional(saved.weight), statistics,
                                  saved.ignore_index, saved.reduction, saved.smoothing);
}

TORCH_LIBRARY_FRAGMENT(torchops, m) {
  define_helper<forward_op>(
      m,
      "_cross_entropy(Tensor logits, Tensor target, Tensor? weight, int ignore_index,"
      " int reduction, float smoothing, ScalarType dtype) -> (Tensor, Tensor)");
  define_helper<backward_op>(
      m,
      "_cross_entropy_backward(Tensor grad, Tensor logits, Tensor target, Tensor? weight,"
      " Tensor statistics, int ignore_index, int reduction, float smoothing) -> Tensor");
}

}  // namespace torchops
