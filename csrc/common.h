// The vocabulary that host and device code share. NVRTC has no standard library, so this header,
// functions/ and cuda/*.cuh include nothing from outside csrc/ when they are compiled for a GPU.
#pragma once

#ifdef __CUDACC__
#define TORCHOPS_INLINE __device__ __forceinline__
#define TORCHOPS_OUTLINE __device__ __noinline__
#define TORCHOPS_INLINE_LAMBDA
#define TORCHOPS_UNROLL _Pragma("unroll")
#else
#define TORCHOPS_INLINE inline __attribute__((always_inline))
#define TORCHOPS_OUTLINE __attribute__((noinline, flatten))
// GCC's `flatten` does not reach a lambda that is called from a TORCHOPS_INLINE function.
#define TORCHOPS_INLINE_LAMBDA __attribute__((always_inline))
#define TORCHOPS_UNROLL _Pragma("GCC unroll 16")
#endif

namespace torchops {

using Index = long long;

// The backward of a formula reads 20 inputs, 4 results and their gradients, and writes 20 more.
constexpr int kMaxSlots = 48;
constexpr int kMaxParams = 16;

// An operand may be of an integer type, but a call never is. A built-in program takes the first
// three, as floats, and only reads int32. A generated one keeps all of them as integers.
enum class DType : int {
  // clang-format off
  kFloat16, kBFloat16, kFloat32, kFloat64,
  kInt8, kUInt8, kInt32, kInt16, kInt64, kBool,
  // clang-format on
};

constexpr bool is_integer(DType dtype) { return dtype >= DType::kInt8; }
constexpr bool is_byte(DType dtype) {
  return dtype == DType::kInt8 || dtype == DType::kUInt8 || dtype == DType::kBool;
}

constexpr int size_of(DType dtype) {
  return dtype == DType::kFloat64 || dtype == DType::kInt64   ? 8
         : dtype == DType::kFloat32 || dtype == DType::kInt32 ? 4
         : is_byte(dtype)                                     ? 1
                                                              : 2;
}

// What a loop does with the operand in one of a program's slots.
enum class Role : int {
  kUnused,
  kInput,      // full size, read; an absent one reads as -0.0, the identity of addition
  kBroadcast,  // smaller than the result, read; an absent one reads as a number, by default -0.0
  kOutput,     // full size, written unless absent
  kReduced,    // summed down to a broadcast operand's shape, unless absent
  kMaskIn,     // one bit per element, read
  kMaskOut,    // one bit per element, written unless absent
  kRowInput,   // read one element at a time by a row program; an absent one reads as a number
  kRowOutput,  // one value for each row of a row program, written unless absent
};

// How a program goes over a row. The last three are for row programs: see csrc/row_program.h.
enum class RowUse {
  kNone,           // it is elementwise, and knows no rows
  kNoTotals,       // it only writes, so a row may be cut into tiles
  kOneSweep,       // it needs the whole row, and reads each element once
  kSeveralSweeps,  // it reads the row again, so a GPU keeps that in registers if it can
};

constexpr Role only_if(bool used, Role role) { return used ? role : Role::kUnused; }

// Note [Mask layout]
// Element i, counted in the order of the loop's axes, is bit i % 8 of byte i / 8. That depends on
// neither the loop nor the device, so a backward is free to take another loop than its forward.

template <class T>
struct Tag {
  using type = T;
};

// As std::conditional_t.
template <bool kFirst, class First, class Second>
struct Choice : Tag<First> {};
template <class First, class Second>
struct Choice<false, First, Second> : Tag<Second> {};
template <bool kFirst, class First, class Second>
using Choose = typename Choice<kFirst, First, Second>::type;

template <int kValue>
struct Slot {
  static constexpr int value = kValue;
  TORCHOPS_INLINE constexpr operator int() const { return kValue; }
};

// Calls body(Slot<i>) for each slot of Program that has one of the roles. The slot is a constant in
// the body, so arrays that it indexes stay in registers.
template <class Program, Role kRole, Role kOrRole = kRole, int kSlot = 0, class Body>
TORCHOPS_INLINE void for_slots(const Body& body) {
  if constexpr (kSlot < Program::kSlots) {
    constexpr Role role = Program::roles[kSlot];
    if constexpr (role == kRole || role == kOrRole) body(Slot<kSlot>{});
    for_slots<Program, kRole, kOrRole, kSlot + 1>(body);
  }
}

template <class Program, Role kRole, int kEnd = Program::kSlots>
constexpr int kSlotCount =
    (Program::roles[kEnd - 1] == kRole) + kSlotCount<Program, kRole, kEnd - 1>;
template <class Program, Role kRole>
constexpr int kSlotCount<Program, kRole, 0> = 0;

}  // namespace torchops
