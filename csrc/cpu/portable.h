// The Unit of Lanes on the compiler's own vectors, for any processor. cpu/x86.h replaces the parts
// for which AVX2 and AVX-512 have better instructions.
#pragma once

#include <type_traits>

#include "cpu/dtypes.h"
#include "cpu/exp2.h"

namespace torchops::cpu {

#if defined(CPU_CAPABILITY_AVX512)
constexpr int kRegisterBytes = 64;
#elif defined(CPU_CAPABILITY_AVX2)
constexpr int kRegisterBytes = 32;
#else
constexpr int kRegisterBytes = 16;
#endif

template <class T, int kCount>
struct VectorOf {
  typedef T type __attribute__((vector_size(kCount * sizeof(T))));
};
template <class T>
using Register = typename VectorOf<T, kRegisterBytes / sizeof(T)>::type;

// Throws, as PyTorch does on a CPU. It is in the library, so that a kernel needs no <stdexcept>.
extern "C" [[noreturn]] __attribute__((visibility("default"))) void torchops_divide_by_zero();

template <class T>
struct Portable {
  using Scalar = T;
  using Int = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
  using Value = Register<T>;
  using Bits = Register<Int>;
  using Mask = Bits;  // each lane is all ones or all zeros
  static constexpr int kWidth = kRegisterBytes / sizeof(T);
  static constexpr bool kLimitPassesNan = false;
#ifdef __aarch64__
  static constexpr bool kFusesMultiplyAdd = true;
#else
  static constexpr bool kFusesMultiplyAdd = false;
#endif

  // Subtracting zero keeps the sign of a -0.0.
  static Value broadcast(T scalar) { return scalar - Value{}; }

  template <class Result = Value, class Lane>
  static Result from_lanes(const Lane& lane) {
    Result result{};
    TORCHOPS_UNROLL
    for (int i = 0; i < kWidth; ++i) result[i] = lane(i);
    return result;
  }

  static Value turn(Value x) {
    const Value signs = from_lanes([](int i) { return i % 2 ? T(1) : T(-1); });
    return from_lanes([&](int i) { return x[i ^ 1]; }) * signs;
  }

  static Mask greater(Value a, Value b) { return Mask(a > b); }
  static Mask greater_or_equal(Value a, Value b) { return Mask(a >= b); }
  static Mask equal(Value a, Value b) { return Mask(a == b); }
  static Mask greater_or_nan(Value a, Value b) { return ~Mask(a <= b); }
  // Beside a zero this folds to one instruction, where a blend would take two.
  static Value select(Mask mask, Value yes, Value no) {
    return Value((mask & Bits(yes)) | (~mask & Bits(no)));
  }
  static Mask from_bits(unsigned bits, int first) {
    const Bits own = from_lanes<Bits>([&](int i) { return static_cast<Int>(1u << (first + i)); });
    return Mask((own & static_cast<Int>(bits)) == own);
  }
  static unsigned to_bits(Mask mask) {
    mask &= from_lanes<Bits>([](int i) { return 1 << i; });
    unsigned bits = 0;
    TORCHOPS_UNROLL
    for (int i = 0; i < kWidth; ++i) bits |= mask[i];
    return bits;
  }

  // For math/integers.h. `Of` is a vector of any type, with as many lanes as a Value.
  template <class Lane>
  using Of = typename VectorOf<Lane, kWidth>::type;
  template <class To, class From>
  static Of<To> convert(From from) {
    return __builtin_convertvector(from, Of<To>);
  }
  template <class Comparison>
  static Mask mask_of(Comparison comparison) {
    return convert<Int>(comparison);
  }
  template <class Lane>
  static Of<Lane> select_integer(Mask mask, Of<Lane> yes, Of<Lane> no) {
    return (convert<Lane>(mask) & yes) | (~convert<Lane>(mask) & no);
  }
  [[noreturn]] static void divide_by_zero() { torchops_divide_by_zero(); }

  // The C library's function of this name, for a float or a double.
#define TORCHOPS_LIBM(name, ...)                     \
  (sizeof(T) == 4 ? __builtin_##name##f(__VA_ARGS__) \
                  : static_cast<T>(__builtin_##name(__VA_ARGS__)))
#define TORCHOPS_UNARY(name)                                             \
  static Value library_##name(Value x) {                                 \
    return from_lanes([&](int i) { return TORCHOPS_LIBM(name, x[i]); }); \
  }
#define TORCHOPS_BINARY(name)                                                  \
  static Value library_##name(Value a, Value b) {                              \
    return from_lanes([&](int i) { return TORCHOPS_LIBM(name, a[i], b[i]); }); \
  }
  TORCHOPS_LIBRARY(TORCHOPS_UNARY, TORCHOPS_BINARY)

  static Value nearest(Value x) {
    return from_lanes([&](int i) { return TORCHOPS_LIBM(nearbyint, x[i]); });
  }
  static Value fma(Value a, Value b, Value c) {
    if constexpr (!kFusesMultiplyAdd) return a * b + c;
    return from_lanes([&](int i) { return TORCHOPS_LIBM(fma, a[i], b[i], c[i]); });
  }
#undef TORCHOPS_LIBM
#undef TORCHOPS_UNARY
#undef TORCHOPS_BINARY

  static Value fnma(Value a, Value b, Value c) { return fma(-a, b, c); }
  static Bits sign_bits() { return Bits(broadcast(-0.0)); }
  static Value abs(Value x) { return Value(Bits(x) & ~sign_bits()); }
  static Value copysign(Value size, Value sign) { return select(sign_bits(), sign, size); }
  static Value reciprocal(Value x) { return T(1) / x; }
  static Value rsqrt(Value x) { return reciprocal(library_sqrt(x)); }
  static Value at_most(Value x, Value limit) { return select(greater(x, limit), limit, x); }
  static Value at_least(Value x, Value limit) { return select(greater(limit, x), limit, x); }

  static Value low_bits_to_exponent(Value x) { return Value(Register<uint32_t>(x) << 23); }
  static Value negated_if_odd(Value x, Value bits) {
    return Value(Register<uint32_t>(x) ^ Register<uint32_t>(bits) << 31);
  }
  // In two halves, each of which is a normal number.
  static Value scaled(Value x, Value n) {
    constexpr T kBiased = kShifter + 127;
    const Value half = n * T(0.5) + kBiased;
    return x * low_bits_to_exponent(half) * low_bits_to_exponent(n - (half - kBiased) + kBiased);
  }
  template <bool kCoarse>
  static Value exp2(Value x) {
    if constexpr (sizeof(T) == 8) {
      return library_exp2(x);
    } else {
      return exp2_by_shifting<Portable, kCoarse>(x);
    }
  }
  template <DType kType>
  static Value rounded(Value x) {
    return from_lanes([&](int i) { return round_as<kType, T>(x[i]); });
  }

  template <class Stored>
  static Value load(const Stored* from) {
    Value value;
    if constexpr (std::is_same_v<Stored, T>) {
      __builtin_memcpy(&value, from, sizeof(value));
    } else {
      value = from_lanes([&](int i) { return static_cast<T>(from[i]); });
    }
    return value;
  }
  // Two registers at once, since they round into one of a 16-bit type. kExact values fit it
  // already.
  template <bool kExact = false, class Stored>
  static void store(Stored* to, Value low, Value high) {
    if constexpr (std::is_same_v<Stored, T>) {
      __builtin_memcpy(to, &low, sizeof(low));
      __builtin_memcpy(to + kWidth, &high, sizeof(high));
    } else {
      T lanes[2 * kWidth];
      store(lanes, low, high);
      for (int i = 0; i < 2 * kWidth; ++i) to[i] = Stored(lanes[i]);
    }
  }
};

}  // namespace torchops::cpu
