// How ops are registered with the dispatcher, and how helper ops are called.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include <string>

#include "runtime/torch_private.h"

namespace torchops {

inline std::string name_in(const std::string& schema) { return schema.substr(0, schema.find('(')); }

// An op that chooses its own path. Left to their fallbacks, vmap would loop over the batch and
// functionalize would raise.
template <class KernelKind>
void define_composite(torch::Library& library, const std::string& schema, Kernel kernel) {
  using Key = c10::DispatchKey;
  library.def(schema.c_str(), {at::Tag::pt2_compliant_tag});
  for (const Key key : {Key::CompositeImplicitAutograd, Key::FuncTorchBatchedDecomposition,
                        Key::Batched, Key::Functionalize}) {
    library.impl(name_in(schema).c_str(), torch::dispatch(key, Kernel(kernel)));
  }
}

// `_check.<name>`: a public op's checks of its arguments and no more, for the calls that Python
// takes another way. It reads no memory, so does not see an overlap.
template <class KernelKind>
void define_check(torch::Library& library, const std::string& name, const std::string& arguments,
                  Kernel kernel) {
  const char* form = ", *, bool in_place=False, Tensor? into=None) -> ()";
  define_composite(library, c10::str("_check.", name, "(", arguments, form), kernel);
}

// An op that runs the fused loops, and knows nothing of autograd.
template <class KernelKind>
void define_helper(torch::Library& library, const std::string& schema, Kernel kernel) {
  using Key = c10::DispatchKey;
  library.def(schema.c_str());
  for (const Key key : {Key::CPU, Key::CUDA, Key::Meta}) {
    library.impl(name_in(schema).c_str(), torch::dispatch(key, Kernel(kernel)));
  }
  library.impl(name_in(schema).c_str(),
               torch::dispatch(Key::Autograd, torch::autograd::autogradNotImplementedFallback()));
}

// Whether no mode, tracer or profiler is active, so that the dispatcher would only call a helper's
// kernel.
inline bool is_unobserved() {
  const c10::DispatchKeySet included = torch_private::included_keys();
  return (included | c10::default_included_set) == c10::default_included_set && !at::hasCallbacks();
}

// Through the dispatcher, so that dispatch modes see it.
template <auto& kKernel, class... Arguments>
auto call_helper(const char* name, const Arguments&... arguments) {
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow(name, "")
                             .typed<std::remove_reference_t<decltype(kKernel)>>();
  const at::AutoDispatchBelowADInplaceOrView guard;
  return op.call(arguments...);
}

// Straight to an op's Python function, so that a mode or a subclass sees only what that calls.
template <class... Arguments>
c10::IValue call_python(const char* name, const Arguments&... arguments) {
  torch::jit::Stack stack{c10::IValue(arguments)...};
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxedForDispatchKey(
      c10::DispatchKey::CompositeImplicitAutograd, stack);
  return std::move(stack[0]);
}

// To and from a `Tensor?[]`, in which None stands for an undefined tensor.
inline c10::List<std::optional<at::Tensor>> optionals(at::TensorList tensors) {
  c10::List<std::optional<at::Tensor>> list;
  for (const at::Tensor& tensor : tensors) {
    list.push_back(tensor.defined() ? std::optional(tensor) : std::nullopt);
  }
  return list;
}
inline std::vector<at::Tensor> tensors_in(const c10::IValue& list) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& each : list.toListRef()) {
    tensors.push_back(each.isNone() ? at::Tensor() : each.toTensor());
  }
  return tensors;
}

}  // namespace torchops
