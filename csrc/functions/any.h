// Any function of the catalogue, chosen as a program runs on a CPU. It has the interface of Fixed.
#pragma once

#include <array>
#include <type_traits>
#include <utility>

#include "functions/fixed.h"

namespace torchops {

// Each formula is compiled once, and called for each vector. A table of small functions compiles
// sooner than one function that holds them all.
template <class Indices = std::make_integer_sequence<int, kFunctions>>
struct FunctionTable;
template <int... kIndex>
struct FunctionTable<std::integer_sequence<int, kIndex...>> {
  static constexpr bool kMayHaveMask = true, kMayBeSmooth = true, kNeedsRegisters = false;
  static constexpr int kParams = kMaxFunctionParams;

  template <class V, class P>
  static TORCHOPS_INLINE Evaluated<V> value(int function, const V& x, const P& a, const P& b) {
    static constexpr std::array table{value_of<kIndex, V, P>...};
    const Returned<V> result = table[function](copy(x), copy(a), copy(b));
    return {copy(result.value), V::from_bits(result.passes)};
  }
  template <class V, class P>
  static TORCHOPS_INLINE Gradients<V, P> gradients(int function, const V& grad, const V& x,
                                                   const P& a, const P& b) {
    static constexpr std::array table{gradients_of<kIndex, V, P>...};
    const Gradients<V, P> result = table[function](copy(grad), copy(x), copy(a), copy(b));
    if constexpr (std::is_same_v<P, V>) {
      return {copy(result.x), copy(result.first), copy(result.second)};
    } else {
      return {copy(result.x)};
    }
  }

 private:
  template <class V>
  struct Returned {
    V value;
    unsigned long long passes;
  };

  // A call sees only copies, or the loop's whole frame would live in memory.
  template <class T>
  static TORCHOPS_INLINE T copy(const T& from) {
    return from;
  }

  // A function with no parameters needs only one copy for both kinds of them.
  template <int i, class V, class P>
  static constexpr bool kIsRepeat =
      kParamCount<typename Entry<i>::type> == 0 && std::is_same_v<P, V>;

  template <int i, class V, class P>
  static TORCHOPS_OUTLINE Returned<V> value_of(const V& x, const P& a, const P& b) {
    if constexpr (kIsRepeat<i, V, P>) {
      return value_of<i, V, typename V::Scalar>(x, 0, 0);
    } else {
      using F = Fixed<typename Entry<i>::type>;
      const Evaluated<V> result = F::value(i, x, a, b);
      return {copy(result.value),
              F::kMayHaveMask ? V::template to_bits<unsigned long long>(result.passes) : 0};
    }
  }
  template <int i, class V, class P>
  static TORCHOPS_OUTLINE Gradients<V, P> gradients_of(const V& grad, const V& x, const P& a,
                                                       const P& b) {
    if constexpr (kIsRepeat<i, V, P>) {
      return {gradients_of<i, V, typename V::Scalar>(grad, x, 0, 0).x, V(0), V(0)};
    } else {
      return Fixed<typename Entry<i>::type>::gradients(i, grad, x, a, b);
    }
  }
};

using AnyFunction = FunctionTable<>;

}  // namespace torchops
