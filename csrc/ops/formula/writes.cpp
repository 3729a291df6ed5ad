#include "ops/formula/writes.h"

namespace torchops {

void Writes::add(const FormulaCall& call) {
  const Formula& formula = call.formula;
  const char* op = formula.name.c_str();
  std::array<const Formula::Write*, kMaxInputs> write_of{};
  for (size_t i = 0; i < formula.writes.size(); ++i) {
    const size_t input = formula.writes[i].input;
    write_of[input] = &formula.writes[i];
    const Named destination{formula.inputs[input].name.c_str(), call[input]};
    const Formula::Output& value = formula.outputs[formula.results() + i];
    const at::DimVector shape = formula.broadcast(call.views, value.shaped_by);
    const at::IntArrayRef own = call.views[input].shape();
    TORCH_CHECK(own == at::IntArrayRef(shape) && value.dtype == call[input].scalar_type(), op, ": ",
                destination.name, " has shape ", own, ", but what is written to it has shape ",
                shape);
    check_mutable(op, destination);
    if (call[input].numel() == 0) continue;
    check_distinct(
        op, {destination.name, call[input].sizes() == own ? call[input] : call[input].expand(own)});
  }

  for (size_t i = 0; i < call.inputs; ++i) {
    const Tensor& tensor = call[i];
    if (tensor.numel() == 0) continue;
    const at::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
    int64_t last = 0;
    for (size_t axis = 0; axis < sizes.size(); ++axis) last += (sizes[axis] - 1) * strides[axis];
    const auto begin = reinterpret_cast<intptr_t>(tensor.const_data_ptr());
    uses_.push_back({begin, begin + (last + 1) * tensor.element_size(), tensor, &formula, members_,
                     i, write_of[i]});
  }
  ++members_;
}

// In order of address, each use is compared with the earlier ones that reach as far as it.
void Writes::check_overlaps() {
  std::vector<const Use*> sorted, written, read;
  for (const Use& use : uses_) sorted.push_back(&use);
  std::stable_sort(sorted.begin(), sorted.end(),
                   [](const Use* a, const Use* b) { return a->begin < b->begin; });
  for (const Use* use : sorted) {
    const auto reaching = [&](std::vector<const Use*>& earlier) -> auto& {
      const auto has_ended = [&](const Use* each) { return each->end <= use->begin; };
      earlier.erase(std::remove_if(earlier.begin(), earlier.end(), has_ended), earlier.end());
      return earlier;
    };
    for (const Use* earlier : reaching(written)) check_pair(*earlier, *use);
    if (use->write) {
      for (const Use* earlier : reaching(read)) check_pair(*use, *earlier);
    }
    (use->write ? written : read).push_back(use);
  }
}

// A kernel reads all of an element's inputs before it writes any. So the destination may also be
// passed as another argument, if the formula reads that one first too.
void Writes::check_pair(const Use& written, const Use& other) const {
  const bool is_read_first = written.member == other.member && !other.write &&
                             !has(written.write->read_later, other.input);
  if (is_read_first && other.tensor.sizes() == written.tensor.sizes() &&
      is_exact_alias(other.tensor, written.tensor, kNoDim))
    return;
  const auto argument = [](const Use& use) {
    return std::pair(use.member, use.formula->inputs[use.input].argument);
  };
  const char* remedy = other.write ? "Write each in a call of its own"
                       : argument(other) == argument(written)
                           ? "Read it in one call, and write it in another"
                           : "Pass a clone of the first";
  TORCH_CHECK(!may_overlap(region(written.tensor), region(other.tensor)), written.formula->name,
              ": ", name_of(other), " overlaps ", name_of(written), ", which is written. ", remedy);
}

std::string Writes::name_of(const Use& use) const {
  const std::string& name = use.formula->inputs[use.input].name;
  return is_list_ ? c10::str(name, " of member ", use.member) : name;
}

}  // namespace torchops
