// Powers, logarithms and trigonometry. Outside a function's domain, its derivative is what the
// textbook formula gives, as in PyTorch.
#pragma once

#include "functions/activations.h"
#include "math/rough.h"

namespace torchops {

// Returns the first expression where math/rough.h suits V, and otherwise the second.
#define TORCHOPS_RETURN_ROUGH_OR(roughly, finely) \
  if constexpr (rough::kSuits<V>)                 \
    return roughly;                               \
  else                                            \
    return finely

// Past this, 1 is lost beside x in any precision, and x * x is about to overflow float32.
constexpr double kHuge = 0x1p60;

// x * x
struct Square : Smooth {
  static constexpr auto name = "square";
  TORCHOPS_FORMULA V value(V x) { return x * x; }
  TORCHOPS_FORMULA V derivative(V x) { return x + x; }
};
TORCHOPS_REGISTER(Square);

// x^(1/2)
struct Sqrt : Smooth {
  static constexpr auto name = "sqrt";
  TORCHOPS_FORMULA V value(V x) { return library_sqrt(x); }
  TORCHOPS_FORMULA V derivative(V x) { return V(0.5) * rsqrt(x); }
};
TORCHOPS_REGISTER(Sqrt);

// 1 / sqrt(x)
struct Rsqrt : Smooth {
  static constexpr auto name = "rsqrt";
  TORCHOPS_FORMULA V value(V x) { return rsqrt(x); }
  TORCHOPS_FORMULA V derivative(V x) {
    const V r = rsqrt(x);
    return V(-0.5) * r * r * r;
  }
};
TORCHOPS_REGISTER(Rsqrt);

// 1 / x
struct Reciprocal : Smooth {
  static constexpr auto name = "reciprocal";
  TORCHOPS_FORMULA V value(V x) { return V(1) / x; }
  TORCHOPS_FORMULA V derivative(V x) { return -(value(x) * value(x)); }
};
TORCHOPS_REGISTER(Reciprocal);

// x^exponent
struct Pow : Smooth {
  static constexpr auto name = "pow";
  static constexpr bool kNeedsRegisters = true;
  static constexpr Param params[2] = {{"exponent", kRequired}};
  // Common exponents skip the library, lane by lane, so that no result depends on a neighbour's.
  TORCHOPS_FORMULA V value(V x, V p) {
    if (!any(~is_product(p))) return product(x, p);
    TORCHOPS_RETURN_ROUGH_OR(
        rough::or_else(rough::pow(x, p), [&] { return called<V, fine_value<V>>(x, p); }),
        fine_value(x, p));
  }
  TORCHOPS_FORMULA V derivative(V x, V p) {
    if (!any(~((p == V(2)) | (p == V(3))))) return p * product(x, p - V(1));
    TORCHOPS_RETURN_ROUGH_OR(
        rough::or_else(rough::pow_slope(x, p), [&] { return called<V, fine_derivative<V>>(x, p); }),
        fine_derivative(x, p));
  }
  // Inlined, a rare path would take the registers of the common one.
  template <class V, V (*kFormula)(V, V)>
  static TORCHOPS_OUTLINE V called(V x, V p) {
    return kFormula(x, p);
  }
  TORCHOPS_FORMULA auto is_product(V p) { return (p == V(1)) | (p == V(2)) | (p == V(3)); }
  TORCHOPS_FORMULA V product(V x, V p) {
    return x * select(p > V(1), x, V(1)) * select(p > V(2), x, V(1));
  }
  TORCHOPS_FORMULA V fine_value(V x, V p) {
    V result = product(x, p);
    auto known = is_product(p);
    const auto root = (abs(p) == V(0.5)) & (x > V(0));
    if (any(root)) {
      result = select(root, select(p > V(0), library_sqrt(x), rsqrt(x)), result);
      known = known | root;
    }
    return any(~known) ? select(known, result, library_pow(x, p)) : result;
  }
  // Below 1, p - 1 may be rounded, which a large log(x) magnifies. So there x^p is divided by x.
  TORCHOPS_FORMULA V fine_derivative(V x, V p) {
    const auto divide = (V(1) > p) & (abs(x) > V(0)) & (finite(x) == x);
    const V slope = p * fine_value(x, select(divide, p, p - V(1)));
    return select(p == V(0), V(0), any(divide) ? select(divide, slope / x, slope) : slope);
  }
  TORCHOPS_FORMULA V by_first(V x, V p) {
    const V power = value(x, p);
    return select((x == V(0)) & (p >= V(0)), V(0), power * finite_beside(power, library_log(x)));
  }
};
TORCHOPS_REGISTER(Pow);

// e^x
struct Exp : Smooth {
  static constexpr auto name = "exp";
  TORCHOPS_FORMULA V value(V x) { return elementary::exp(x); }
  TORCHOPS_FORMULA V derivative(V x) { return elementary::exp(x); }
};
TORCHOPS_REGISTER(Exp);

// the logarithm to base e
struct Log : Smooth {
  static constexpr auto name = "log";
  TORCHOPS_FORMULA V value(V x) { TORCHOPS_RETURN_ROUGH_OR(rough::log(x), library_log(x)); }
  TORCHOPS_FORMULA V derivative(V x) { return V(1) / x; }
};
TORCHOPS_REGISTER(Log);

// the logarithm to base 2
struct Log2 : Smooth {
  static constexpr auto name = "log2";
  TORCHOPS_FORMULA V value(V x) {
    TORCHOPS_RETURN_ROUGH_OR(rough::log(x, kLog2e), library_log2(x));
  }
  TORCHOPS_FORMULA V derivative(V x) { return V(kLog2e) / x; }
};
TORCHOPS_REGISTER(Log2);

// the integral of 2 / sqrt(pi) * exp(-t^2) from 0 to x
struct Erf : Smooth {
  static constexpr auto name = "erf";
  TORCHOPS_FORMULA V value(V x) { TORCHOPS_RETURN_ROUGH_OR(rough::erf(x), elementary::erf(x)); }
  TORCHOPS_FORMULA V derivative(V x) { return V(1.1283791670955126) * exp2(x * x * V(-kLog2e)); }
};
TORCHOPS_REGISTER(Erf);

// the sine of x radians
struct Sin : Smooth {
  static constexpr auto name = "sin";
  TORCHOPS_FORMULA V value(V x) { return elementary::sin(elementary::small_angle(x)); }
  TORCHOPS_FORMULA V derivative(V x) { return elementary::cos(elementary::small_angle(x)); }
};
TORCHOPS_REGISTER(Sin);

// the cosine of x radians
struct Cos : Smooth {
  static constexpr auto name = "cos";
  TORCHOPS_FORMULA V value(V x) { return Sin::derivative(x); }
  TORCHOPS_FORMULA V derivative(V x) { return -Sin::value(x); }
};
TORCHOPS_REGISTER(Cos);

// sin(x) / cos(x)
struct Tan : Smooth {
  static constexpr auto name = "tan";
  static constexpr bool kNeedsRegisters = true;
  TORCHOPS_FORMULA V value(V x) { TORCHOPS_RETURN_ROUGH_OR(rough::tan(x), library_tan(x)); }
  TORCHOPS_FORMULA V derivative(V x) {
    const V t = value(x);
    return fma(t, t, V(1));
  }
};
TORCHOPS_REGISTER(Tan);

// 1 - x^2, without cancellation near 1.
template <class V>
TORCHOPS_INLINE V one_less_square(V x) {
  return (V(1) - x) * (V(1) + x);
}

// the inverse of sin, in [-pi/2, pi/2]
struct Asin : Smooth {
  static constexpr auto name = "asin";
  TORCHOPS_FORMULA V value(V x) { TORCHOPS_RETURN_ROUGH_OR(rough::asin(x), library_asin(x)); }
  TORCHOPS_FORMULA V derivative(V x) { return rsqrt(one_less_square(x)); }
};
TORCHOPS_REGISTER(Asin);

// the inverse of cos, in [0, pi]
struct Acos : Smooth {
  static constexpr auto name = "acos";
  TORCHOPS_FORMULA V value(V x) { TORCHOPS_RETURN_ROUGH_OR(rough::acos(x), library_acos(x)); }
  TORCHOPS_FORMULA V derivative(V x) { return -Asin::derivative(x); }
};
TORCHOPS_REGISTER(Acos);

// the inverse of tan, in [-pi/2, pi/2]
struct Atan : Smooth {
  static constexpr auto name = "atan";
  TORCHOPS_FORMULA V value(V x) { TORCHOPS_RETURN_ROUGH_OR(rough::atan(x), library_atan(x)); }
  TORCHOPS_FORMULA V derivative(V x) { return reciprocal(fma(x, x, V(1))); }
};
TORCHOPS_REGISTER(Atan);

// Sleef's sinh, cosh, asinh and acosh overflow before their results do, so these are formulas.
// exp(x) overflows before sinh and cosh too, so they are built from exp(x / 2).
template <class V>
TORCHOPS_INLINE V half_size(V x) {
  return at_most(V(0.5) * abs(x), V(V::kDouble ? 700 : 80));
}

// (exp(x) + exp(-x)) / 2
struct Cosh : Smooth {
  static constexpr auto name = "cosh";
  TORCHOPS_FORMULA V value(V x) {
    const V h = elementary::exp(half_size(x)), r = reciprocal(h);
    return fma(V(0.5) * h, h, V(0.5) * r * r);
  }
  // 2 sinh(x / 2) cosh(x / 2)
  TORCHOPS_FORMULA V derivative(V x) {
    const V m = elementary::expm1(half_size(x)), h = m + V(1), r = reciprocal(h);
    return copysign(fma(m, r, m) * (V(0.5) * (h + r)), x);
  }
};
TORCHOPS_REGISTER(Cosh);

// (exp(x) - exp(-x)) / 2
struct Sinh : Smooth {
  static constexpr auto name = "sinh";
  TORCHOPS_FORMULA V value(V x) { return Cosh::derivative(x); }
  TORCHOPS_FORMULA V derivative(V x) { return Cosh::value(x); }
};
TORCHOPS_REGISTER(Sinh);

// log(1 + excess), where `excess` is about 2a for a large a.
template <class V>
TORCHOPS_INLINE V log_of_area(V a, V excess) {
  const auto huge = a > V(kHuge);
  return library_log1p(select(huge, a, excess)) + select(huge, V(kLn2), V(0));
}

// log(x + sqrt(x^2 + 1))
struct Asinh : Smooth {
  static constexpr auto name = "asinh";
  TORCHOPS_FORMULA V value(V x) { TORCHOPS_RETURN_ROUGH_OR(rough::asinh(x), fine_value(x)); }
  TORCHOPS_FORMULA V fine_value(V x) {
    const V a = abs(x), root = library_sqrt(fma(a, a, V(1)));
    return copysign(log_of_area(a, fma(a * a, reciprocal(V(1) + root), a)), x);
  }
  TORCHOPS_FORMULA V derivative(V x) {
    return select(abs(x) > V(kHuge), reciprocal(abs(x)), rsqrt(fma(x, x, V(1))));
  }
};
TORCHOPS_REGISTER(Asinh);

// log(x + sqrt(x^2 - 1))
struct Acosh : Smooth {
  static constexpr auto name = "acosh";
  TORCHOPS_FORMULA V value(V x) { TORCHOPS_RETURN_ROUGH_OR(rough::acosh(x), fine_value(x)); }
  TORCHOPS_FORMULA V fine_value(V x) {
    const V t = x - V(1);
    // Below 1 the root is of a negative number, even where x^2 - 1 is not.
    return log_of_area(x, t + library_sqrt(t * (abs(x) + V(1))));
  }
  TORCHOPS_FORMULA V derivative(V x) {
    return select(abs(x) > V(kHuge), reciprocal(abs(x)), rsqrt(V(0) - one_less_square(x)));
  }
};
TORCHOPS_REGISTER(Acosh);

// log((1 + x) / (1 - x)) / 2
struct Atanh : Smooth {
  static constexpr auto name = "atanh";
  TORCHOPS_FORMULA V value(V x) { TORCHOPS_RETURN_ROUGH_OR(rough::atanh(x), library_atanh(x)); }
  TORCHOPS_FORMULA V derivative(V x) { return reciprocal(one_less_square(x)); }
};
TORCHOPS_REGISTER(Atanh);

#undef TORCHOPS_RETURN_ROUGH_OR

}  // namespace torchops
