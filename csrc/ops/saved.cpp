#include "ops/saved.h"

#include <ATen/SavedTensorHooks.h>

#include "ops/allocation.h"

namespace torchops {
namespace {

// Each saved tensor leaves two empty tensors in the context. One shares its version counter, and
// the other stays at the version that it had. A plain number would do for the second, but compiled
// autograd would compile again for each new value.
std::string counter_key(size_t index) { return "counter " + std::to_string(index); }
std::string version_key(size_t index) { return "version " + std::to_string(index); }

Tensor empty_with(const c10::VariableVersion& counter) {
  const Tensor empty = unfilled_strided({0}, {1}, at::kByte);
  empty.unsafeGetTensorImpl()->set_version_counter(counter);
  return empty;
}

}  // namespace

void save_versioned(torch::autograd::AutogradContext& ctx, torch::autograd::variable_list tensors) {
  const bool hooked = !at::SavedTensorDefaultHooks::get_tls_state().stack.empty();
  for (size_t i = 0; hooked && i < tensors.size(); ++i) {
    if (!tensors[i].defined() || tensors[i].is_inference()) continue;
    const c10::VariableVersion& counter = tensors[i].unsafeGetTensorImpl()->version_counter();
    ctx.saved_data[counter_key(i)] = empty_with(counter);
    ctx.saved_data[version_key(i)] = empty_with(c10::VariableVersion(counter.current_version()));
  }
  ctx.save_for_backward(std::move(tensors));
}

void check_versions(const torch::autograd::AutogradContext& ctx, at::TensorList unpacked,
                    const char* op) {
  for (size_t i = 0; i < unpacked.size(); ++i) {
    if (!unpacked[i].defined() || unpacked[i].is_inference() || unpacked[i]._version() == 0)
      continue;
    const auto found = ctx.saved_data.find(version_key(i));
    if (found == ctx.saved_data.end() || !is_in_storage(found->second.toTensor())) continue;
    const int64_t saved = found->second.toTensor()._version();
    const bool is_written = ctx.saved_data.at(counter_key(i)).toTensor()._version() != saved;
    // A checkpoint's second run repeats the write on a new tensor, whose version shows it too.
    TORCH_CHECK(!is_written || unpacked[i]._version() <= saved, op,
                ": one of the variables needed for gradient computation has been modified by an "
                "inplace operation: a tensor of shape ",
                unpacked[i].sym_sizes(), " is at version ", unpacked[i]._version(),
                "; expected version ", saved, ". Write `z = z + f(z)` in place of `z += f(z)`");
  }
}

}  // namespace torchops
