#include "runtime/path.h"

#include <ATen/record_function.h>

#include <algorithm>

#include "runtime/cuda_backend.h"
#include "runtime/inspection.h"
#include "runtime/registration.h"
#include "runtime/torch_private.h"

namespace torchops {
namespace {

// An alias of `inside` with the version counter of `wrapper`. A write to a wrapper bumps its own
// version alone, which a backward that has saved the tensor inside would not notice.
Tensor unwrapped(const Tensor& wrapper, const Tensor& inside) {
  TORCH_CHECK_TYPE(wrapper.defined() && inside.defined(),
                   "torchops._unwrapped: expected two tensors");
  if (wrapper.is_inference() || inside.is_inference()) return inside.variable_data();
  return torch_private::alias_with(inside, torch_private::version_counter(wrapper));
}

}  // namespace

bool state_needs_reference() {
  // Inside torch.func a C++ Function cannot run, even on tensors that it has not wrapped. And a
  // graph of helper ops, as make_fx would record from real tensors, could not be differentiated.
  return reference_is_forced() || torch_private::under_torch_func() ||
         torch_private::under_make_fx();
}

bool needs_reference(const Tensor& tensor) {
  if (!tensor.defined()) return false;
  if (!kPlainKeys.isSupersetOf(tensor.key_set()) || torch_private::has_tangent(tensor)) return true;
  if (!tensor.is_cuda() || why_unsupported(tensor.get_device()).empty()) return false;
  TORCH_WARN_ONCE(why_unsupported(tensor.get_device()),
                  " torchops runs stock PyTorch ops on this GPU.");
  return true;
}

bool can_fuse(at::TensorList tensors) {
  return !state_needs_reference() && std::none_of(tensors.begin(), tensors.end(), needs_reference);
}

bool is_unobserved() {
  return c10::default_included_set.isSupersetOf(torch_private::included_keys()) &&
         !at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION);
}

void await_collective(Tensor& tensor) {
  if (!tensor.defined() || !tensor.key_set().has(c10::DispatchKey::Python)) return;
  tensor = call_python("torchops::_awaited", tensor).toTensor();
}

TORCH_LIBRARY_FRAGMENT(torchops, m) {
  define_composite(m, "_unwrapped(Tensor wrapper, Tensor(a) inside) -> Tensor(a)",
                   TORCH_FN(unwrapped));
}

}  // namespace torchops
