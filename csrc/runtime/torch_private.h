// Every use of PyTorch's C++ internals: its `impl` and `detail` namespaces, TensorImpl, and the
// state of the autograd engine. Look here first when a new release of torch does not compile.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

// Autograd's headers are slow to compile. Only the families need them, and the build defines this
// for those alone.
#ifdef TORCHOPS_WITH_AUTOGRAD
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/autograd/graph_task.h>
#endif

namespace torchops::torch_private {

// What this thread is running under.

inline bool under_a_mode() { return c10::impl::TorchDispatchModeTLS::stack_len() > 0; }
inline bool under_fake_mode() {
  return c10::impl::TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::FAKE)
      .has_value();
}
inline bool under_make_fx() {
  return c10::impl::TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::PROXY)
      .has_value();
}
inline bool under_torch_func() {
  return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerBackMode);
}
inline bool under_saved_tensor_hooks() {
  return !at::SavedTensorDefaultHooks::get_tls_state().stack.empty();
}
// The dispatch keys that are added to every call.
inline c10::DispatchKeySet included_keys() {
  return c10::impl::tls_local_dispatch_key_set().included_;
}

// CUDA, without the headers of c10/cuda, which need a toolkit.

inline void* current_cuda_stream(int device) {
  return c10::impl::getDeviceGuardImpl(c10::kCUDA)
      ->getStream(c10::Device(c10::kCUDA, device))
      .native_handle();
}
// The hook, unlike c10::GetAllocator, knows of an allocator that the user has plugged in.
inline c10::Allocator* cuda_allocator() {
  return at::detail::getCUDAHooks().getCUDADeviceAllocator();
}

// Tensors, without the dispatcher.

using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

inline at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                                c10::Allocator& allocator, at::TensorOptions options) {
  return at::detail::empty_strided_generic(sizes, strides, &allocator,
                                           c10::DispatchKeySet(options.computeDispatchKey()),
                                           options.dtype().toScalarType());
}
// A CPU tensor with no elements that owns `storage`.
inline at::Tensor owner_of(c10::Storage storage) {
  return at::detail::make_tensor<c10::TensorImpl>(std::move(storage),
                                                  c10::DispatchKeySet(c10::DispatchKey::CPU),
                                                  caffe2::TypeMeta::Make<uint8_t>());
}
// Makes a vector shorter, and leaves its storage as it is.
inline void truncate(const at::Tensor& vector, int64_t size) {
  vector.unsafeGetTensorImpl()->set_sizes_contiguous({size});
}
// Equal for references to one tensor.
inline const void* identity(const at::Tensor& tensor) { return tensor.unsafeGetTensorImpl(); }
inline bool has_tangent(const at::Tensor& tensor) { return tensor._fw_grad(0).defined(); }

// Version counters, by which autograd notices a write.

inline int64_t version(const at::Tensor& tensor) { return tensor._version(); }
inline void bump_version(const at::Tensor& tensor) { tensor.unsafeGetTensorImpl()->bump_version(); }
inline const c10::VariableVersion& version_counter(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->version_counter();
}
inline void set_version_counter(const at::Tensor& tensor, const c10::VariableVersion& counter) {
  tensor.unsafeGetTensorImpl()->set_version_counter(counter);
}
// A detached alias that counts its writes with `counter`.
inline at::Tensor alias_with(const at::Tensor& tensor, const c10::VariableVersion& counter) {
  return at::Tensor(tensor.unsafeGetTensorImpl()->shallow_copy_and_detach(
      counter, /*allow_tensor_metadata_change=*/true));
}

#ifdef TORCHOPS_WITH_AUTOGRAD

// The autograd graph.

using torch::autograd::check_inplace;
using torch::autograd::impl::gradient_edge;
using torch::autograd::impl::rebase_history;
using torch::autograd::impl::set_gradient_edge;

// The node of Function that owns `ctx`, or null if it was not the engine that called it. After a
// write to a view, the engine calls it from within a CopySlices.
template <class Function>
auto running_node(const torch::autograd::AutogradContext* ctx) {
  auto node = torch::autograd::get_current_node();
  if (auto* view = dynamic_cast<torch::autograd::CopySlices*>(node.get())) node = view->fn;
  const auto* own = dynamic_cast<torch::autograd::CppNode<Function>*>(node.get());
  return own && &own->ctx_ == ctx ? node : decltype(node)();
}

// Whether anyone looks at the gradients that reach `node`: a hook, retain_grad or autograd.grad.
inline bool is_watched(torch::autograd::Node& node) {
  const auto* tasks = torch::autograd::get_current_graph_task_exec_info();
  return !node.tensor_pre_hooks().empty() || !node.retains_grad_hooks().empty() ||
         !node.pre_hooks().empty() || !node.post_hooks().empty() ||
         (tasks && tasks->count(&node) && tasks->at(&node).captures_);
}

#endif

}  // namespace torchops::torch_private
