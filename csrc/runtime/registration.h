// How ops are registered with the dispatcher, and how C++ calls helper ops and Python.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include <string>

#include "runtime/path.h"

namespace torchops {

inline std::string name_in(const std::string& schema) { return schema.substr(0, schema.find('(')); }

// A schema's arguments without their marks of being written, such as `(a!)`.
inline std::string without_writes(std::string arguments) {
  for (size_t mark; (mark = arguments.find("!)")) != std::string::npos;)
    arguments.erase(mark - 2, 4);
  return arguments;
}

// Defines an op that chooses its own path. Left to their fallbacks, vmap would loop over the batch
// and functionalize would raise.
template <class Kernel>
void define_composite(torch::Library& library, const std::string& schema, Kernel kernel) {
  using Key = c10::DispatchKey;
  library.def(schema.c_str(), {at::Tag::pt2_compliant_tag});
  for (const Key key : {Key::CompositeImplicitAutograd, Key::FuncTorchBatchedDecomposition,
                        Key::Batched, Key::Functionalize}) {
    library.impl(name_in(schema).c_str(), torch::dispatch(key, Kernel(kernel)));
  }
}

// The names of a public op's forms. An empty one is a form that it does not have.
struct Forms {
  std::string result, in_place = "", out = "";
  // `_check.<check>` checks the arguments and does no more, for the calls that Python takes another
  // way. It reads no memory, so does not see an overlap.
  std::string check = result;
};

// Defines a public op in all its forms. `checked` takes the name for errors and the arguments, the
// first of which is a tensor, and returns the family's Op. That has one result or two.
template <int kResults = 1, class Family, class... Arguments>
void define_op(torch::Library& library, const Forms& forms, const std::string& arguments,
               Family (*checked)(const char*, Arguments...)) {
  const auto public_name = [](const std::string& form) {
    return "torchops." + form.substr(0, form.find('.'));
  };
  const std::string op = public_name(forms.result.empty() ? forms.in_place : forms.result);
  const std::string op_in_place = public_name(forms.in_place);
  define_composite(library,
                   "_check." + forms.check + "(" + without_writes(arguments) +
                       ", *, bool in_place=False, Tensor? into=None) -> ()",
                   [=](Arguments... args, bool in_place, const MaybeTensor& out) {
                     Family call = checked(
                         (in_place && !forms.in_place.empty() ? op_in_place : op).c_str(), args...);
                     if (out) call.check_out(*out);
                   });
  if constexpr (kResults == 2) {
    define_composite(library, forms.result + "(" + arguments + ") -> (Tensor, Tensor)",
                     [=](Arguments... args) {
                       Tensors results = checked(op.c_str(), args...).run();
                       return std::tuple(std::move(results[0]), std::move(results[1]));
                     });
  } else if (!forms.result.empty()) {
    define_composite(
        library, forms.result + "(" + arguments + ") -> Tensor",
        [=](Arguments... args) { return checked(op.c_str(), args...).run().pop_back_val(); });
  }
  if (!forms.in_place.empty()) {
    const std::string rest = arguments.substr(arguments.find(' '));
    define_composite(
        library, forms.in_place + "(Tensor(a!)" + rest + ") -> Tensor(a!)",
        [=](Arguments... args) { return checked(op_in_place.c_str(), args...).run_in_place(); });
  }
  if (!forms.out.empty()) {
    define_composite(
        library,
        forms.out + "(" + arguments + ", *, bool accumulate=False, Tensor(a!) out) -> Tensor(a!)",
        [=](Arguments... args, bool accumulate, const Tensor& out) {
          return checked(op.c_str(), args...).run_out(out, accumulate);
        });
  }
}

// Defines a helper op: one pass of a family, which launches kernels and knows nothing of autograd.
// It checks its own arguments, since a saved-tensor hook or a dispatch mode can hand it anything.
template <auto& kPass>
void define_helper(torch::Library& library, const std::string& schema) {
  using Key = c10::DispatchKey;
  library.def(schema.c_str());
  for (const Key key : {Key::CPU, Key::CUDA, Key::Meta}) {
    library.impl(name_in(schema).c_str(), torch::dispatch(key, TORCH_FN(kPass)));
  }
  library.impl(name_in(schema).c_str(),
               torch::dispatch(Key::Autograd, torch::autograd::autogradNotImplementedFallback()));
}

// Calls a helper op. It goes through the dispatcher only if a mode or a profiler would see it
// there.
template <auto& kPass, class... Arguments>
auto call_helper(const char* name, const Arguments&... arguments) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  if (is_unobserved()) return kPass(arguments...);
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow(name, "")
                             .typed<std::remove_reference_t<decltype(kPass)>>();
  return op.call(arguments...);
}

// Calls an op's Python function directly, so that a mode or a subclass sees only what that calls.
template <class... Arguments>
c10::IValue call_python(const char* name, const Arguments&... arguments) {
  torch::jit::Stack stack{c10::IValue(arguments)...};
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxedForDispatchKey(
      c10::DispatchKey::CompositeImplicitAutograd, stack);
  return stack.empty() ? c10::IValue() : std::move(stack[0]);
}

// To and from a `Tensor?[]`, in which None stands for an undefined tensor.
using MaybeTensors = c10::List<MaybeTensor>;
inline MaybeTensors optionals(at::TensorList tensors) {
  MaybeTensors list;
  list.reserve(tensors.size());
  for (const Tensor& tensor : tensors) list.push_back(optional(tensor));
  return list;
}
inline Tensors tensors_in(const c10::IValue& list) {
  Tensors tensors;
  for (const c10::IValue& each : list.toListRef()) {
    tensors.push_back(each.isNone() ? Tensor() : each.toTensor());
  }
  return tensors;
}
// From the results of a helper op, of which each may be None.
template <class... Results>
Tensors tensors_in(std::tuple<Results...>&& results) {
  Tensors tensors;
  const auto add = [&](MaybeTensor each) { tensors.push_back(std::move(each).value_or(Tensor())); };
  std::apply([&](auto&... each) { (add(std::move(each)), ...); }, results);
  return tensors;
}

}  // namespace torchops
