#include "ops/saved.h"

#include <ATen/SavedTensorHooks.h>

#include "ops/allocation.h"

namespace torchops {
namespace {

std::string stamp_key(size_t index) { return "version of " + std::to_string(index); }

// A 0-d tensor that holds the version of `tensor`, and shares its version counter but not its
// memory. Compiled autograd would compile again for each new value of a plain number.
Tensor stamp_of(const Tensor& tensor) {
  const Tensor stamp = unfilled_strided({}, {}, at::kLong);
  *stamp.mutable_data_ptr<int64_t>() = tensor._version();
  stamp.unsafeGetTensorImpl()->set_version_counter(tensor.unsafeGetTensorImpl()->version_counter());
  return stamp;
}

}  // namespace

void save_versioned(torch::autograd::AutogradContext& ctx, torch::autograd::variable_list tensors) {
  const bool hooked = !at::SavedTensorDefaultHooks::get_tls_state().stack.empty();
  for (size_t i = 0; hooked && i < tensors.size(); ++i) {
    if (!tensors[i].defined() || tensors[i].is_inference()) continue;
    ctx.saved_data[stamp_key(i)] = stamp_of(tensors[i]);
  }
  ctx.save_for_backward(std::move(tensors));
}

void check_versions(const torch::autograd::AutogradContext& ctx, at::TensorList unpacked,
                    const char* op) {
  for (size_t i = 0; i < unpacked.size(); ++i) {
    if (!unpacked[i].defined() || unpacked[i].is_inference() || unpacked[i]._version() == 0)
      continue;
    const auto found = ctx.saved_data.find(stamp_key(i));
    if (found == ctx.saved_data.end() || !is_in_storage(found->second.toTensor())) continue;
    const Tensor& stamp = found->second.toTensor();
    const int64_t saved = *stamp.const_data_ptr<int64_t>();
    // A checkpoint's second run repeats the write on a new tensor, whose version shows it too.
    TORCH_CHECK(stamp._version() == saved || unpacked[i]._version() <= saved, op,
                ": one of the variables needed for gradient computation has been modified by an "
                "inplace operation: a tensor of shape ",
                unpacked[i].sym_sizes(), " is at version ", unpacked[i]._version(),
                "; expected version ", saved, ". Write `z = z + f(z)` in place of `z += f(z)`");
  }
}

}  // namespace torchops
