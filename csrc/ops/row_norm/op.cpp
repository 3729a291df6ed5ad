// layer_norm, rms_norm and their forms with an add: the schemas, and what a backward saves.
#include <ATen/autocast_mode.h>
#include <ATen/ops/zeros.h>

#include <limits>

#include "ops/row_norm/row_norm.h"
#include "runtime/autograd.h"
#include "runtime/registration.h"

namespace torchops {
namespace {

// Whether CUDA's autocast runs PyTorch's norm in float32. For its RMS norm, that depends on the
// release.
bool autocast_widens(const RowNormArguments& norm) {
  if (!norm.x.is_cuda() || !at::autocast::is_autocast_enabled(at::kCUDA)) return false;
  static const bool widens_rms_norm = c10::Dispatcher::singleton()
                                          .findSchemaOrThrow("aten::rms_norm", "")
                                          .hasKernelForDispatchKey(c10::DispatchKey::AutocastCUDA);
  return norm.centers || widens_rms_norm;
}

}  // namespace

// Note [The norm of a sum]
// To the caller, this must look like an add and then a norm: a hook on the sum sees the norm's
// share of its gradient, and a backward of the sum alone needs nothing that was saved. But one
// kernel should find both shares. So there are two nodes, as in Note [Outputs made from outputs].
//
//   the add    runs the forward kernel, and saves nothing. Besides the sum, it has private results:
//              the norm, and all that the norm's backward reads.
//   the link   is a plain norm of the sum, and saves as one does. It takes those private results as
//              further inputs.
//
// If nobody watches the sum, the link computes nothing. Along the edges to the private results, it
// hands its gradient and what it saved to the add, which runs the backward kernel.
class RowNorm final : public Differentiable<RowNorm> {
 public:
  RowNorm() = default;
  // Checks the arguments. Without an `eps`, it is that of the arithmetic.
  RowNorm(const char* op, RowNormArguments norm, c10::SymIntArrayRef row, std::optional<double> eps,
          MaybeType dtype, bool keeps_layout, bool saves_copy = false)
      : norm_(std::move(norm)),
        adds_(norm_.residual.defined()),
        keeps_layout_(keeps_layout),
        saves_copy_(saves_copy) {
    check_present(op, {"input", norm_.x});
    check_dense(op, {"input", norm_.x});
    const c10::SymIntArrayRef shape = norm_.x.sym_sizes();
    TORCH_CHECK(!row.empty(), op, ": Expected normalized_shape to be at least 1-dimensional");
    TORCH_CHECK(
        shape.size() >= row.size() && same_shape(shape.slice(shape.size() - row.size()), row), op,
        ": Given normalized_shape=", row,
        ", expected input with a shape that ends in it, but got input of size ", shape);
    norm_.axes = row.size();
    norm_.check(op);
    const at::ScalarType compute = c10::promoteTypes(norm_.sum_type(), at::kFloat);
    norm_.eps = eps.value_or(compute == at::kDouble ? std::numeric_limits<double>::epsilon()
                                                    : std::numeric_limits<float>::epsilon());
    dtype_ = dtype.value_or(autocast_widens(norm_) ? compute : norm_.sum_type());
    check_float(op, "dtype", dtype_);
    name = op;
    recorded_shapes = only(kBias) | (adds_ ? only(kWeight) : 0);
  }

  // As Op::run, with the link.
  Tensors run() {
    if (adds_) start();
    if (!wanted || !fuses()) return Op::run();
    // The sum of two constants is a constant.
    if (!has(wanted, kX) && !has(wanted, kResidual)) wanted = 0;
    is_linked_ = true;
    const Tensors results = run_fused();

    RowNorm link;
    link.name = name;
    link.recorded_shapes = only(kBias);
    link.is_link_ = true;
    link.norm_ = norm_;
    link.norm_.residual.reset();
    std::copy(results.begin() + 1, results.end(), link.handed_);
    link.norm_.x = link.handed_[kSavedSum].tensor_data();
    if (wanted)
      torch_private::set_gradient_edge(link.norm_.x, torch_private::gradient_edge(results[0]));
    link.start();
    return {link.run_fused()[0], results[0]};
  }

 private:
  enum : int { kX, kResidual, kWeight, kBias, kFirstHanded };
  // The add's private results. The last is left out if there is no weight.
  enum : int { kNorm, kStatistics, kSavedSum, kSavedWeight, kHanded };

  Inputs inputs() override {
    Inputs all{{"input", &norm_.x},
               {"residual", &norm_.residual},
               {"weight", &norm_.weight},
               {"bias", &norm_.bias}};
    for (int i = 0; is_link_ && i < kHanded; ++i) all.push_back({"a result", &handed_[i]});
    return all;
  }

  Label label() const override { return norm_.label(adds_ || is_link_); }
  Set saved_inputs() const override { return adds_ ? 0 : only(kX) | only(kWeight); }
  void fields(Record& record) override {
    record(norm_.axes, norm_.centers, norm_.eps, norm_.offset, adds_, is_link_);
  }

  Tensors reference(const Tensor& /*onto*/) override {
    const RowNormArguments& n = norm_;
    return tensors_in(call_python("torchops::_row_norm_reference", n.x, optional(n.residual),
                                  optional(n.weight), optional(n.bias), n.axes, n.centers, n.eps,
                                  n.offset, dtype_, keeps_layout_));
  }

  Tensors fused_forward(const Tensor& /*out*/, const Tensor& /*onto*/) override {
    if (is_link_) {
      extras.push_back(handed_[kStatistics].tensor_data());
      return {handed_[kNorm].tensor_data()};
    }
    const Tensors made = row_norm_forward(norm_, dtype_, keeps_layout_, wanted || is_linked_);
    const Tensor &out = made[0], &statistics = made[1], &sum = made[2];
    if (!adds_) {
      if (wanted) extras.push_back(statistics);
      return {out};
    }
    if (!is_linked_) return {out, sum};
    if (wanted) context->set_materialize_grads(false);
    Tensors results{sum, out, statistics, saves_copy_ ? sum.clone() : sum.tensor_data()};
    if (norm_.weight.defined()) results.push_back(norm_.weight.tensor_data());
    return results;
  }

  Tensors gradients_of_edges(variable_list& grads) override {
    if (!adds_) return Differentiable::gradients_of_edges(grads);
    variable_list handed(grads.begin() + 1, grads.end());
    variable_list both{handed[kNorm], grads[0]};
    return run_backward(both, std::move(handed), context->saved_data);
  }

  // Puts what the link has handed over where a plain norm has it. False if it has handed nothing.
  bool take_handed() {
    if (!extras[kNorm].defined()) return false;
    norm_.x = extras[kSavedSum];
    if (dtypes[kWeight]) norm_.weight = extras[kSavedWeight];
    extras = {Tensor(extras[kStatistics])};
    return true;
  }

  // With no gradient of the norm, the sum's is that of both its terms.
  Tensors of_sum_alone(const Tensor& grad_sum) const {
    Tensors found{grad_sum, grad_sum, {}, {}};
    // Compiled autograd adds these to the link's, and cannot add a gradient that is undefined.
    for (int i = kWeight; i <= kBias && grad_sum.defined() && !running_node(); ++i) {
      if (has(wanted, i)) found[i] = at::zeros(shapes[i], grad_sum.options().dtype(dtypes[i]));
    }
    return found;
  }

  // Compiled autograd does not say who watches, and never gets here.
  bool hands_over() const {
    const auto node = is_link_ && has(wanted, kFirstHanded) ? running_node() : nullptr;
    return node && !torch_private::is_watched(*node->next_edge(0).function);
  }

  Tensors fused_backward(at::TensorList grads) override {
    const Tensor grad_sum = adds_ ? grads[1] : Tensor();
    if (adds_ && !take_handed()) return of_sum_alone(grad_sum);
    if (hands_over()) {
      const Tensor weight = dtypes[kWeight] ? norm_.weight.tensor_data() : Tensor();
      return {{}, {}, {}, {}, grads[0], extras[0], norm_.x.tensor_data(), weight};
    }
    Tensors found =
        row_norm_backward(grads[0], grad_sum, norm_, adds_ || is_link_, extras[0],
                          {gradient_type(kX), gradient_type(kResidual), gradient_type(kWeight),
                           gradient_type(kBias), shapes[kBias]});
    found.resize(dtypes.size());
    return found;
  }

  // This differentiates the norm alone, at what was normalised.
  Tensors reference_backward(at::TensorList grads) override {
    const Tensor grad_sum = adds_ ? grads[1] : Tensor();
    if (adds_ && !take_handed()) return of_sum_alone(grad_sum);
    dtype_ = c10::promoteTypes(c10::promoteTypes(norm_.x.scalar_type(), at::kFloat),
                               grads[0].scalar_type());
    // No gradient depends on the bias, which was not saved.
    if (dtypes[kBias]) norm_.bias = at::zeros({}, norm_.x.options()).expand(shapes[kBias]);
    const bool of_x = has(wanted, kX) || has(wanted, kResidual);
    Tensors found = differentiate_reference(
        {grads[0]}, (wanted & (only(kWeight) | only(kBias))) | (of_x ? only(kX) : 0));
    if (grad_sum.defined() && of_x) found[kX] = found[kX] + grad_sum;
    found[kResidual] = found[kX];
    return found;
  }

  RowNormArguments norm_;
  bool adds_ = false, keeps_layout_ = false;
  bool saves_copy_ = false;  // of the sum, so that the caller may write to the one that is returned
  bool is_linked_ = false, is_link_ = false;  // see Note [The norm of a sum]
  Tensor handed_[kHanded];                    // in a link's forward
  at::ScalarType dtype_ = at::kFloat;         // of the result
};

namespace {

RowNorm layer_norm(const char* op, const Tensor& input, c10::SymIntArrayRef shape,
                   const MaybeTensor& weight, const MaybeTensor& bias, double eps, double offset,
                   MaybeType dtype, bool keeps_layout) {
  return {
      op,
      {.x = input, .weight = or_undefined(weight), .bias = or_undefined(bias), .offset = offset},
      shape,
      eps,
      dtype,
      keeps_layout};
}

RowNorm rms_norm(const char* op, const Tensor& input, c10::SymIntArrayRef shape,
                 const MaybeTensor& weight, std::optional<double> eps, double offset,
                 MaybeType dtype, bool keeps_layout) {
  return {op,    {.x = input, .weight = or_undefined(weight), .centers = false, .offset = offset},
          shape, eps,
          dtype, keeps_layout};
}

RowNorm add_layer_norm(const char* op, const Tensor& input, const Tensor& residual,
                       c10::SymIntArrayRef shape, const MaybeTensor& weight,
                       const MaybeTensor& bias, double eps, double offset, MaybeType dtype,
                       bool keeps_layout, bool saves_copy) {
  check_present(op, {"residual", residual});
  return {op,
          {.x = input,
           .residual = residual,
           .weight = or_undefined(weight),
           .bias = or_undefined(bias),
           .offset = offset},
          shape,
          eps,
          dtype,
          keeps_layout,
          saves_copy};
}

RowNorm add_rms_norm(const char* op, const Tensor& input, const Tensor& residual,
                     c10::SymIntArrayRef shape, const MaybeTensor& weight,
                     std::optional<double> eps, double offset, MaybeType dtype, bool keeps_layout,
                     bool saves_copy) {
  check_present(op, {"residual", residual});
  return {op,
          {.x = input,
           .residual = residual,
           .weight = or_undefined(weight),
           .centers = false,
           .offset = offset},
          shape,
          eps,
          dtype,
          keeps_layout,
          saves_copy};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, m) {
  const std::string both = "SymInt[] normalized_shape, Tensor? weight=None, ";
  const std::string last = "float offset=0.0, ScalarType? dtype=None, bool keeps_layout=False";
  const std::string of_layer = both + "Tensor? bias=None, float eps=1e-05, " + last;
  const std::string of_rms = both + "float? eps=None, " + last;
  const std::string terms = "Tensor input, Tensor residual, ", copies = ", bool saves_copy=False";
  define_op(m, {"layer_norm"}, "Tensor input, " + of_layer, layer_norm);
  define_op(m, {"rms_norm"}, "Tensor input, " + of_rms, rms_norm);
  define_op<2>(m, {"add_layer_norm"}, terms + of_layer + copies, add_layer_norm);
  define_op<2>(m, {"add_rms_norm"}, terms + of_rms + copies, add_rms_norm);
}

}  // namespace torchops
