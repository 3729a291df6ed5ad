// The maths library for AVX2 and AVX-512 registers: Sleef, which PyTorch has loaded already.
#pragma once

#include "cpu/portable.h"

// A symbol is the function's name, the type and number of its lanes, and its error in tenths of an
// ulp.
#ifdef CPU_CAPABILITY_AVX512
#define TORCHOPS_FLOATS "f16"
#define TORCHOPS_DOUBLES "d8"
#else
#define TORCHOPS_FLOATS "f8"
#define TORCHOPS_DOUBLES "d4"
#endif

// Each function, with the end of its symbol.
// clang-format off
#define TORCHOPS_SLEEF(unary, binary)                                                             \
  unary(exp, "_u10") unary(exp2, "_u10") unary(expm1, "_u10") unary(log, "_u10")                  \
  unary(log2, "_u10") unary(log10, "_u10") unary(log1p, "_u10") unary(sin, "_u10")                \
  unary(cos, "_u10") unary(tan, "_u10") unary(asin, "_u10") unary(acos, "_u10")                   \
  unary(atan, "_u10") unary(sinh, "_u10") unary(cosh, "_u10") unary(tanh, "_u10")                 \
  unary(asinh, "_u10") unary(acosh, "_u10") unary(atanh, "_u10") unary(erf, "_u10")               \
  unary(erfc, "_u15") unary(lgamma, "_u10")                                                       \
  binary(pow, "_u10") binary(atan2, "_u10") binary(hypot, "_u05") binary(fmod, "")
// clang-format on

namespace torchops::cpu {

using Floats = Register<float>;
using Doubles = Register<double>;

namespace sleef {

#define TORCHOPS_DECLARE(Value, name, symbol, ...)                                    \
  __attribute__((const, visibility("default"))) Value name(__VA_ARGS__) noexcept asm( \
      "Sleef_" #name symbol);
#define TORCHOPS_UNARY(name, end)                             \
  TORCHOPS_DECLARE(Floats, name, TORCHOPS_FLOATS end, Floats) \
  TORCHOPS_DECLARE(Doubles, name, TORCHOPS_DOUBLES end, Doubles)
#define TORCHOPS_BINARY(name, end)                                    \
  TORCHOPS_DECLARE(Floats, name, TORCHOPS_FLOATS end, Floats, Floats) \
  TORCHOPS_DECLARE(Doubles, name, TORCHOPS_DOUBLES end, Doubles, Doubles)
TORCHOPS_SLEEF(TORCHOPS_UNARY, TORCHOPS_BINARY)
#undef TORCHOPS_DECLARE
#undef TORCHOPS_UNARY
#undef TORCHOPS_BINARY
#undef TORCHOPS_FLOATS
#undef TORCHOPS_DOUBLES

}  // namespace sleef
}  // namespace torchops::cpu
