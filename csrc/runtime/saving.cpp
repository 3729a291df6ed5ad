// The part of the skeleton that carries tensors and the record from a forward to its backward.
//
// Autograd notices a write to a saved tensor, but not under saved-tensor hooks, as in
// checkpointing. A fused op saves its inputs where the stock ops save only values made from them.
// So `z += f(z)` can be right with stock ops, and would give a wrong gradient here. This file
// therefore checks too.
#include "runtime/allocation.h"
#include "runtime/op.h"
#include "runtime/torch_private.h"

namespace torchops {
namespace {

using torch_private::version;

const std::string kRecordKey = "record";

// Each saved tensor leaves two empty tensors in the node. One shares its version counter, and
// the other stays at the version that it had. A plain number would do for the second, but compiled
// autograd would compile again for each new value.
std::string counter_key(size_t index) { return "counter " + std::to_string(index); }
std::string version_key(size_t index) { return "version " + std::to_string(index); }

Tensor empty_with(const c10::VariableVersion& counter) {
  const Tensor empty = unfilled_strided({0}, {1}, at::kByte);
  torch_private::set_version_counter(empty, counter);
  return empty;
}

void note_versions(SavedData& data, at::TensorList tensors) {
  const bool hooked = torch_private::under_saved_tensor_hooks();
  for (size_t i = 0; hooked && i < tensors.size(); ++i) {
    if (!tensors[i].defined() || tensors[i].is_inference()) continue;
    const c10::VariableVersion& counter = torch_private::version_counter(tensors[i]);
    data[counter_key(i)] = empty_with(counter);
    data[version_key(i)] = empty_with(c10::VariableVersion(counter.current_version()));
  }
}

}  // namespace

void Op::all_fields(Record& record) {
  record(saved_set_, dtypes);
  shapes.resize(dtypes.size());
  for (size_t i = 0; i < dtypes.size(); ++i) {
    if (dtypes[i]) record(shapes[i]);
  }
  fields(record);
}

Tensors Op::save(SavedData& data) {
  Tensors saved;
  dtypes.resize(inputs_.size());
  shapes.resize(inputs_.size());
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const Tensor& tensor = *inputs_[i].tensor;
    if (!tensor.defined()) continue;
    dtypes[i] = tensor.scalar_type();
    if (has(recorded_shapes, i)) shapes[i] = tensor.sizes();
    if (has(saved_set_, i)) saved.push_back(tensor);
  }
  std::move(extras.begin(), extras.end(), std::back_inserter(saved));

  Record record;
  all_fields(record);
  data[kRecordKey] = record.list();
  note_versions(data, saved);
  return saved;
}

void Op::load(const SavedData& data, c10::function_ref<bool(size_t)> is_wanted) {
  Record record(data.at(kRecordKey).toListRef());
  all_fields(record);
  for (size_t i = 0, edge = 0; i < dtypes.size(); ++i) {
    if (dtypes[i] && is_wanted(edge++)) wanted |= only(i);
  }
}

// Refuses a saved tensor that was written to after the forward. One that a hook copied is safe.
void Op::check_versions(const SavedData& data, at::TensorList unpacked) const {
  for (size_t i = 0; i < unpacked.size(); ++i) {
    if (!unpacked[i].defined() || unpacked[i].is_inference() || version(unpacked[i]) == 0) continue;
    const auto found = data.find(version_key(i));
    if (found == data.end() || !is_in_storage(found->second.toTensor())) continue;
    const int64_t saved = version(found->second.toTensor());
    const bool is_written = version(data.at(counter_key(i)).toTensor()) != saved;
    // A checkpoint's second run repeats the write on a new tensor, whose version shows it too.
    TORCH_CHECK(!is_written || version(unpacked[i]) <= saved, name,
                ": one of the variables needed for gradient computation has been modified by an "
                "inplace operation: a tensor of shape ",
                unpacked[i].sym_sizes(), " is at version ", version(unpacked[i]),
                "; expected version ", saved, ". Write `z = z + f(z)` in place of `z += f(z)`");
  }
}

}  // namespace torchops
