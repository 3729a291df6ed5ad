// A GPU thread's arithmetic, and its conversions to and from the stored types.
#pragma once

#include "cuda/tuning.h"
#include "math/coefficients.h"
#include "program.h"

namespace torchops::cuda {

constexpr unsigned kWholeWarp = 0xffffffffu;

// Starts memory on its way to the L2 cache, which takes no registers.
TORCHOPS_INLINE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Note [Programmatic dependent launch]
// From Hopper on, a kernel may start while the one before it in the stream drains.
// Ours find their addresses and prefetch, which is safe as all writes go through
// the L2 cache, and wait before they load or store anything.
//
// By default the next kernel starts once all our blocks have ended. It is let in sooner only if it
// is our own, because other libraries have kernels that read before they wait.
TORCHOPS_INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
TORCHOPS_INLINE void await_earlier_kernels(bool ours_follows) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  if (ours_follows) let_next_kernel_start();
}

// The sum of all lanes of all the warp's threads. Each thread gets it.
template <class V>
TORCHOPS_INLINE auto sum_of_warp(const V& values) {
  typename V::Scalar sum = 0;
  TORCHOPS_UNROLL
  for (int i = 0; i < V::kParts; ++i) sum += values.part[i];
  TORCHOPS_UNROLL
  for (int apart = kWarp / 2; apart > 0; apart /= 2) sum += __shfl_xor_sync(kWholeWarp, sum, apart);
  return sum;
}

// Sets bits of a mask whose other bits belong to other threads, from bit `shift` of `word` on.
TORCHOPS_INLINE void set_bits(unsigned* word, int shift, unsigned bits) {
  const unsigned low = bits << shift, high = __funnelshift_l(bits, 0, shift);
  if (low) atomicOr(word, low);
  if (high) atomicOr(word + 1, high);
}

// A 32-bit word holds two 16-bit values, the first in its low half.
template <DType kType>
TORCHOPS_INLINE float widen(unsigned word, int half) {
  if constexpr (kType == DType::kBFloat16) {
    return __uint_as_float(half ? word & 0xffff0000u : word << 16);
  } else {
    float value;
    const auto bits = static_cast<unsigned short>(word >> (16 * half));
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
}

// Rounds to nearest even. Converting in pairs matters: it runs at a fraction of the FMA's rate.
template <DType kType>
TORCHOPS_INLINE unsigned narrow(float first, float second) {
#if __CUDA_ARCH__ >= 800
  unsigned word;
  if constexpr (kType == DType::kBFloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(first), "f"(second));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(first), "f"(second));
  }
  return word;
#else
  const auto one = [](float value) -> unsigned {
    if constexpr (kType == DType::kBFloat16) {
      const unsigned bits = __float_as_uint(value);
      return value != value ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
    } else {
      unsigned short bits;
      asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
      return bits;
    }
  };
  return one(first) | one(second) << 16;
#endif
}

// Takes apart, and puts together, pairs of elements of kType. See Note [Pairs].
template <DType kType, class Int, class V>
TORCHOPS_INLINE void split_pairs(const Integers<Int, V>& pairs, V& even, V& odd) {
  TORCHOPS_UNROLL
  for (int i = 0; i < V::kParts; ++i) {
    const Int pair = pairs.part[i];
    if constexpr (kType == DType::kFloat32) {
      even.part[i] = __uint_as_float(pair), odd.part[i] = __uint_as_float(pair >> 32);
    } else {
      even.part[i] = widen<kType>(pair, 0), odd.part[i] = widen<kType>(pair, 1);
    }
  }
}

template <DType kType, class Int, class V>
TORCHOPS_INLINE void join_pairs(Integers<Int, V>& pairs, const V& even, const V& odd) {
  TORCHOPS_UNROLL
  for (int i = 0; i < V::kParts; ++i) {
    if constexpr (kType == DType::kFloat32) {
      const unsigned long long high = __float_as_uint(odd.part[i]);
      pairs.part[i] = high << 32 | __float_as_uint(even.part[i]);
    } else {
      pairs.part[i] = narrow<kType>(even.part[i], odd.part[i]);
    }
  }
}

// To int8 or uint8. The conversion rounds half to even, and turns a NaN into 0.
TORCHOPS_INLINE unsigned char saturated(DType dtype, float value) {
  const int lowest = dtype == DType::kInt8 ? -128 : 0;
  return min(max(__float2int_rn(value), lowest), lowest + 255);
}

template <class T>
struct Library {
#define TORCHOPS_UNARY(name) \
  static TORCHOPS_INLINE T library_##name(T x) { return ::name(x); }
#define TORCHOPS_BINARY(name) \
  static TORCHOPS_INLINE T library_##name(T a, T b) { return ::name(a, b); }
  TORCHOPS_LIBRARY(TORCHOPS_UNARY, TORCHOPS_BINARY)
#undef TORCHOPS_UNARY
#undef TORCHOPS_BINARY
};

// The Unit of Lanes, for float or double.
template <class T>
struct Thread : Library<T> {
  using Scalar = T;
  using Value = T;
  using Mask = bool;
  static constexpr int kWidth = 1;
  static constexpr bool kFloat = sizeof(T) == 4;
  static constexpr bool kFusesMultiplyAdd = true;
#if __CUDA_ARCH__ >= 800
  static constexpr bool kLimitPassesNan = kFloat;
#else
  static constexpr bool kLimitPassesNan = false;
#endif

  static TORCHOPS_INLINE T broadcast(T x) { return x; }
  static TORCHOPS_INLINE T fma(T a, T b, T c) { return ::fma(a, b, c); }
  static TORCHOPS_INLINE T fnma(T a, T b, T c) { return ::fma(-a, b, c); }
  static TORCHOPS_INLINE T abs(T x) { return ::fabs(x); }
  static TORCHOPS_INLINE T copysign(T size, T sign) { return ::copysign(size, sign); }
  static TORCHOPS_INLINE T negated_if_odd(T x, T bits) {
    return __uint_as_float(__float_as_uint(x) ^ __float_as_uint(bits) << 31);
  }
  static TORCHOPS_INLINE bool is_odd(T bits) { return __float_as_uint(bits) & 1; }
  static TORCHOPS_INLINE T nearest(T x) { return ::rint(x); }
  template <DType kType>
  static TORCHOPS_INLINE T rounded(T x) {
    const float single = static_cast<float>(x);
    if constexpr (kType == DType::kFloat32) {
      return single;
    } else {
      return widen<kType>(narrow<kType>(single, 0), 0);
    }
  }

  // A copy of these for each lane would crowd the registers of every function in their kernel.
  static TORCHOPS_OUTLINE T library_tan(T x) { return ::tan(x); }
  static TORCHOPS_OUTLINE T library_pow(T a, T b) { return ::pow(a, b); }

  // The special function unit is good to 1 ulp here and to 2 ulp for exp2.
  static TORCHOPS_INLINE T reciprocal(T x) {
    if constexpr (kFloat) {
      asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
      return x;
    } else {
      // A third-order step from the unit's 20 bits. It makes a NaN of a zero or an infinity.
      T guess;
      asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(guess) : "d"(x));
      const T error = fnma(x, guess, 1), refined = fma(guess, fma(error, error, error), guess);
      return refined == refined ? refined : guess;
    }
  }
  static TORCHOPS_INLINE T rsqrt(T x) { return ::rsqrt(x); }
  static TORCHOPS_INLINE float rough_sqrt(float x) {
    asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
  static TORCHOPS_INLINE float rough_log2(float x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
  template <bool>
  static TORCHOPS_INLINE T exp2(T x) {
    if constexpr (kFloat) {
      asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
      return x;
    } else {
      // As the library's, but with no branch for the ends of the range, so that lanes overlap. The
      // low bits of `shifted` get the nearest whole number with the exponent's bias.
      constexpr double kBiasedShifter = 0x1.8p52 + 1023;
      x = at_least(x, -1023);
      const T shifted = x + kBiasedShifter;
      const Lanes<Thread, 1, false> fraction(x - (shifted - kBiasedShifter));
      const T power = fma(exp2m1_over_x_double(fraction).part[0], fraction.part[0], 1);
      return power * __hiloint2double(__double2loint(shifted) << 20, 0);
    }
  }

  static TORCHOPS_INLINE T at_most(T x, T limit) {
    if constexpr (kLimitPassesNan) {
      asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
      return x;
    } else {
      return x > limit ? limit : x;
    }
  }
  static TORCHOPS_INLINE T at_least(T x, T limit) {
    if constexpr (kLimitPassesNan) {
      asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
      return x;
    } else {
      return x < limit ? limit : x;
    }
  }

  static TORCHOPS_INLINE bool greater(T a, T b) { return a > b; }
  static TORCHOPS_INLINE bool greater_or_equal(T a, T b) { return a >= b; }
  static TORCHOPS_INLINE bool equal(T a, T b) { return a == b; }
  static TORCHOPS_INLINE bool greater_or_nan(T a, T b) { return !(a <= b); }
  static TORCHOPS_INLINE T select(bool mask, T yes, T no) { return mask ? yes : no; }
  static TORCHOPS_INLINE bool from_bits(unsigned bits, int first) { return bits >> first & 1; }
  static TORCHOPS_INLINE unsigned to_bits(bool mask) { return mask; }

  // For math/integers.h.
  template <class Lane>
  using Of = Lane;
  template <class To, class From>
  static TORCHOPS_INLINE To convert(From from) {
    return static_cast<To>(from);
  }
  static TORCHOPS_INLINE bool mask_of(bool comparison) { return comparison; }
  template <class Lane>
  static TORCHOPS_INLINE Lane select_integer(bool mask, Lane yes, Lane no) {
    return mask ? yes : no;
  }
  // The quotient is then any number, as in PyTorch on a GPU.
  static TORCHOPS_INLINE void divide_by_zero() {}
};

template <class T>
constexpr bool kIsInteger = T(0.5) == 0;

// The type of the arithmetic in a call of dtype kType.
template <DType kType>
using Compute = Choose<kType == DType::kFloat64, double, float>;

// A thread's kLanes values in a call of dtype kType.
template <class Program, DType kType, int kLanes>
using LanesOf =
    Lanes<Thread<Compute<kType>>, kLanes, size_of(kType) == 2 && Program::kApproximates>;

// Elements whose dtype is known only at run time. Fetching is apart from decoding so that a thread
// can issue all its loads before it waits for the first. Only with kIntegers may they be integers.
struct Element {
  unsigned low, high;

  template <bool kIntegers = false>
  static TORCHOPS_INLINE Element fetch(const void* data, DType dtype, Index at) {
    if (kIntegers && is_byte(dtype)) return {static_cast<const unsigned char*>(data)[at], 0};
    if (dtype == DType::kFloat32 || (kIntegers && dtype == DType::kInt32))
      return {static_cast<const unsigned*>(data)[at], 0};
    if (dtype != DType::kFloat64 && !(kIntegers && dtype == DType::kInt64))
      return {static_cast<const unsigned short*>(data)[at], 0};
    const uint2 words = static_cast<const uint2*>(data)[at];
    return {words.x, words.y};
  }

  template <bool kIntegers, class T>
  TORCHOPS_INLINE void decode_to(T& value, DType dtype) const {
    if constexpr (!kIsInteger<T>) {
      value = decode<T, kIntegers>(dtype);
    } else if constexpr (sizeof(T) == 8) {
      value = static_cast<T>(static_cast<unsigned long long>(high) << 32 | low);
    } else {
      value = dtype == DType::kInt8    ? static_cast<signed char>(low)
              : dtype == DType::kInt16 ? static_cast<short>(low)
                                       : static_cast<int>(low);
    }
  }

  template <class T, bool kIntegers = false>
  TORCHOPS_INLINE T decode(DType dtype) const {
    if (kIntegers && dtype >= DType::kInt8) {
      return dtype == DType::kInt8 ? static_cast<signed char>(low) : static_cast<int>(low);
    }
    if (dtype == DType::kFloat64) return static_cast<T>(__hiloint2double(high, low));
    return dtype == DType::kFloat32   ? __uint_as_float(low)
           : dtype == DType::kFloat16 ? widen<DType::kFloat16>(low, 0)
                                      : widen<DType::kBFloat16>(low, 0);
  }

  template <bool kIntegers = false, class T>
  static TORCHOPS_INLINE void store(void* data, DType dtype, Index at, T value) {
    const float single = static_cast<float>(value);
    if constexpr (kIsInteger<T>) {
      if (size_of(dtype) == sizeof(T)) static_cast<T*>(data)[at] = value;
      if (size_of(dtype) == 2) static_cast<short*>(data)[at] = value;
      if (size_of(dtype) == 1) static_cast<char*>(data)[at] = value;
    } else if (kIntegers && is_byte(dtype)) {
      static_cast<unsigned char*>(data)[at] = saturated(dtype, single);
    } else if (dtype == DType::kFloat64) {
      static_cast<double*>(data)[at] = value;
    } else if (dtype == DType::kFloat32) {
      static_cast<float*>(data)[at] = single;
    } else {
      static_cast<unsigned short*>(data)[at] = dtype == DType::kFloat16
                                                   ? narrow<DType::kFloat16>(single, 0)
                                                   : narrow<DType::kBFloat16>(single, 0);
    }
  }
};

// Whether a slot may be of an integer type.
template <class Program, class Slot>
constexpr bool kMayBeInteger = Program::kTakesIntegers || kHoldsIntegers<Program, Slot>;

// Sets each lane of a slot to one element of its operand.
template <class Program, class Slot, class Values>
TORCHOPS_INLINE void set_constant(Slot, Values& values, Element element, DType dtype) {
  typename Values::Scalar value;
  element.decode_to<kMayBeInteger<Program, Slot>>(value, dtype);
  values = value;
}

// The same for all broadcast operands but those in the slots kLater, which has a bit for each. All
// are fetched before any is decoded, so that their latencies overlap.
template <class Program, unsigned kLater = 0, class Args, class Frame>
TORCHOPS_INLINE void load_broadcast(const Args& args, const Index* offsets, Frame& frame) {
  Element elements[Program::kSlots];
  for_slots<Program, Role::kBroadcast>([&](auto slot) {
    constexpr bool kIntegers = kMayBeInteger<Program, decltype(slot)>;
    const auto& operand = args.operands[slot];
    if (kLater >> slot & 1 || !operand.data) return;
    elements[slot] = Element::fetch<kIntegers>(operand.data, operand.dtype, offsets[slot]);
  });
  for_slots<Program, Role::kBroadcast>([&](auto slot) {
    const auto& operand = args.operands[slot];
    if (kLater >> slot & 1) return;
    frame[slot] = static_cast<typename Frame::V::Scalar>(operand.number);
    if (operand.data) set_constant<Program>(slot, frame[slot], elements[slot], operand.dtype);
  });
}

}  // namespace torchops::cuda
