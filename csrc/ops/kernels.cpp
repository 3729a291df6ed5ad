#include "ops/kernels.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_permuted.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "ops/launch.h"

namespace torchops {
namespace {

using MaybeTensor = std::optional<Tensor>;
using MaybeType = std::optional<at::ScalarType>;

bool has_work(const Tensor& x) { return !x.is_meta() && x.numel() > 0; }

c10::SymInt mask_bytes(const Tensor& x) { return (x.sym_numel() + 7) / 8; }

void check_mask(const char* op, const Tensor& mask, const Tensor& x) {
  check_device(op, "the mask", mask, x);
  TORCH_CHECK(mask.scalar_type() == at::kByte && mask.dim() == 1 && mask.is_contiguous() &&
                  mask.sym_size(0) == mask_bytes(x),
              op, ": the mask must be ", mask_bytes(x), " contiguous uint8 values, but is ",
              mask.scalar_type(), " of shape ", mask.sym_sizes());
}

// A GPU writes some masks a word at a time, so the storage is rounded up.
Tensor empty_mask(const Tensor& x) {
  const c10::SymInt bytes = mask_bytes(x);
  const at::TensorOptions options = x.options().dtype(at::kByte);
  if (x.is_meta() || bytes % 4 == 0) return at::empty_symint({bytes}, options);
  return at::empty_symint({(bytes + 3) / 4 * 4}, options).resize__symint({bytes});
}

void launch_forward(const Terms& terms, const Activation& act, const Tensor& out,
                    const Tensor& kept) {
  if (!has_work(out)) return;
  const at::DimVector order = axis_order(out);
  using S = ForwardSlots;
  Launch({Pass::kForward, act.function, terms.residual.defined()}, act, out, order)
      .full(S::kX, terms.x)
      .side(S::kBias, terms.bias, terms.dim)
      .full(S::kResidual, terms.residual)
      .full(S::kOut, out)
      .full(S::kCopy, kept)
      .mask(S::kMask, kept)
      .run();
}

std::tuple<Tensor, MaybeTensor> forward(const Tensor& x, const MaybeTensor& bias,
                                        const MaybeTensor& residual, std::string_view name,
                                        at::ArrayRef<double> params, std::optional<int64_t> dim,
                                        bool with_mask) {
  const char* op = "torchops._bias_act";
  const Activation act = Activation::find(op, name, params);
  const Terms terms = Terms::checked(op, x, bias, residual, dim);
  TORCH_CHECK(!with_mask || act.info().form == Derivative::kTwoValued, op, ": ", name,
              " has no mask");
  Tensor out = at::empty_like(x, x.options().dtype(terms.result_type()));
  const Tensor mask = with_mask ? empty_mask(x) : Tensor();
  launch_forward(terms, act, out, mask);
  return {std::move(out), optional(mask)};
}

void check_order(const char* op, at::IntArrayRef order, int64_t rank) {
  at::DimVector axes(rank);
  std::iota(axes.begin(), axes.end(), 0);
  TORCH_CHECK(std::is_permutation(axes.begin(), axes.end(), order.begin(), order.end()), op,
              ": order must be a permutation of ", rank, " axes, but is ", order);
}

std::tuple<MaybeTensor, MaybeTensor, MaybeTensor> backward(
    const Tensor& grad, const MaybeTensor& x, const MaybeTensor& bias, const MaybeTensor& residual,
    const MaybeTensor& maybe_mask, std::string_view name, at::ArrayRef<double> params,
    std::optional<int64_t> dim, at::IntArrayRef order, c10::SymIntArrayRef bias_shape,
    MaybeType x_type, MaybeType bias_type, MaybeType residual_type) {
  const char* op = "torchops._bias_act_backward";
  const Activation act = Activation::find(op, name, params);
  Terms saved = Terms::checked(op, grad, bias, residual, dim);
  saved.x = x.value_or(Tensor());
  const Tensor mask = maybe_mask.value_or(Tensor());
  if (saved.x.defined()) check_full(op, "x", saved.x, grad);
  if (mask.defined()) check_mask(op, mask, grad);
  const Derivative form = act.info().form;
  TORCH_CHECK(form == Derivative::kOne || saved.x.defined() ||
                  (form == Derivative::kTwoValued && mask.defined()),
              op, ": ", name, " needs x", form == Derivative::kSmooth ? "" : " or a mask");
  check_order(op, order, grad.dim());
  for (const MaybeType& type : {x_type, bias_type, residual_type}) {
    if (type) check_float(op, "a gradient", *type);
  }
  if (bias_type) check_side_shape(op, bias_shape, grad, dim);

  const auto full = [&](MaybeType type) {
    return type ? at::empty_permuted_symint(grad.sym_sizes(), order, grad.options().dtype(*type))
                : Tensor();
  };
  const Tensor grad_x = full(x_type), grad_residual = full(residual_type);
  const Tensor grad_bias =
      bias_type ? at::empty_symint(bias_shape, grad.options().dtype(*bias_type)) : Tensor();

  if (has_work(grad)) {
    using S = BackwardSlots;
    const ProgramId program{Pass::kBackward, act.function, saved.residual.defined(),
                            mask.defined()};
    Launch(program, act, grad, order)
        .full(S::kGrad, grad)
        .full(S::kX, saved.x)
        .side(S::kBias, saved.bias, saved.dim)
        .full(S::kResidual, saved.residual)
        .mask(S::kMask, mask)
        .full(S::kGradX, grad_x)
        .full(S::kGradResidual, grad_residual)
        .side(S::kGradBias, grad_bias, saved.dim)
        .run();
  } else if (grad_bias.defined()) {
    grad_bias.zero_();
  }
  return {optional(grad_x), optional(grad_bias), optional(grad_residual)};
}

template <auto& kKernel, class... Arguments>
auto dispatch(const char* name, const Arguments&... arguments) {
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow(name, "")
                             .typed<std::remove_reference_t<decltype(kKernel)>>();
  const at::AutoDispatchBelowADInplaceOrView guard;
  return op.call(arguments...);
}

}  // namespace

std::pair<Tensor, Tensor> fused_forward(const Terms& terms, const Activation& act, bool mask) {
  auto [out, bits] =
      dispatch<forward>("torchops::_bias_act", terms.x, optional(terms.bias),
                        optional(terms.residual), act.info().name, act.params(), terms.dim, mask);
  return {std::move(out), bits.value_or(Tensor())};
}

Tensor fused_forward_(const Terms& terms, const Activation& act, bool keep) {
  Tensor kept;
  if (keep) {
    kept = act.info().form == Derivative::kSmooth ? at::empty_like(terms.x) : empty_mask(terms.x);
  }
  // Before the write, as this refuses an inference tensor outside inference mode.
  terms.x.unsafeGetTensorImpl()->bump_version();
  launch_forward(terms, act, terms.x, kept);
  return kept;
}

Terms fused_backward(const Tensor& grad, const Terms& saved, const Tensor& mask,
                     const Activation& act, at::IntArrayRef order, const Wanted& wanted) {
  const auto [x, bias, residual] = dispatch<backward>(
      "torchops::_bias_act_backward", grad, optional(saved.x), optional(saved.bias),
      optional(saved.residual), optional(mask), act.info().name, act.params(), saved.dim, order,
      c10::fromIntArrayRefKnownNonNegative(wanted.bias_shape), wanted.x, wanted.bias,
      wanted.residual);
  return {x.value_or(Tensor()), bias.value_or(Tensor()), residual.value_or(Tensor()), saved.dim};
}

TORCH_LIBRARY_FRAGMENT(torchops, m) {
  const auto define = [&](const char* name, const char* signature, auto kernel) {
    m.def((std::string(name) + signature).c_str());
    for (const auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA, c10::DispatchKey::Meta}) {
      m.impl(name, torch::dispatch(key, decltype(kernel)(kernel)));
    }
    m.impl(name, torch::dispatch(c10::DispatchKey::Autograd,
                                 torch::autograd::autogradNotImplementedFallback()));
  };
  define("_bias_act",
         "(Tensor x, Tensor? bias, Tensor? residual, str act, float[] params, int? dim, bool mask)"
         " -> (Tensor, Tensor?)",
         TORCH_FN(forward));
  define("_bias_act_backward",
         "(Tensor grad, Tensor? x, Tensor? bias, Tensor? residual, Tensor? mask, str act,"
         " float[] params, int? dim, int[] order, SymInt[] bias_shape, ScalarType? x_dtype,"
         " ScalarType? bias_dtype, ScalarType? residual_dtype) -> (Tensor?, Tensor?, Tensor?)",
         TORCH_FN(backward));
}

}  // namespace torchops
