#include "runtime/collectives.h"

#include "runtime/registration.h"
#include "runtime/torch_private.h"

namespace torchops {
namespace {

// A write to a wrapper bumps its own version alone. A backward that holds the tensor inside it
// would not notice, so it is given an alias that counts with the wrapper.
Tensor unwrapped(const Tensor& wrapper, const Tensor& inside) {
  TORCH_CHECK_TYPE(wrapper.defined() && inside.defined(),
                   "torchops._unwrapped: expected two tensors");
  if (wrapper.is_inference() || inside.is_inference()) return inside.variable_data();
  return torch_private::alias_with(inside, torch_private::version_counter(wrapper));
}

}  // namespace

void await_collectives(std::initializer_list<Tensor*> tensors) {
  for (Tensor* tensor : tensors) {
    if (!tensor->defined() || !tensor->key_set().has(c10::DispatchKey::Python)) continue;
    *tensor = call_python("torchops::_awaited", *tensor).toTensor();
  }
}

TORCH_LIBRARY_FRAGMENT(torchops, m) {
  define_composite(m, "_unwrapped(Tensor wrapper, Tensor(a) inside) -> Tensor(a)",
                   TORCH_FN(unwrapped));
}

}  // namespace torchops
