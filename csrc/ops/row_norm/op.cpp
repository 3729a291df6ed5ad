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

// The norm of a sum is made from another result. So it gets a second node, a link, as in Note
// [Outputs made from outputs]. The link is the norm alone, and has one more input: the first node's
// own result, to which it hands its gradient if nobody watches the sum's.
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
    recorded_shapes = only(kBias);
  }

  // As Op::run, with the link.
  Tensors run() {
    Tensors results = Op::run();
    if (!adds_ || !statistics_.defined()) return results;
    if (!has(wanted, kX) && !has(wanted, kResidual)) {
      return {results[0], results[1].tensor_data()};  // a constant, as a stock add's would be
    }
    RowNorm link;
    link.name = name;
    link.recorded_shapes = recorded_shapes;
    link.norm_ = norm_;
    link.norm_.x = saved_sum_.tensor_data();
    torch_private::set_gradient_edge(link.norm_.x, torch_private::gradient_edge(results[1]));
    link.norm_.residual.reset();
    link.statistics_ = statistics_;
    link.result_ = results[0];
    link.is_link_ = true;
    link.start();
    return {link.run_fused()[0], results[1]};
  }

 private:
  enum : int { kX, kResidual, kWeight, kBias, kResult };
  enum : int { kStatistics, kSum };  // of `extras`

  Inputs inputs() override {
    return {{"input", &norm_.x},
            {"residual", &norm_.residual},
            {"weight", &norm_.weight},
            {"bias", &norm_.bias},
            {"its result", &result_}};
  }

  Label label() const override { return norm_.label(adds_ || is_link_); }
  Set saved_inputs() const override { return (adds_ ? 0 : only(kX)) | only(kWeight); }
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
    Tensors results = is_link_ ? Tensors{result_.tensor_data(), statistics_}
                               : row_norm_forward(norm_, dtype_, keeps_layout_);
    if (wanted) extras.push_back(statistics_ = std::move(results[1]));
    if (!adds_) return {std::move(results[0])};
    if (wanted) {
      extras.push_back(saved_sum_ = saves_copy_ ? results[2].clone() : results[2]);
      context->set_materialize_grads(false);
    }
    return {std::move(results[0]), std::move(results[2])};
  }

  Tensors gradients_of_edges(variable_list& grads) override {
    // Compiled autograd does not say who watches, and a higher derivative must pass the sum.
    const auto node = is_link_ && !at::GradMode::is_enabled() ? running_node() : nullptr;
    if (!node || torch_private::is_watched(*node->next_edge(0).function)) {
      return Differentiable::gradients_of_edges(grads);
    }
    Tensors found(node->num_outputs());
    found.back() = std::move(grads[0]);
    return found;
  }

  // With no gradient of the norm, the sum's is that of both its terms.
  Tensors of_sum_alone(const Tensor& grad_sum) const {
    Tensors found{grad_sum, grad_sum, {}, {}};
    if (running_node()) return found;
    // Compiled autograd adds these to the link's, and cannot add a gradient that is undefined.
    const at::TensorOptions options = extras[kSum].options();
    if (has(wanted, kWeight))
      found[kWeight] = norm_.weight.new_zeros_symint(norm_.weight.sym_sizes());
    if (has(wanted, kBias)) found[kBias] = at::zeros(shapes[kBias], options.dtype(dtypes[kBias]));
    return found;
  }

  Tensors fused_backward(at::TensorList grads) override {
    const Tensor grad_sum = adds_ ? grads[1] : Tensor();
    if (!grads[0].defined()) return of_sum_alone(grad_sum);
    if (adds_) norm_.x = extras[kSum];
    Tensors found =
        row_norm_backward(grads[0], grad_sum, norm_, adds_ || is_link_, extras[kStatistics],
                          {gradient_type(kX), gradient_type(kResidual), gradient_type(kWeight),
                           gradient_type(kBias), shapes[kBias]});
    found.resize(kResult + 1);
    return found;
  }

  // This differentiates the norm alone, at what was normalised.
  Tensors reference_backward(at::TensorList grads) override {
    const Tensor grad_sum = adds_ ? grads[1] : Tensor();
    if (!grads[0].defined()) return of_sum_alone(grad_sum);
    if (adds_) norm_.x = extras[kSum];
    dtype_ = c10::promoteTypes(c10::promoteTypes(norm_.x.scalar_type(), at::kFloat),
                               grads[0].scalar_type());
    // No gradient depends on the bias, which was not saved.
    if (dtypes[kBias]) norm_.bias = at::zeros({}, norm_.x.options()).expand(shapes[kBias]);
    const Set by =
        (wanted & ~only(kResidual) & ~only(kResult)) | (has(wanted, kResidual) ? only(kX) : 0);
    Tensors found = differentiate_reference({grads[0]}, by);
    if (grad_sum.defined() && has(by, kX)) found[kX] = found[kX] + grad_sum;
    found[kResidual] = found[kX];
    return found;
  }

  RowNormArguments norm_;
  bool adds_ = false, is_link_ = false, keeps_layout_ = false;
  bool saves_copy_ = false;  // of the sum, so that the caller may write to the one that is returned
  Tensor result_;            // of the first node, in a link
  Tensor statistics_, saved_sum_;      // what a forward has saved, for its link
  at::ScalarType dtype_ = at::kFloat;  // of the result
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
