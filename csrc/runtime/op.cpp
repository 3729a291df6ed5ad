// The choice between the kernels and the reference, and the forward on each path.
#include "runtime/op.h"

#include <ATen/core/grad_mode.h>
#include <c10/core/InferenceMode.h>

#include "runtime/path.h"
#include "runtime/torch_private.h"

namespace torchops {

void Op::start() {
  inputs_ = inputs();
  wanted = 0;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    Tensor& tensor = *inputs_[i].tensor;
    if (!tensor.defined()) continue;
    await_collective(tensor);
    if (tensor.requires_grad()) wanted |= only(i);
  }
  wanted &= at::GradMode::is_enabled() && !c10::InferenceMode::is_enabled() ? differentiable : 0;
}

bool Op::fuses(const Tensor& out) const {
  const auto is_plain = [](const Input& input) {
    return !input.tensor->defined() || !needs_reference(*input.tensor);
  };
  return has_kernels && !state_needs_reference() &&
         std::all_of(inputs_.begin(), inputs_.end(), is_plain) && !needs_reference(out);
}

Tensors Op::run() {
  start();
  return fuses() ? run_fused() : run_reference({});
}

Tensors Op::run_reference(const Tensor& onto) {
  report_reference(label());
  return reference(onto);
}

Tensors Op::run_fused(const Tensor& x) {
  if (!wanted) {
    Tensors results = fused_forward(x, {});
    if (x.defined()) torch_private::bump_version(x);
    return results;
  }
  const Set saved = saved_inputs();
  Tensors present;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    Tensor& tensor = *inputs_[i].tensor;
    if (!tensor.defined()) continue;
    if (has(saved, i)) {
      saved_set_ |= only(i);
      check_savable(name, {inputs_[i].name, tensor});
      // A backward must not save x's storage: it would be stale, or look it, once x is written.
      if (i > 0 && x.defined() && tensor.is_alias_of(x)) tensor = tensor.clone();
    }
    present.push_back(tensor);
  }
  return run_under_node(present, x);
}

}  // namespace torchops
