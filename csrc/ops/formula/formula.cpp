#include "ops/formula/formula.h"

#include "runtime/registration.h"
#include "runtime/torch_private.h"

namespace torchops {
namespace {

// The handles that are alive, by serial. Never destroyed, as a handle may outlast the statics.
struct Handles {
  std::mutex mutex;
  std::map<int64_t, torch_private::WeakTensor> alive;
  int64_t made = 0;
}& handles = *new Handles;

void destroy(void* pointer) {
  const std::unique_ptr<Formula> formula(static_cast<Formula*>(pointer));
  const std::lock_guard lock(handles.mutex);
  handles.alive.erase(formula->serial);
}

Tensor make_handle(std::string_view name, at::TensorList inputs, at::TensorList outputs,
                   at::IntArrayRef shaped_by, at::IntArrayRef reaches, at::IntArrayRef made_from,
                   Set saved_inputs, Set saved_outputs, Set nonlinear, bool in_float64,
                   bool contiguous, int64_t params) {
  const char* op = "torchops._formula";
  TORCH_CHECK(!inputs.empty() && inputs.size() <= kMaxInputs && !outputs.empty() &&
                  outputs.size() <= kMaxOutputs && shaped_by.size() == outputs.size() &&
                  reaches.size() == outputs.size() && made_from.size() == outputs.size() &&
                  params >= 0 && params <= kMaxParams,
              op, ": ", inputs.size(), " inputs, ", outputs.size(), " outputs and ", params,
              " numbers are out of range, or not described");
  const auto check_sets = [&](std::initializer_list<at::IntArrayRef> lists, size_t members) {
    for (const at::IntArrayRef sets : lists) {
      for (const Set set : sets) {
        TORCH_CHECK(set >= 0 && set < only(members), op, ": ", set, " is not a set of ", members,
                    " members");
      }
    }
  };
  check_sets({shaped_by, reaches, saved_inputs, nonlinear}, inputs.size());
  check_sets({made_from, saved_outputs}, outputs.size());
  TORCH_CHECK(!saved_outputs || 2 * (inputs.size() + outputs.size()) <= kMaxSlots, op,
              ": there are no slots left for saved outputs");
  auto formula = std::make_unique<Formula>();
  formula->name = name;
  formula->device = inputs[0].device();
  for (const Tensor& input : inputs) {
    check_float(op, "an input", input.scalar_type());
    formula->inputs.push_back(input.scalar_type());
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    check_float(op, "an output", outputs[i].scalar_type());
    formula->outputs.push_back({outputs[i].scalar_type(), shaped_by[i], reaches[i], made_from[i]});
  }
  formula->saved_inputs = saved_inputs;
  formula->saved_outputs = saved_outputs;
  formula->nonlinear = nonlinear;
  formula->in_float64 = in_float64;
  formula->contiguous = contiguous;
  formula->params = params;

  c10::Storage storage({}, 0, c10::DataPtr(nullptr, formula.release(), destroy, c10::kCPU));
  const Tensor handle = torch_private::owner_of(std::move(storage));
  const std::lock_guard lock(handles.mutex);
  handles.alive.emplace(Formula::of(handle).serial = handles.made++, handle.getIntrusivePtr());
  return handle;
}

}  // namespace

Formula& Formula::of(const Tensor& handle) {
  Formula* formula =
      handle.has_storage() ? handle.storage().data_ptr().cast_context<Formula>(destroy) : nullptr;
  TORCH_CHECK(formula, "torchops._elementwise: the first argument is not a formula");
  return *formula;
}

Tensor Formula::handle_of(int64_t serial) {
  std::unique_lock lock(handles.mutex);
  const auto found = handles.alive.find(serial);
  TORCH_CHECK(found != handles.alive.end(), "torchops: there is no formula number ", serial);
  const auto weak = found->second;
  lock.unlock();  // a new reference may need the GIL
  return Tensor(weak.lock());
}

at::DimVector Formula::broadcast(c10::ArrayRef<at::DimVector> shapes, Set members) const {
  at::DimVector result;
  for (size_t i = 0; i < shapes.size(); ++i) {
    if (!has(members, i)) continue;
    const at::IntArrayRef shape = shapes[i];
    if (shape.size() > result.size())
      result.insert(result.begin(), shape.size() - result.size(), 1);
    int64_t* last = result.end() - shape.size();
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (last[axis] == 1) last[axis] = shape[axis];
      TORCH_CHECK(shape[axis] == 1 || shape[axis] == last[axis], name,
                  ": the tensor arguments must broadcast together, but one of shape ", shape,
                  " meets earlier ones of shape ", broadcast(shapes, members & (only(i) - 1)));
    }
  }
  return result;
}

Effects Formula::effects(const Tensor& handle, Request request) {
  return effects_.get({request.outputs, request.wanted}, [&] {
    const std::vector<int64_t> sets =
        call_python("torchops::_formula_effects", handle, request.outputs, request.wanted)
            .toIntVector();
    return Effects{sets.at(0), sets.at(1)};
  });
}

const void* Formula::kernel(const Tensor& handle, Request request, Set broadcast, KernelKind kind,
                            DType dtype) {
  return kernels_.get({request.outputs, request.wanted, broadcast, int64_t(kind)}, [&] {
    return reinterpret_cast<const void*>(call_python("torchops::_formula_kernel", handle,
                                                     request.outputs, request.wanted, broadcast,
                                                     int64_t(kind), int64_t(dtype))
                                             .toInt());
  });
}

TORCH_LIBRARY_FRAGMENT(torchops, m) {
  m.def(
      "_formula(str name, Tensor[] inputs, Tensor[] outputs, int[] shaped_by, int[] reaches,"
      " int[] made_from, int held, int saved, int nonlinear, bool in_float64, bool contiguous,"
      " int params) -> Tensor",
      TORCH_FN(make_handle));
}

TORCH_LIBRARY_FRAGMENT(torchops_constants, m) {
  m.def("max_inputs", [] { return int64_t{kMaxInputs}; });
  m.def("max_outputs", [] { return int64_t{kMaxOutputs}; });
}

}  // namespace torchops
