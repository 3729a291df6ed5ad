#include "ops/formula/formula.h"

#include "runtime/launch.h"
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

at::ScalarType checked_dtype(const char* op, const Tensor& example) {
  const at::ScalarType dtype = example.scalar_type();
  TORCH_CHECK(std::count(kScalarTypes.begin(), kScalarTypes.end(), dtype), op, ": no loop reads ",
              dtype);
  return dtype;
}

// `inputs` and `outputs` are examples of their dtypes and device. Each other list has a member of
// Input, Output or Write.
Tensor make_handle(std::string_view name, int64_t arguments, at::TensorList inputs,
                   std::vector<std::string> names, at::IntArrayRef sources, at::TensorList outputs,
                   at::IntArrayRef shaped_by, at::IntArrayRef reaches, at::IntArrayRef made_from,
                   at::IntArrayRef written, at::IntArrayRef read_later, Set saved_inputs,
                   Set saved_outputs, Set nonlinear, bool in_float64, bool contiguous,
                   int64_t params) {
  const char* op = "torchops._formula";
  const auto check_lists = [&](std::initializer_list<size_t> sizes, size_t fewest, size_t most) {
    TORCH_CHECK(
        std::min(sizes) == std::max(sizes) && std::min(sizes) >= fewest && std::max(sizes) <= most,
        op, ": lists of lengths ", c10::ArrayRef(sizes), " must agree, and have ", fewest, " to ",
        most, " items");
  };
  check_lists({inputs.size(), names.size(), sources.size()}, 1, kMaxInputs);
  check_lists({written.size(), read_later.size()}, 0, inputs.size());
  check_lists({outputs.size(), shaped_by.size(), reaches.size(), made_from.size()},
              std::max<size_t>(written.size(), 1), written.size() + kMaxResults);
  const auto check_below = [&](std::initializer_list<at::IntArrayRef> lists, int64_t end) {
    for (const at::IntArrayRef list : lists) {
      for (const int64_t each : list) {
        TORCH_CHECK(each >= 0 && each < end, op, ": ", each, " must be from 0 to ", end - 1);
      }
    }
  };
  check_below({params}, kMaxParams + 1);
  check_below({arguments}, kMaxInputs + 1);
  check_below({sources}, arguments);
  check_below({written}, inputs.size());
  check_below({shaped_by, reaches, read_later, saved_inputs, nonlinear}, only(inputs.size()));
  check_below({made_from, saved_outputs}, only(outputs.size()));

  auto formula = std::make_unique<Formula>();
  formula->name = name;
  formula->device = inputs[0].device();
  formula->arguments = arguments;
  for (size_t i = 0; i < inputs.size(); ++i) {
    formula->inputs.push_back({names[i], checked_dtype(op, inputs[i]), size_t(sources[i])});
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    formula->outputs.push_back(
        {checked_dtype(op, outputs[i]), shaped_by[i], reaches[i], made_from[i]});
  }
  for (size_t i = 0; i < written.size(); ++i) {
    formula->writes.push_back({size_t(written[i]), read_later[i]});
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

Set Formula::arguments_of(Set of_inputs) const {
  Set found = 0;
  for (size_t i = 0; i < inputs.size(); ++i) found |= Set{has(of_inputs, i)} << inputs[i].argument;
  return found;
}

Set Formula::inputs_of(Set of_arguments) const {
  Set found = 0;
  for (size_t i = 0; i < inputs.size(); ++i)
    found |= Set{has(of_arguments, inputs[i].argument)} << i;
  return found;
}

Views Formula::views(c10::ArrayRef<at::DimVector> shapes, at::IntArrayRef words) const {
  TORCH_CHECK(shapes.size() == arguments, name, ": expected ", arguments, " tensors, but got ",
              shapes.size());
  const bool is_described = !words.empty();
  Views views;
  for (const Input& input : inputs) {
    const at::IntArrayRef shape = shapes[input.argument];
    is_described ? views.emplace_back(name.c_str(), words, shape) : views.emplace_back(shape);
  }
  return views;
}

at::DimVector Formula::broadcast(const Views& views, Set members) const {
  at::DimVector result;
  for (size_t i = 0; i < views.size(); ++i) {
    if (!has(members, i)) continue;
    const at::IntArrayRef shape = views[i].shape();
    if (shape.size() > result.size())
      result.insert(result.begin(), shape.size() - result.size(), 1);
    int64_t* last = result.end() - shape.size();
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (last[axis] == 1) last[axis] = shape[axis];
      TORCH_CHECK(shape[axis] == 1 || shape[axis] == last[axis], name,
                  ": the tensor arguments must broadcast together, but ", inputs[i].name,
                  " of shape ", shape, " meets earlier ones of shape ",
                  broadcast(views, members & (only(i) - 1)));
    }
  }
  return result;
}

bool can_fuse_formula(at::TensorList arguments) {
  return !torch_private::under_fake_mode() && can_fuse(arguments);
}

Effects Formula::effects(const Tensor& handle, Request request) {
  return effects_.get({request.outputs, request.wanted}, [&] {
    const std::vector<int64_t> sets =
        call_python("torchops::_formula_effects", handle, request.outputs, request.wanted)
            .toIntVector();
    return Effects{sets.at(0), sets.at(1)};
  });
}

const void* Formula::kernel(const Tensor& handle, Request request, Set broadcast, Set pairs,
                            KernelKind kind, const RowShape& rows, DType dtype) {
  return kernels_.get(
      {{request.outputs, request.wanted, broadcast, pairs, int64_t(kind)}, rows}, [&] {
        return reinterpret_cast<const void*>(
            call_python("torchops::_formula_kernel", handle, request.outputs, request.wanted,
                        broadcast, pairs, int64_t(kind), int64_t(dtype), rows.arguments())
                .toInt());
      });
}

TORCH_LIBRARY_FRAGMENT(torchops, m) {
  m.def(
      "_formula(str name, int arguments, Tensor[] inputs, str[] names, int[] sources,"
      " Tensor[] outputs, int[] shaped_by, int[] reaches, int[] made_from, int[] written,"
      " int[] read_later, int saved_inputs, int saved_outputs, int nonlinear, bool in_float64,"
      " bool contiguous, int params) -> Tensor",
      TORCH_FN(make_handle));
}

TORCH_LIBRARY_FRAGMENT(torchops_constants, m) {
  m.def("max_inputs", [] { return int64_t{kMaxInputs}; });
  m.def("max_results", [] { return int64_t{kMaxResults}; });
}

}  // namespace torchops
