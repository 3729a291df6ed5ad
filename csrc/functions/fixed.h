// A function of the catalogue as a program sees it: value() and gradients(). There P, the type of
// the parameters, is V, or V's Scalar where they are numbers and have no gradients. functions/any.h
// has the same interface for a function that is chosen as the program runs.
#pragma once

// clang-format off: this is the catalogue's order
#include "functions/piecewise.h"
#include "functions/activations.h"
#include "functions/maths.h"
// clang-format on

namespace torchops {

#ifndef __CUDACC_RTC__
constexpr int kFunctions = __COUNTER__ - kFirstCount;
#endif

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
  static constexpr bool kNeedsRegisters = F::kNeedsRegisters;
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

}  // namespace torchops
