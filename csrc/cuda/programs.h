// The built-in programs of a GPU, by the C++ names under which their kernels are compiled.
#pragma once

#include <cxxabi.h>

#include <cstdlib>
#include <memory>
#include <string>
#include <type_traits>
#include <typeinfo>

#include "plan/call.h"

namespace torchops::cuda {

// Calls visitor(Tag<Program<Fixed<F>, ...>>) for the function and the use that `id` names.
template <template <class, Join, bool> class Program, class Visitor>
void visit_application(const ProgramId& id, const Visitor& visitor) {
  Catalogue::visit(id.function, [&](auto function) {
    using F = Fixed<typename decltype(function)::type>;
    const auto joined = [&](auto has_broadcast) {
      constexpr bool kParamSlots = decltype(has_broadcast)::value;
      if (id.join == Join::kNone) visitor(Tag<Program<F, Join::kNone, kParamSlots>>{});
      if (id.join == Join::kResidual) visitor(Tag<Program<F, Join::kResidual, kParamSlots>>{});
      if (id.join == Join::kGate) visitor(Tag<Program<F, Join::kGate, kParamSlots>>{});
    };
    if (id.join == Join::kAny) return visitor(Tag<Program<F, Join::kAny, true>>{});
    id.has_broadcast ? joined(std::bool_constant<(F::kParams > 0)>{}) : joined(std::false_type{});
  });
}

// Calls visitor(Tag<Program>). A GPU compiles a kernel at its first use, so every function has a
// program of its own for every use.
template <class Visitor>
void visit_program(const ProgramId& id, const Visitor& visitor) {
  if (id.pass == Pass::kSum) return visitor(Tag<Sum>{});
  if (id.pass == Pass::kForward) return visit_application<Forward>(id, visitor);
  if (id.pass == Pass::kBackward) return visit_application<Backward>(id, visitor);
  visit_other_pass(id, visitor);
}

// Such as "torchops::Forward<torchops::Fixed<torchops::Gelu>, (torchops::Join)0, false>".
inline std::string name_of(const std::type_info& program) {
  const std::unique_ptr<char, void (*)(void*)> name(
      abi::__cxa_demangle(program.name(), nullptr, nullptr, nullptr), std::free);
  return name.get();
}

}  // namespace torchops::cuda
