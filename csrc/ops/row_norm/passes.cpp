#include "ops/row_norm/programs.h"
#include "ops/row_norm/row_norm.h"
#include "runtime/allocation.h"
#include "runtime/cuda_backend.h"
#include "runtime/launch.h"
#include "runtime/registration.h"

namespace torchops {
namespace {

template <template <bool, bool> class Program>
const ProgramInfo& program_for(bool centers, bool adds) {
  if (centers) return adds ? kProgramInfo<Program<true, true>> : kProgramInfo<Program<true, false>>;
  return adds ? kProgramInfo<Program<false, true>> : kProgramInfo<Program<false, false>>;
}

c10::SymDimVector statistics_shape(const RowNormArguments& norm) {
  c10::SymDimVector shape(norm.x.sym_sizes().slice(0, norm.x.dim() - norm.axes));
  shape.push_back(1 + norm.centers);
  return shape;
}

// A tensor of x's shape to write to. A row of several axes is contiguous in it.
Tensor unfilled_rows(const RowNormArguments& norm, at::ScalarType dtype, bool keeps_layout) {
  if (keeps_layout && norm.axes == 1) return unfilled_like(norm.x, dtype);
  return unfilled(norm.x.sym_sizes(), norm.x.options().dtype(dtype));
}

// Shows the loop a row as one axis. That copies an input in which the row's axes cannot be merged.
class RowsOf {
 public:
  explicit RowsOf(const RowNormArguments& norm) : norm_(norm), x_((*this)(norm.x)) {}

  Tensor operator()(const Tensor& tensor) {
    if (norm_.axes == 1 || !tensor.defined()) return tensor;
    return alive_.emplace_back(tensor.flatten(-norm_.axes));
  }

  // A launch with the operands that every program has.
  Launch launch(const Label& label, const ProgramInfo& program, const Tensor& statistics) {
    using S = RowNormProgram;
    // Without a weight, the scale is one.
    const double params[] = {1.0 / x_.size(-1), norm_.weight.defined() ? norm_.offset : 0,
                             norm_.eps};
    Launch launch(label, program, params, x_, row_order(x_));
    launch.with(S::kX, x_)
        .with(S::kWeight, (*this)(norm_.weight), kNoDim, 1)
        .with_strides(S::kRstd, statistics, statistics.strides())
        .with_strides(S::kMean, statistics, statistics.strides(), statistics.stride(-1));
    return launch;
  }

 private:
  const RowNormArguments& norm_;
  Tensors alive_;
  const Tensor x_;
};

Tensors launch_forward(const RowNormArguments& norm, at::ScalarType dtype, bool keeps_layout) {
  const bool adds = norm.residual.defined();
  const at::ScalarType compute = c10::promoteTypes(norm.sum_type(), at::kFloat);
  const Tensor out = unfilled_rows(norm, dtype, keeps_layout);
  const Tensor statistics = unfilled(statistics_shape(norm), norm.x.options().dtype(compute));
  const Tensor sum = adds ? unfilled_rows(norm, norm.sum_type(), /*keeps_layout=*/true) : Tensor();
  if (!has_work(out)) return {out, statistics.zero_(), sum};

  using S = NormalizeRowSlots;
  RowsOf rows(norm);
  rows.launch(norm.label(adds), program_for<NormalizeRow>(norm.centers, adds), statistics)
      .with(S::kBias, rows(norm.bias))
      .with(S::kResidual, rows(norm.residual))
      .with(S::kSum, rows(sum))
      .with(S::kOut, rows(out))
      .run();
  return {out, statistics, sum};
}

std::tuple<MaybeTensor, MaybeTensor, MaybeTensor> forward_op(
    const Tensor& x, const MaybeTensor& residual, const MaybeTensor& weight,
    const MaybeTensor& bias, int64_t axes, bool centers, double eps, double offset,
    at::ScalarType dtype, bool keeps_layout) {
  const char* op = "torchops._row_norm";
  const RowNormArguments norm{
      x,     or_undefined(residual), or_undefined(weight), or_undefined(bias), axes, centers, eps,
      offset};
  norm.check(op);
  check_float(op, "dtype", dtype);
  const Tensors results = launch_forward(norm, dtype, keeps_layout);
  return {results[0], results[1], optional(results[2])};
}

struct RowNormGradientTensors {
  Tensor x, residual, weight, bias;
};

// The launch for the full-size gradients. It can do the parameters' too, if the rows are narrow.
Launch gradients_launch(RowsOf& rows, const Tensor& incoming, const Tensor& grad_sum, bool centers,
                        const Label& label, const Tensor& statistics,
                        const RowNormGradientTensors& grads) {
  using S = RowNormBackwardSlots;
  Launch launch =
      rows.launch(label, program_for<RowNormGradients>(centers, grad_sum.defined()), statistics);
  launch.with(S::kGrad, incoming)
      .with(S::kGradSum, rows(grad_sum))
      .with(S::kGradX, rows(grads.x))
      .with(S::kGradResidual, rows(grads.residual));
  return launch;
}

// Has a GPU compile the usual backward of the forward that made these results, while the rest of
// the model's forward runs. Each tensor stands for its own gradient, and none is read or written.
void expect_backward(RowNormArguments norm, const Tensors& results) {
  const Tensor &out = results[0], &statistics = results[1], &sum = results[2];
  if (!out.is_cuda() || !has_work(out) || norm.axes > 1 || forced().loop || forced().block_size) {
    return;
  }
  const bool adds = sum.defined(), shares = !adds || norm.x.dtype() == norm.residual.dtype();
  const RowNormGradientTensors grads{norm.x, shares ? Tensor() : norm.residual};
  if (adds) norm.x = sum;
  RowsOf rows(norm);
  Launch launch = gradients_launch(rows, out, sum, norm.centers, {}, statistics, grads);
  if (!launch.can_sum_columns()) return;
  const auto if_learned = [](const Tensor& x) { return x.requires_grad() ? x : Tensor(); };
  launch.with(RowNormBackwardSlots::kGradWeight, if_learned(norm.weight))
      .with(RowNormBackwardSlots::kGradBias, if_learned(norm.bias))
      .compile_ahead();
}

void launch_backward(const Tensor& grad, const Tensor& grad_sum, const RowNormArguments& saved,
                     const Label& label, const Tensor& statistics,
                     const RowNormGradientTensors& grads) {
  using S = RowNormBackwardSlots;
  RowsOf rows(saved);
  const Tensor incoming = rows(grad);
  const auto run_with_sums = [&](Launch& launch) {
    launch.with(S::kGradWeight, rows(grads.weight)).with(S::kGradBias, rows(grads.bias)).run();
  };
  Launch all = gradients_launch(rows, incoming, grad_sum, saved.centers, label, statistics, grads);
  const bool sums = grads.weight.defined() || grads.bias.defined();
  if (!sums || all.can_sum_columns()) return run_with_sums(all);

  if (grads.x.defined() || grads.residual.defined()) all.run();
  Launch of_parameters = rows.launch(label,
                                     saved.centers ? kProgramInfo<RowNormParameterGradients<true>>
                                                   : kProgramInfo<RowNormParameterGradients<false>>,
                                     statistics);
  run_with_sums(of_parameters.with(S::kGrad, incoming));
}

std::tuple<MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor> backward_op(
    const Tensor& grad, const MaybeTensor& grad_sum, const Tensor& x, const MaybeTensor& weight,
    const Tensor& statistics, int64_t axes, bool centers, bool adds, double offset,
    MaybeType x_type, MaybeType residual_type, MaybeType weight_type, MaybeType bias_type,
    c10::SymIntArrayRef bias_shape) {
  // A saved-tensor hook, or an assignment to .data, can make what was saved anything.
  const char* op = "torchops._row_norm_backward";
  const RowNormArguments saved{
      .x = x, .weight = or_undefined(weight), .axes = axes, .centers = centers, .offset = offset};
  saved.check(op);
  const Tensor of_sum = or_undefined(grad_sum);
  for (const Named each : {Named{"grad", grad}, Named{"grad_sum", grad_sum ? of_sum : grad}}) {
    check_float_tensor(op, each);
    check_full(op, each, {"input", x});
  }
  check_float_tensor(op, {"statistics", statistics});
  check_device(op, {"statistics", statistics}, {"input", x});
  TORCH_CHECK(same_shape(statistics.sym_sizes(), statistics_shape(saved)), op,
              ": statistics of shape ", statistics.sym_sizes(), " do not fit input of shape ",
              x.sym_sizes());
  TORCH_CHECK(weight || !weight_type, op, ": there is no weight to find a gradient for");
  TORCH_CHECK(centers || !bias_type, op, ": an RMS norm has no bias");
  if (bias_type) saved.check_parameter_shape(op, "bias", bias_shape);
  for (const MaybeType type : {x_type, residual_type, weight_type, bias_type}) {
    if (type) check_float(op, "a gradient", *type);
  }

  const auto full = [&](MaybeType type) {
    return type ? unfilled_rows(saved, *type, /*keeps_layout=*/true) : Tensor();
  };
  const auto summed = [&](MaybeType type, c10::SymIntArrayRef shape) {
    const Tensor sums = unfilled(shape, x.options().dtype(*type));
    return has_work(x) ? sums : sums.zero_();
  };
  const RowNormGradientTensors grads{
      full(x_type), full(residual_type),
      weight_type ? summed(weight_type, weight->sym_sizes()) : Tensor(),
      bias_type ? summed(bias_type, bias_shape) : Tensor()};
  if (has_work(x)) {
    launch_backward(grad, of_sum, saved, saved.label(adds).of_backward(), statistics, grads);
  }
  return {optional(grads.x), optional(grads.residual), optional(grads.weight),
          optional(grads.bias)};
}

}  // namespace

Tensors row_norm_forward(const RowNormArguments& norm, at::ScalarType dtype, bool keeps_layout,
                         bool has_backward) {
  // The helper op would check the arguments again, which shows in the time of a small call.
  if (is_unobserved()) {
    const at::AutoDispatchBelowADInplaceOrView guard;
    const size_t kernels = gpu_kernels_asked_for();
    Tensors results = launch_forward(norm, dtype, keeps_layout);
    if (has_backward && gpu_kernels_asked_for() != kernels) expect_backward(norm, results);
    return results;
  }
  return tensors_in(call_helper<forward_op>(
      "torchops::_row_norm", norm.x, optional(norm.residual), optional(norm.weight),
      optional(norm.bias), norm.axes, norm.centers, norm.eps, norm.offset, dtype, keeps_layout));
}

Tensors row_norm_backward(const Tensor& grad, const Tensor& grad_sum, const RowNormArguments& saved,
                          bool adds, const Tensor& statistics, const RowNormWanted& wanted) {
  // One tensor serves as two gradients of one dtype, as it does for a stock add.
  const bool shares = wanted.x && wanted.x == wanted.residual;
  Tensors found = tensors_in(call_helper<backward_op>(
      "torchops::_row_norm_backward", grad, optional(grad_sum), saved.x, optional(saved.weight),
      statistics, saved.axes, saved.centers, adds, saved.offset, wanted.x,
      shares ? std::nullopt : wanted.residual, wanted.weight, wanted.bias,
      c10::fromIntArrayRefKnownNonNegative(wanted.bias_shape)));
  if (shares) found[1] = found[0];
  return found;
}

TORCH_LIBRARY_FRAGMENT(torchops, m) {
  define_helper<forward_op>(
      m,
      "_row_norm(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, int axes, bool centers,"
      " float eps, float offset, ScalarType dtype, bool keeps_layout)"
      " -> (Tensor?, Tensor?, Tensor?)");
  define_helper<backward_op>(
      m,
      "_row_norm_backward(Tensor grad, Tensor? grad_sum, Tensor x, Tensor? weight,"
      " Tensor statistics, int axes, bool centers, bool adds, float offset, ScalarType? x_dtype,"
      " ScalarType? residual_dtype, ScalarType? weight_dtype, ScalarType? bias_dtype,"
      " SymInt[] bias_shape) -> (Tensor?, Tensor?, Tensor?, Tensor?)");
}

}  // namespace torchops
