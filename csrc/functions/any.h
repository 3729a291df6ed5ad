// A function as a program sees it: one that is fixed when the program is compiled, or any of the
// catalogue, chosen as it runs. Both have value() and gradients(). There P, the type of the
// parameters, is V, or V's Scalar where they are numbers and have no gradients.
#pragma once

#include <array>
#include <type_traits>
#include <utility>

// clang-format off: this is the catalogue's order
#include "functions/piecewise.h"
#include "functions/activations.h"
#include "functions/maths.h"
// clang-format on

namespace torchops {

constexpr int kFunctions = __COUNTER__ - kFirstCount;

template <class V>
struct Evaluated {
  V value;
  typename V::Mask passes;  // of a two-valued function
};

template <class V, class P>
struct Gradients {
  V x;
};
template <class V>
struct Gradients<V, V> {
  V x, first, second;
};

// grad * slope. A slope of zero selects: it does not multiply.
template <Slope kSlope, class V>
TORCHOPS_INLINE V sloped(V grad, V first) {
  if constexpr (kSlope == Slope::kZero) return V(0);
  if constexpr (kSlope == Slope::kOne) return grad;
  if constexpr (kSlope == Slope::kMinusOne) return -grad;
  if constexpr (kSlope == Slope::kFirstParam) return grad * first;
}

template <class F>
struct Fixed {
  static constexpr bool kMayHaveMask = F::form == Derivative::kTwoValued;
  static constexpr bool kMayBeSmooth = F::form == Derivative::kSmooth;
  static constexpr bool kCalls = false;
  static constexpr int kParams = kParamCount<F>;

  template <class V, class P>
  static TORCHOPS_INLINE Evaluated<V> value(int, const V& x, const P& a, const P& b) {
    Evaluated<V> result;
    with_params<V>(a, b, [&](auto... p) TORCHOPS_INLINE_LAMBDA {
      result.value = F::value(x, p...);
      if constexpr (kMayHaveMask) result.passes = F::passes(x, p...);
    });
    return result;
  }

  template <class V, class P>
  static TORCHOPS_INLINE Gradients<V, P> gradients(int, const V& grad, const V& x, const P& a,
                                                   const P& b) {
    Gradients<V, P> result;
    with_params<V>(a, b, [&](auto... p) TORCHOPS_INLINE_LAMBDA {
      if constexpr (kMayBeSmooth) {
        const V derivative = F::derivative(x, p...);
        result.x = F::kHasFlat ? term(grad, derivative) : grad * derivative;
      } else if constexpr (kMayHaveMask) {
        result.x =
            select(F::passes(x, p...), sloped<F::on>(grad, V(a)), sloped<F::off>(grad, V(a)));
      } else {
        result.x = sloped<F::on>(grad, V(a));
      }
      if constexpr (sizeof(result) > sizeof(V)) {
        result.first = result.second = V(0);
        if constexpr (sizeof...(p) > 0) result.first = term(grad, F::by_first(x, p...));
        if constexpr (sizeof...(p) > 1) result.second = term(grad, F::by_second(x, p...));
      }
    });
    return result;
  }

  template <class V, class P>
  static TORCHOPS_INLINE V derivative_from_output(const V& y, const P& a, const P& b) {
    V result;
    with_params<V>(a, b, [&](auto... p) TORCHOPS_INLINE_LAMBDA {
      result = F::derivative_from_output(y, p...);
    });
    return result;
  }

 private:
  template <class V, class P, class Body>
  static TORCHOPS_INLINE void with_params(const P& a, const P& b, const Body& body) {
    if constexpr (kParams == 0) body();
    if constexpr (kParams == 1) body(V(a));
    if constexpr (kParams == 2) body(V(a), V(b));
  }

  // Where an operand has no effect, its gradient is zero, even if the incoming one is NaN.
  template <class V>
  static TORCHOPS_INLINE V term(V grad, V derivative) {
    return select(derivative == V(0), V(0), grad * derivative);
  }
};

// Returns body(Slot<index>), by bisection. Every lane takes the same branch.
template <int kBegin, int kEnd, class Body>
TORCHOPS_INLINE auto choose(int index, const Body& body) {
  if constexpr (kEnd - kBegin == 1) {
    return body(Slot<kBegin>{});
  } else {
    constexpr int kMiddle = (kBegin + kEnd) / 2;
    if (index < kMiddle) return choose<kBegin, kMiddle>(index, body);
    return choose<kMiddle, kEnd>(index, body);
  }
}

// Any function with at least kFewestParams parameters. Each formula is compiled once, and called
// for each vector, however often a loop is unrolled.
struct Calling {
  static constexpr bool kMayHaveMask = true, kMayBeSmooth = true, kCalls = true;
  static constexpr int kParams = kMaxFunctionParams;
};

#ifdef __CUDACC__

// One function holds them all, so that the compiler knows which registers a call leaves alone.
template <int kFewestParams>
struct AnyWith : Calling {
  template <class V, class P>
  static TORCHOPS_OUTLINE Evaluated<V> value(int function, V x, P a, P b) {
    return as_fixed(function, [&](auto fixed) { return fixed.value(0, x, a, b); });
  }
  template <class V, class P>
  static TORCHOPS_OUTLINE Gradients<V, P> gradients(int function, V grad, V x, P a, P b) {
    return as_fixed(function, [&](auto fixed) { return fixed.gradients(0, grad, x, a, b); });
  }

 private:
  template <class Body>
  static TORCHOPS_INLINE auto as_fixed(int function, const Body& body) {
    return choose<0, kFunctions>(function, [&](auto i) {
      using F = typename Entry<decltype(i)::value>::type;
      constexpr bool kIncluded = kParamCount<F> >= kFewestParams;
      if constexpr (!kIncluded) __builtin_unreachable();
      return body(Fixed<std::conditional_t<kIncluded, F, Identity>>{});
    });
  }
};

#else

// A table of small functions compiles sooner than one that holds them all.
template <class Indices = std::make_integer_sequence<int, kFunctions>>
struct Table;
template <int... kIndex>
struct Table<std::integer_sequence<int, kIndex...>> : Calling {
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

  // A call sees only copies, or the loop's whole frame would live in memory. They are made register
  // by register: GCC moves a struct in halves of one, which stalls the load that follows.
  template <class T>
  static TORCHOPS_INLINE T copy(const T& from) {
    if constexpr (std::is_arithmetic_v<T>) {
      return from;
    } else {
      constexpr int kParts = std::extent_v<decltype(from.part)>;
      T to;
      TORCHOPS_UNROLL
      for (int i = 0; i < kParts; ++i) to.part[i] = from.part[i];
      return to;
    }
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

template <int kFewestParams>
struct AnyWith : Table<> {};

#endif

using Any = AnyWith<0>;

}  // namespace torchops
