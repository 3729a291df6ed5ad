#include "ops/reference.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "ops/launch.h"
#include "ops/registration.h"

namespace torchops {
namespace {

using c10::DispatchKey;

// A list of what is known to be harmless, so that a key that PyTorch adds later is not ignored.
bool is_plain(const Tensor& tensor) {
  static const c10::DispatchKeySet kPlain{
      DispatchKey::CPU,         DispatchKey::CUDA,         DispatchKey::ADInplaceOrView,
      DispatchKey::AutogradCPU, DispatchKey::AutogradCUDA, DispatchKey::AutocastCPU,
      DispatchKey::AutocastCUDA};
  return (tensor.key_set() | kPlain) == kPlain && !tensor._fw_grad(0).defined();
}

}  // namespace

bool needs_reference(c10::ArrayRef<const Tensor*> tensors) {
  if (reference_is_forced()) return true;
  // Inside torch.func, even on tensors that it has not wrapped, a C++ Function cannot run.
  if (c10::impl::tls_is_dispatch_key_included(DispatchKey::FuncTorchDynamicLayerBackMode)) {
    return true;
  }
  // make_fx on real tensors: a graph of helper ops could not be differentiated.
  if (c10::impl::TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::PROXY))
    return true;
  for (const Tensor* tensor : tensors) {
    if (!tensor->defined()) continue;
    if (!is_plain(*tensor)) return true;
    if (!has_backend(tensor->device().type())) {
      TORCH_WARN_ONCE(
          "torchops was built without CUDA, so CUDA tensors take stock PyTorch ops, which are "
          "slower. `python -m torchops` says why. With an nvcc of torch's CUDA version on PATH, "
          "rebuild: pip install --no-cache-dir --force-reinstall --no-deps <torchops source>");
      return true;
    }
  }
  return false;
}

Tensor reference(const Terms& terms, const Activation& act, const Tensor& onto) {
  return call_python("torchops::_reference", terms.x, optional(terms.bias), optional(terms.other),
                     optional(terms.first), optional(terms.second), terms.dim, terms.gated,
                     act.info().name, act.params().vec(), optional(onto))
      .toTensor();
}

std::vector<Tensor> gradients(at::TensorList roots, at::TensorList leaves, at::TensorList incoming,
                              bool create_graph) {
  const c10::IValue found =
      call_python("torchops::_gradients", roots, leaves, incoming, create_graph);
  std::vector<Tensor> results;
  for (const c10::IValue& each : found.toListRef()) {
    results.push_back(each.isNone() ? Tensor() : each.toTensor());
  }
  return results;
}

}  // namespace torchops
