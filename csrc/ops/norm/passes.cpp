#include "ops/norm/passes.h"

#include "ops/norm/choose.h"
#include "ops/norm/finishers.h"
#include "ops/norm/sets.h"
#include "runtime/allocation.h"
#include "runtime/mask.h"
#include "runtime/registration.h"
#include "runtime/two_passes.h"

namespace torchops {
namespace {

// Two values for each set, in a row each.
Tensor unfilled_pairs(const Norm& norm) {
  return unfilled({2, norm.sets()}, norm.x.options().dtype(norm.statistics_type()));
}

AnyVector second_row(AnyVector first, const Sets& sets) {
  first.data = static_cast<char*>(first.data) + sets.count * size_of(first.dtype);
  return first;
}

// The forward.

FinishStatistics statistics_finisher(const Norm& norm, const Sets& sets, const Tensor& statistics) {
  const auto running = norm.training ? vector_to_write : vector_to_read;
  FinishStatistics finisher;
  finisher.jobs[0].results = sets.count;
  finisher.mean = vector_to_write(statistics);
  finisher.rstd = second_row(finisher.mean, sets);
  finisher.running_mean = running(norm.running_mean);
  finisher.running_var = running(norm.running_var);
  finisher.set_size = sets.size;
  finisher.momentum = norm.momentum;
  finisher.eps = norm.eps;
  return finisher;
}

// All results are allocated before the running statistics are written, so an error leaves those be.
NormResults launch_forward(const Norm& norm, at::ScalarType dtype, bool keeps_mask) {
  const NormResults results{unfilled_like(norm.x, dtype), unfilled_pairs(norm),
                            keeps_mask ? empty_mask(norm.x) : Tensor()};
  if (!has_work(norm.x)) {
    results.statistics.zero_();
    return results;
  }
  const Sets sets(norm, axis_order(results.out));
  using S = NormalizeSlots;
  Launch normalize = sets.pass(norm.label(), normalize_program(norm.act, norm.residual.defined()),
                               results.statistics);
  normalize.with_strides(S::kResidual, norm.residual, sets.full(norm.residual))
      .with_strides(S::kOut, results.out, sets.full(results.out))
      .with_strides(S::kMask, results.mask, sets.mask());
  const FinishStatistics finisher = statistics_finisher(norm, sets, results.statistics);
  if (norm.training) {
    Launch moments = sets.pass(norm.label(), kProgramInfo<Moments>);
    TwoPasses(&moments, sets.per_set(), &normalize).run(finisher, sets.bands());
  } else {
    TwoPasses(nullptr, {}, &normalize).run(finisher, sets.bands());
  }
  return results;
}

// With no mask it returns an empty one, since PyTorch cannot trace an op that both writes to an
// argument and may return None.
std::tuple<Tensor, Tensor, Tensor> forward_op(
    const Tensor& x, const MaybeTensor& weight, const MaybeTensor& bias,
    const MaybeTensor& residual, const MaybeTensor& running_mean, const MaybeTensor& running_var,
    std::optional<int64_t> groups, bool training, double momentum, double eps, std::string_view act,
    at::ArrayRef<double> params, at::ScalarType dtype, bool keeps_mask) {
  const char* op = "torchops._norm";
  const Norm norm{x,
                  or_undefined(weight),
                  or_undefined(bias),
                  or_undefined(residual),
                  or_undefined(running_mean),
                  or_undefined(running_var),
                  groups,
                  training,
                  momentum,
                  eps,
                  BoundFunction::find(op, act, params)};
  norm.check(op);
  if (!x.is_meta()) norm.check_writable(op);
  check_float(op, "dtype", dtype);
  TORCH_CHECK(!keeps_mask || kept_for(norm.act, norm.residual.defined()) == Kept::kMask, op,
              ": this call of ", act, " has no mask to keep");
  auto [out, statistics, mask] = launch_forward(norm, dtype, keeps_mask);
  return {std::move(out), std::move(statistics),
          mask.defined() ? mask : unfilled({0}, x.options().dtype(at::kByte))};
}

// The backward.

struct NormGradients {
  Tensor x, weight, bias, z;
};

// `lines` is for InputGradient's slopes and offsets, and is undefined outside training.
FinishGradients gradients_finisher(const Norm& saved, const Sets& sets, const Tensor& statistics,
                                   const NormGradients& grads, const Tensor& lines) {
  FinishGradients finisher{};
  if (lines.defined()) {
    finisher.jobs[finisher.kOfSets] = {sets.count, sets.channels_in_set, sets.channels_in_set, 1};
    finisher.slope = vector_to_write(lines);
    finisher.offset = second_row(finisher.slope, sets);
  }
  if (grads.weight.defined() || grads.bias.defined()) {
    finisher.jobs[finisher.kOfChannels] = {sets.channels, 1, sets.samples, sets.channels};
    finisher.grad_weight = vector_to_write(grads.weight);
    finisher.grad_bias = vector_to_write(grads.bias);
  }
  finisher.rstd = second_row(vector_to_read(statistics), sets);
  finisher.weight = vector_to_read(saved.weight);
  finisher.set_size = sets.size;
  finisher.sets_in_sample = sets.channels / sets.channels_in_set;
  finisher.channels_in_set = sets.channels_in_set;
  return finisher;
}

// Whether a loop in this order would have to gather the gradient's elements.
bool is_scattered(const Tensor& grad, at::IntArrayRef order) {
  const auto fastest =
      std::find_if(order.rbegin(), order.rend(), [&](int64_t axis) { return grad.size(axis) > 1; });
  return fastest != order.rend() && grad.stride(*fastest) > 1;
}

void launch_backward(const Tensor& grad, const Norm& saved, const Tensor& statistics,
                     const Tensor& kept, Kept kind, at::IntArrayRef order,
                     const NormGradients& grads) {
  using S = NormBackwardSlots;
  const Sets sets(saved, order);
  const Label label = saved.label().of_backward();
  const bool has_second_pass = saved.training && grads.x.defined();
  // The first pass leaves z's gradient for the second if finding it takes a third tensor, or takes
  // a CPU longer than a store does. It can wait in the memory of x's.
  const bool is_costly =
      kind != Kept::kNothing || (grad.is_cpu() && saved.act.info().form == Derivative::kSmooth);
  Tensor grad_z = grads.z;
  if (has_second_pass && is_costly && !grad_z.defined()) {
    grad_z = grad.dtype() == grads.x.dtype() ? grads.x
                                             : unfilled(grad.sym_sizes(), order, grad.options());
  }

  Launch first = sets.pass(label, sums_program(saved.act, kind), statistics);
  first.with_strides(S::kGrad, grad, sets.full(grad))
      .with_strides(S::kGradZ, grad_z, sets.full(grad_z));
  kind == Kept::kMask ? first.with_strides(S::kMask, kept, sets.mask())
                      : first.with_strides(S::kKept, kept, sets.full(kept));
  if (!saved.training) first.with_strides(S::kGradX, grads.x, sets.full(grads.x));
  const auto run = [&](Launch* second, const Tensor& lines) {
    TwoPasses(&first, sets.per_channel_of_set(), second)
        .run(gradients_finisher(saved, sets, statistics, grads, lines), sets.bands());
  };
  if (!has_second_pass && !grads.weight.defined() && !grads.bias.defined()) {
    first.run();
    return;
  }
  if (!saved.training) return run(nullptr, {});

  // This pass is set up even if x needs no gradient. The sums then have the same order, and the
  // weight's gradient the same bits, either way.
  const Tensor lines = unfilled_pairs(saved);
  const Tensor& incoming = grad_z.defined() ? grad_z : grad;
  Launch second = sets.pass(label,
                            grad_z.defined() ? kProgramInfo<InputGradient<Fixed<Identity>>>
                                             : program_for<InputGradient>(saved.act),
                            statistics);
  second.with_strides(S::kGrad, incoming, sets.full(incoming))
      .with_strides(S::kSlope, lines, sets.per_set())
      .with_strides(S::kOffset, lines, sets.per_set(), sets.count)
      .with_strides(S::kGradX, grads.x, sets.full(grads.x));
  run(&second, lines);
}

// Checks what a backward is given: a saved-tensor hook, or an assignment to .data, can make it
// anything.
void check_saved(const char* op, const Tensor& grad, const Norm& saved, const Tensor& statistics,
                 const Tensor& kept, Kept kind) {
  saved.check_operands(op);
  const Named x{"input", saved.x};
  check_float_tensor(op, {"grad", grad});
  check_full(op, {"grad", grad}, x);
  check_float_tensor(op, {"statistics", statistics});
  check_device(op, {"statistics", statistics}, x);
  TORCH_CHECK(statistics.scalar_type() == saved.statistics_type() &&
                  same_shape(statistics.sym_sizes(), {2, saved.sets()}),
              op, ": statistics must be ", saved.statistics_type(), " of shape [2, ", saved.sets(),
              "], but is ", statistics.scalar_type(), " of shape ", statistics.sym_sizes());
  TORCH_CHECK(kept.defined() || kind == Kept::kNothing, op, ": ", saved.act.info().name,
              " needs its output");
  if (kind == Kept::kMask) {
    check_mask(op, kept, grad);
  } else if (kept.defined()) {
    check_float_tensor(op, {"kept", kept});
    check_full(op, {"kept", kept}, x);
  }
}

std::tuple<MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor> backward_op(
    const Tensor& grad, const Tensor& x, const MaybeTensor& weight, const MaybeTensor& bias,
    const Tensor& statistics, const MaybeTensor& maybe_kept, std::optional<int64_t> groups,
    bool training, std::string_view act, at::ArrayRef<double> params, at::IntArrayRef order,
    bool wants_x, MaybeType weight_type, MaybeType bias_type, bool wants_z) {
  const char* op = "torchops._norm_backward";
  const Norm saved{.x = x,
                   .weight = or_undefined(weight),
                   .bias = or_undefined(bias),
                   .groups = groups,
                   .training = training,
                   .act = BoundFunction::find(op, act, params)};
  const Tensor kept = or_undefined(maybe_kept);
  const Kept kind = kept_for(saved.act, /*has_residual=*/kept.defined(),
                             /*prefers_output=*/kept.defined() && kept.is_floating_point());
  check_saved(op, grad, saved, statistics, kept, kind);
  check_order(op, order, grad.dim());

  const auto per_channel = [&](MaybeType dtype) {
    if (!dtype) return Tensor();
    check_float(op, "a gradient", *dtype);
    const Tensor sums = unfilled({x.sym_size(1)}, x.options().dtype(*dtype));
    return has_work(x) ? sums : sums.zero_();
  };
  const NormGradients grads{wants_x ? unfilled(x.sym_sizes(), order, x.options()) : Tensor(),
                            per_channel(weight_type), per_channel(bias_type),
                            wants_z ? unfilled(x.sym_sizes(), order, grad.options()) : Tensor()};
  if (has_work(x)) {
    // One copy is quicker than two passes in the strided loop. z's gradient may then replace it.
    Tensor in_order = grad;
    if (is_scattered(grad, order)) {
      in_order = (wants_z ? grads.z : unfilled(x.sym_sizes(), order, grad.options())).copy_(grad);
    }
    launch_backward(in_order, saved, statistics.contiguous(), kept, kind, order, grads);
  }
  return {optional(grads.x), optional(grads.weight), optional(grads.bias), optional(grads.z)};
}

// PyTorch's own fallback for a lazily negated view fails on an op that writes to an argument.
void refuse_negated(const c10::OperatorHandle&, torch::jit::Stack*) {
  TORCH_CHECK(false, "torchops._norm: a tensor is a lazily negated view");
}

}  // namespace

NormResults norm_forward(const Norm& norm, at::ScalarType dtype, bool keeps_mask) {
  // The helper op would check the arguments again, which shows in the time of a small call.
  if (is_unobserved()) {
    const at::AutoDispatchBelowADInplaceOrView guard;
    return launch_forward(norm, dtype, keeps_mask);
  }
  auto [out, statistics, mask] =
      call_helper<forward_op>("torchops::_norm", norm.x, optional(norm.weight), optional(norm.bias),
                              optional(norm.residual), optional(norm.running_mean),
                              optional(norm.running_var), norm.groups, norm.training, norm.momentum,
                              norm.eps, norm.act.info().name, norm.act.params(), dtype, keeps_mask);
  return {std::move(out), std::move(statistics), keeps_mask ? mask : Tensor()};
}

Tensors norm_backward(const Tensor& grad, const Norm& saved, const Tensor& statistics,
                      const Tensor& kept, at::IntArrayRef order, const NormWanted& wanted) {
  return tensors_in(call_helper<backward_op>(
      "torchops::_norm_backward", grad, saved.x, optional(saved.weight), optional(saved.bias),
      statistics, optional(kept), saved.groups, saved.training, saved.act.info().name,
      saved.act.params(), order, wanted.x, wanted.weight, wanted.bias, wanted.z));
}

TORCH_LIBRARY_FRAGMENT(torchops, m) {
  define_helper<forward_op>(
      m,
      "_norm(Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor(a!)? running_mean,"
      " Tensor(b!)? running_var, int? groups, bool training, float momentum, float eps, str act,"
      " float[] params, ScalarType dtype, bool keeps_mask) -> (Tensor, Tensor, Tensor)");
  m.impl("_norm", torch::dispatch(c10::DispatchKey::Negative,
                                  torch::CppFunction::makeFromBoxedFunction<refuse_negated>()));
  define_helper<backward_op>(
      m,
      "_norm_backward(Tensor grad, Tensor x, Tensor? weight, Tensor? bias, Tensor statistics,"
      " Tensor? kept, int? groups, bool training, str act, float[] params, int[] order, bool "
      "wants_x,"
      " ScalarType? weight_dtype, ScalarType? bias_dtype, bool wants_z)"
      " -> (Tensor?, Tensor?, Tensor?, Tensor?)");
}

}  // namespace torchops
