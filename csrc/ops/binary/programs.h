// The functions of two operands, and their programs.
#pragma once

#include "functions/fixed.h"
#include "program.h"

namespace torchops {

// Which operands a formula reads.
enum Reads : int { kReadsNone, kReadsX, kReadsY, kReadsBoth };

// by_x() and by_y() are gradients: they take the incoming one, g.
template <Reads kByX, Reads kByY>
struct Operation {
  static constexpr Reads by_x_reads = kByX, by_y_reads = kByY;
};

// The operations, by number. Those with names here are treated apart by host code.
template <int kIndex>
struct BinaryEntry;
constexpr int kAdd = 0, kSub = 1, kFill = 6;

template <>
struct BinaryEntry<kAdd> : Operation<kReadsNone, kReadsNone> {
  static constexpr auto name = "add";
  TORCHOPS_FORMULA V value(V x, V y) { return x + y; }
  TORCHOPS_FORMULA V by_x(V g, V, V) { return g; }
  TORCHOPS_FORMULA V by_y(V g, V, V) { return g; }
};

template <>
struct BinaryEntry<kSub> : Operation<kReadsNone, kReadsNone> {
  static constexpr auto name = "sub";
  TORCHOPS_FORMULA V value(V x, V y) { return x - y; }
  TORCHOPS_FORMULA V by_x(V g, V, V) { return g; }
  TORCHOPS_FORMULA V by_y(V g, V, V) { return -g; }
};

template <>
struct BinaryEntry<2> : Operation<kReadsY, kReadsX> {
  static constexpr auto name = "mul";
  TORCHOPS_FORMULA V value(V x, V y) { return x * y; }
  TORCHOPS_FORMULA V by_x(V g, V, V y) { return g * y; }
  TORCHOPS_FORMULA V by_y(V g, V x, V) { return g * x; }
};

template <>
struct BinaryEntry<3> : Operation<kReadsY, kReadsBoth> {
  static constexpr auto name = "div";
  TORCHOPS_FORMULA V value(V x, V y) { return x / y; }
  TORCHOPS_FORMULA V by_x(V g, V, V y) { return g / y; }
  // y * y would overflow or underflow long before the result.
  TORCHOPS_FORMULA V by_y(V g, V x, V y) { return -g * (x / y / y); }
};

// As in PyTorch, a tie shares the gradient, and with a NaN both get all of it.
template <class V>
TORCHOPS_INLINE V share_of_larger(V g, V own, V rival) {
  return select(rival > own, V(0), select(own == rival, V(0.5) * g, g));
}

template <>
struct BinaryEntry<4> : Operation<kReadsBoth, kReadsBoth> {
  static constexpr auto name = "maximum";
  TORCHOPS_FORMULA V value(V x, V y) { return maximum(x, y); }
  TORCHOPS_FORMULA V by_x(V g, V x, V y) { return share_of_larger(g, x, y); }
  TORCHOPS_FORMULA V by_y(V g, V x, V y) { return share_of_larger(g, y, x); }
};

template <>
struct BinaryEntry<5> : Operation<kReadsBoth, kReadsBoth> {
  static constexpr auto name = "minimum";
  TORCHOPS_FORMULA V value(V x, V y) { return minimum(x, y); }
  TORCHOPS_FORMULA V by_x(V g, V x, V y) { return share_of_larger(g, y, x); }
  TORCHOPS_FORMULA V by_y(V g, V x, V y) { return share_of_larger(g, x, y); }
};

// What fill_ writes over x.
template <>
struct BinaryEntry<kFill> : Operation<kReadsNone, kReadsNone> {
  static constexpr auto name = "_fill";
  TORCHOPS_FORMULA V value(V, V y) { return y; }
  TORCHOPS_FORMULA V by_x(V, V, V) { return V(0); }
  TORCHOPS_FORMULA V by_y(V g, V, V) { return g; }
};

template <>
struct BinaryEntry<7> : Operation<kReadsBoth, kReadsBoth> {
  static constexpr auto name = "pow";
  TORCHOPS_FORMULA V value(V x, V y) { return Pow::value(x, y); }
  TORCHOPS_FORMULA V by_x(V g, V x, V y) { return g * Pow::derivative(x, y); }
  TORCHOPS_FORMULA V by_y(V g, V x, V y) { return g * Pow::by_first(x, y); }
};

constexpr int kOperations = 8;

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

// Operations that share kernels. pow has its own, as it would take the others' registers.
template <int kFirst, int kPast, bool kIsLong>
struct Operations {
  static constexpr int kEnd = kPast;
  static constexpr bool kLong = kIsLong;

  template <class Body>
  static TORCHOPS_INLINE auto apply(int operation, const Body& body) {
    return choose<kFirst, kPast>(operation,
                                 [&](auto i) { return body(BinaryEntry<decltype(i)::value>{}); });
  }
};
using Arithmetic = Operations<0, 7, false>;
using Power = Operations<7, kOperations, true>;

// Slot kFull is a full-size operand, and kOther is that or a broadcast one. They are x and y, or,
// if the call swaps them, y and x. One that no formula reads may be absent.
struct BinarySlots : ProgramDefaults {
  static constexpr auto header = "ops/binary/programs.h";
  enum : int { kFull, kOther, kOnto, kOut, kGrad = kOnto, kGradFull, kGradOther };
  enum : int { kWhichOperation, kIsSwapped, kWantsX, kWantsY };  // among the params
};

// out = onto + the operation
template <class Among, bool kIsBroadcast>
struct BinaryForward : BinarySlots {
  static constexpr bool kLong = Among::kLong, kNeedsRegisters = true;
  static constexpr int kSlots = 4;
  static constexpr unsigned kOptional = 1 << kFull | 1 << kOnto;
  static constexpr Role roles[kSlots] = {
      Role::kInput, kIsBroadcast ? Role::kBroadcast : Role::kInput, Role::kInput, Role::kOutput};

  template <class V>
  static TORCHOPS_INLINE void apply(Frame<V, kSlots>& f) {
    const int operation = static_cast<int>(f.params[kWhichOperation]);
    const bool swapped = kIsBroadcast && f.params[kIsSwapped] != 0;
    V x = f[kFull], y = f[kOther];
    if (swapped) x = f[kOther], y = f[kFull];
    f[kOut] = f[kOnto] + Among::apply(operation, [&](auto op) { return op.value(x, y); });
  }
};

template <class Among, bool kIsBroadcast>
struct BinaryBackward : BinarySlots {
  static constexpr bool kLong = Among::kLong, kNeedsRegisters = true;
  static constexpr int kSlots = 5;
  static constexpr unsigned kOptional = 1 << kFull | 1 << kOther;
  static constexpr Role roles[kSlots] = {
      Role::kInput, kIsBroadcast ? Role::kBroadcast : Role::kInput, Role::kInput, Role::kOutput,
      kIsBroadcast ? Role::kReduced : Role::kOutput};

  template <class V>
  static TORCHOPS_INLINE void apply(Frame<V, kSlots>& f) {
    const int operation = static_cast<int>(f.params[kWhichOperation]);
    const bool swapped = kIsBroadcast && f.params[kIsSwapped] != 0;
    V x = f[kFull], y = f[kOther], by_x(0), by_y(0);
    if (swapped) x = f[kOther], y = f[kFull];
    Among::apply(operation, [&](auto op) {
      if (f.params[kWantsX] != 0) by_x = op.by_x(f[kGrad], x, y);
      if (f.params[kWantsY] != 0) by_y = op.by_y(f[kGrad], x, y);
    });
    f[kGradFull] = by_x, f[kGradOther] = by_y;
    if (swapped) f[kGradFull] = by_y, f[kGradOther] = by_x;
  }
};

}  // namespace torchops
