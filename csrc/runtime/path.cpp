#include "runtime/path.h"

#include "runtime/cuda_backend.h"
#include "runtime/launch.h"
#include "runtime/registration.h"
#include "runtime/torch_private.h"

namespace torchops {
namespace {

using c10::DispatchKey;

// A list of what is known to be harmless, so that a key that PyTorch adds later is not ignored.
bool is_plain(const Tensor& tensor) {
  static const c10::DispatchKeySet kPlain{
      DispatchKey::CPU,         DispatchKey::CUDA,         DispatchKey::ADInplaceOrView,
      DispatchKey::AutogradCPU, DispatchKey::AutogradCUDA, DispatchKey::AutocastCPU,
      DispatchKey::AutocastCUDA};
  return (tensor.key_set() | kPlain) == kPlain && !torch_private::has_tangent(tensor);
}

}  // namespace

bool needs_reference(c10::ArrayRef<const Tensor*> tensors) {
  if (reference_is_forced()) return true;
  // Inside torch.func, even on tensors that it has not wrapped, a C++ Function cannot run.
  if (torch_private::under_torch_func()) return true;
  // make_fx on real tensors: a graph of helper ops could not be differentiated.
  if (torch_private::under_make_fx()) return true;
  for (const Tensor* tensor : tensors) {
    if (!tensor->defined()) continue;
    if (!is_plain(*tensor)) return true;
    if (tensor->is_cuda() && !why_unsupported(tensor->get_device()).empty()) {
      TORCH_WARN_ONCE(why_unsupported(tensor->get_device()),
                      " torchops runs stock PyTorch ops on this GPU.");
      return true;
    }
  }
  return false;
}

namespace {

// `function` is a key of FUNCTIONS in torchops/_ops/stock_functions.py.
Tensor call_reference(const Terms& terms, std::string_view function, c10::ArrayRef<double> params,
                      const Tensor& onto) {
  return call_python("torchops::_reference", terms.x, optional(terms.bias), optional(terms.other),
                     optional(terms.first), optional(terms.second), terms.dim, terms.gated,
                     function, params.vec(), optional(onto))
      .toTensor();
}

}  // namespace

Tensor reference(const Terms& terms, const BoundFunction& act, const Tensor& onto) {
  return call_reference(terms, act.info().name, act.params(), onto);
}

Tensor gradient_from_output(const Tensor& grad, const Tensor& output, const BoundFunction& act) {
  return call_reference({.x = output, .other = grad, .gated = true},
                        c10::str("_", act.info().name, "_derivative_from_output"), act.params(),
                        {});
}

std::vector<Tensor> gradients(at::TensorList roots, at::TensorList leaves, at::TensorList incoming,
                              bool create_graph) {
  return tensors_in(call_python("torchops::_gradients", roots, leaves, incoming, create_graph));
}

}  // namespace torchops
