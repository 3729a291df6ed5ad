#include "runtime/versions.h"

#include "runtime/allocation.h"
#include "runtime/torch_private.h"

namespace torchops {
namespace {

using torch_private::version;

// Each saved tensor leaves two empty tensors in the context. One shares its version counter, and
// the other stays at the version that it had. A plain number would do for the second, but compiled
// autograd would compile again for each new value.
std::string counter_key(size_t index) { return "counter " + std::to_string(index); }
std::string version_key(size_t index) { return "version " + std::to_string(index); }

Tensor empty_with(const c10::VariableVersion& counter) {
  const Tensor empty = unfilled_strided({0}, {1}, at::kByte);
  torch_private::set_version_counter(empty, counter);
  return empty;
}

}  // namespace

void save_versioned(torch::autograd::AutogradContext& ctx, torch::autograd::variable_list tensors) {
  const bool hooked = torch_private::under_saved_tensor_hooks();
  for (size_t i = 0; hooked && i < tensors.size(); ++i) {
    if (!tensors[i].defined() || tensors[i].is_inference()) continue;
    const c10::VariableVersion& counter = torch_private::version_counter(tensors[i]);
    ctx.saved_data[counter_key(i)] = empty_with(counter);
    ctx.saved_data[version_key(i)] = empty_with(c10::VariableVersion(counter.current_version()));
  }
  ctx.save_for_backward(std::move(tensors));
}

void check_versions(const torch::autograd::AutogradContext& ctx, at::TensorList unpacked,
                    const char* op) {
  for (size_t i = 0; i < unpacked.size(); ++i) {
    if (!unpacked[i].defined() || unpacked[i].is_inference() || version(unpacked[i]) == 0) continue;
    const auto found = ctx.saved_data.find(version_key(i));
    if (found == ctx.saved_data.end() || !is_in_storage(found->second.toTensor())) continue;
    const int64_t saved = version(found->second.toTensor());
    const bool is_written = version(ctx.saved_data.at(counter_key(i)).toTensor()) != saved;
    // A checkpoint's second run repeats the write on a new tensor, whose version shows it too.
    TORCH_CHECK(!is_written || version(unpacked[i]) <= saved, op,
                ": one of the variables needed for gradient computation has been modified by an "
                "inplace operation: a tensor of shape ",
                unpacked[i].sym_sizes(), " is at version ", version(unpacked[i]),
                "; expected version ", saved, ". Write `z = z + f(z)` in place of `z += f(z)`");
  }
}

}  // namespace torchops
