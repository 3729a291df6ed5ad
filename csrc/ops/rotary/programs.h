// The programs of the rotary embedding, x * cos + turn(x) * sin. `turn` maps each pair (a, b) to
// (-b, a), which is a quarter turn. Its transpose is the quarter turn back, and so its negative.
#pragma once

#include "row_program.h"

namespace torchops {

// The ways of pairing elements. In this one, a row of the loop is half of the turned elements, and
// each operand has a slot for its first half and the next slot for its second.
struct ByHalves {
  static constexpr bool kHasHalves = true;

  template <class V>
  struct Pairs {
    V a, b;

    friend TORCHOPS_INLINE Pairs operator*(const Pairs& x, const Pairs& y) {
      return {x.a * y.a, x.b * y.b};
    }
    friend TORCHOPS_INLINE Pairs operator-(const Pairs& x) { return {-x.a, -x.b}; }
    friend TORCHOPS_INLINE Pairs fma(const Pairs& x, const Pairs& y, const Pairs& z) {
      return {fma(x.a, y.a, z.a), fma(x.b, y.b, z.b)};
    }
    friend TORCHOPS_INLINE Pairs turn(const Pairs& x) { return {-x.b, x.a}; }
  };

  template <class F>
  static TORCHOPS_INLINE Pairs<typename F::V> get(F& f, int slot) {
    return {f[slot], f[slot + 1]};
  }
  template <class F, class V>
  static TORCHOPS_INLINE void set(F& f, int slot, const Pairs<V>& pairs) {
    f[slot] = pairs.a, f[slot + 1] = pairs.b;
  }
};

// Here a pair is two neighbouring lanes, and each operand's second slot is unused.
struct ByNeighbours {
  static constexpr bool kHasHalves = false;

  template <class F>
  static TORCHOPS_INLINE typename F::V get(F& f, int slot) {
    return f[slot];
  }
  template <class F, class V>
  static TORCHOPS_INLINE void set(F& f, int slot, const V& pairs) {
    f[slot] = pairs;
  }
};

struct RotarySlots : ProgramDefaults {
  static constexpr auto header = "ops/rotary/programs.h";
  static constexpr RowUse kRowUse = RowUse::kNoTotals;
  // In a backward, kX has the incoming gradient, and kOut gets x's.
  enum : int { kX = 0, kCos = 2, kSin = 4, kOut = 6, kSlots = 8 };
  // The tables' gradients are summed in the tables' slots, and read this one.
  enum : int { kGrad = kOut };
};

template <class Pairing, bool kBackward>
struct Rotate : RotarySlots {
  static constexpr bool kHalves = Pairing::kHasHalves, kPairsLanes = !kHalves;
  static constexpr Role roles[kSlots] = {
      Role::kInput,     only_if(kHalves, Role::kInput),
      Role::kBroadcast, only_if(kHalves, Role::kBroadcast),
      Role::kBroadcast, only_if(kHalves, Role::kBroadcast),
      Role::kOutput,    only_if(kHalves, Role::kOutput),
  };

  template <class Row>
  static TORCHOPS_INLINE void run(Row& row) {
    row.write(Slots<kOut, kOut + 1>(), [](auto& f) {
      const auto x = Pairing::get(f, kX), cos = Pairing::get(f, kCos), sin = Pairing::get(f, kSin);
      Pairing::set(f, kOut, fma(x, cos, kBackward ? -turn(x * sin) : turn(x) * sin));
    });
  }
};

template <class Pairing>
struct RotaryTableGradients : RotarySlots {
  static constexpr bool kHalves = Pairing::kHasHalves, kPairsLanes = !kHalves;
  static constexpr Role roles[kSlots] = {
      Role::kInput,   only_if(kHalves, Role::kInput),
      Role::kReduced, only_if(kHalves, Role::kReduced),
      Role::kReduced, only_if(kHalves, Role::kReduced),
      Role::kInput,   only_if(kHalves, Role::kInput),
  };

  template <class Row>
  static TORCHOPS_INLINE void run(Row& row) {
    row.write(Slots<kCos, kCos + 1, kSin, kSin + 1>(), [](auto& f) {
      const auto x = Pairing::get(f, kX), grad = Pairing::get(f, kGrad);
      Pairing::set(f, kCos, grad * x);
      Pairing::set(f, kSin, grad * turn(x));
    });
  }
};

// Copies the elements that are not turned.
struct PassThrough : ProgramDefaults {
  static constexpr auto header = "ops/rotary/programs.h";
  static constexpr RowUse kRowUse = RowUse::kNoTotals;
  enum : int { kX, kOut, kSlots };
  static constexpr Role roles[kSlots] = {Role::kInput, Role::kOutput};

  template <class Row>
  static TORCHOPS_INLINE void run(Row& row) {
    row.write(Slots<kOut>(), [](auto& f) { f[kOut] = f[kX]; });
  }
};

}  // namespace torchops
