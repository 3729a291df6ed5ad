// The part of the skeleton that runs a backward, with the kernels or through the reference.
#include <ATen/ops/zeros.h>

#include "runtime/op.h"
#include "runtime/registration.h"

namespace torchops {

Tensors Op::run_backward(std::vector<Tensor>& grads, std::vector<Tensor> saved,
                         const SavedData& data) {
  check_versions(data, saved);
  for (Tensor& grad : grads) await_collective(grad);
  const bool fused = has_kernels && !at::GradMode::is_enabled() && can_fuse(grads) &&
                     std::none_of(saved.begin(), saved.end(), needs_reference);

  inputs_ = inputs();
  auto next = std::make_move_iterator(saved.begin());
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (has(saved_set_, i)) *inputs_[i].tensor = *next++;
  }
  extras.append(next, std::make_move_iterator(saved.end()));

  Tensors found = fused ? fused_backward(grads) : Tensors();
  if (found.empty()) {
    report_reference(label().of_backward());
    found = reference_backward(grads);
  }
  size_t edges = 0;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (dtypes[i]) found[edges++] = has(wanted, i) ? std::exchange(found[i], {}) : Tensor();
  }
  found.resize(edges);
  return found;
}

Tensors Op::reference_backward(at::TensorList grads) {
  fill_unsaved_inputs(grads[0].device(), at::kFloat);
  return differentiate_reference(grads, wanted);
}

void Op::fill_unsaved_inputs(c10::Device device, at::ScalarType narrowest) {
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (!dtypes[i] || inputs_[i].tensor->defined()) continue;
    const auto options = at::device(device).dtype(c10::promoteTypes(*dtypes[i], narrowest));
    *inputs_[i].tensor = at::zeros({}, options).expand(shapes[i]);
  }
}

Tensors Op::differentiate_reference(at::TensorList grads, Set by) {
  const bool create_graph = at::GradMode::is_enabled();
  const at::AutoGradMode grad_mode(true);
  const at::ScalarType compute = c10::promoteTypes(grads[0].scalar_type(), at::kFloat);
  Tensors leaves;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    Tensor& tensor = *inputs_[i].tensor;
    if (!tensor.defined() || !tensor.is_floating_point()) continue;
    tensor = tensor.to(c10::promoteTypes(tensor.scalar_type(), compute));
    if (!has(by, i)) continue;
    // The alias keeps apart inputs that are one tensor, or that come from one another.
    tensor = tensor.alias();
    if (!tensor.requires_grad()) tensor = tensor.detach().set_requires_grad(true);
    leaves.push_back(tensor);
  }
  const Tensors results = reference({});
  Tensors incoming;
  for (size_t i = 0; i < grads.size(); ++i) {
    incoming.push_back(grads[i].to(results[i].scalar_type()));
  }
  // Python runs the engine. Compiled autograd holds the GIL, which the engine's C++ entry refuses.
  const Tensors of_leaves =
      tensors_in(call_python("torchops::_gradients", at::TensorList(results),
                             at::TensorList(leaves), at::TensorList(incoming), create_graph));
  Tensors found(inputs_.size());
  for (size_t i = 0, leaf = 0; i < inputs_.size(); ++i) {
    if (has(by, i)) found[i] = of_leaves[leaf++];
  }
  return found;
}

}  // namespace torchops
