// The inner loop, and the only CPU code that is compiled once per program.
#pragma once

#include <stdint.h>
#include <string.h>

#include "cpu/batch.h"
#include "cpu/streaming.h"
#include "cpu/tuning.h"
#include "program.h"

namespace torchops::cpu {

struct Ring {
  // Broadcast operands are read from, and reduced outputs added to, position i % period. It is a
  // multiple of kRunMultiple, or at least the count.
  Index period;
  // Whether each broadcast operand has one value, in its first kRunMultiple positions.
  bool is_constant;
};

// Applies a program to `count` contiguous elements, a multiple of kRunMultiple. Slot i is at
// data[i]: of its own type if it holds integers, and otherwise of type T if full-size, bytes if a
// mask, else of the compute type. A null output is skipped, and an optional input may be null. If
// it `streams`, each output starts a cache line.
using Run = void (*)(void* const* data, const double* params, Index count, Ring ring, bool streams);

// Asks for the memory of a later step. That may lie past the operand's end: a prefetch cannot
// fault.
template <bool kForWriting, int kLanes, class T>
__attribute__((always_inline)) inline void prefetch(const T* step) {
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(step) + kPrefetchDistance;
  for (size_t byte = 0; byte < kLanes * sizeof(T); byte += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + byte), kForWriting);
  }
}

// A slot's data, as what it is: `Float`s, unless it holds integers.
template <class Program, class Float, int kSlot>
TORCHOPS_INLINE auto* elements(void* const* data, Slot<kSlot>) {
  using Integer = IntegerOf<Program::template kStored<kSlot, DType::kFloat32>>;
  return static_cast<Choose<kHoldsIntegers<Program, Slot<kSlot>>, Integer, Float>*>(data[kSlot]);
}

template <class Program, class T>
__attribute__((flatten)) void run(void* const* data, const double* params, Index count, Ring ring,
                                  bool streams) {
  using S = Batch<T, Program::kApproximates>;
  using V = typename S::V;
  using C = Compute<T>;
  static_assert(kRunMultiple % S::kLanes == 0 && S::kLanes % 8 == 0);

  // A copy that no store can alias stays in registers.
  void* at[Program::kSlots];
  TORCHOPS_UNROLL
  for (int slot = 0; slot < Program::kSlots; ++slot) at[slot] = data[slot];

  FrameOf<Program, V> frame(params);
  const size_t period = ring.period, varies = ring.is_constant ? 0 : -1;
  for (size_t i = 0, turn = 0; i < static_cast<size_t>(count); i += S::kLanes, turn += S::kLanes) {
    if (turn == period) turn = 0;
    for_slots<Program, Role::kInput>([&](auto slot) {
      if (Program::kOptional >> slot & 1 && !at[slot]) {
        frame[slot] = C(-0.0);
        return;
      }
      const auto* from = elements<Program, T>(at, slot) + i;
      prefetch<false, S::kLanes>(from);
      S::load(from, frame[slot]);
    });
    if (Program::kHoisted == 0 || varies || i == 0) {
      for_slots<Program, Role::kBroadcast>([&](auto slot) {
        S::load(elements<Program, C>(at, slot) + (turn & varies), frame[slot]);
      });
      Program::prepare(frame);
    }
    for_slots<Program, Role::kMaskIn>([&](auto slot) {
      uint64_t bits = 0;
      memcpy(&bits, static_cast<char*>(at[slot]) + i / 8, S::kLanes / 8);
      frame.mask = V::from_bits(bits);
    });

    Program::apply(frame);

    for_slots<Program, Role::kOutput>([&](auto slot) {
      if (!at[slot]) return;
      auto* to = elements<Program, T>(at, slot) + i;
      if (kCanStream && !kHoldsIntegers<Program, decltype(slot)> && streams) {
        alignas(kCacheLine) std::remove_reference_t<decltype(*to)> rounded[S::kLanes];
        S::template store<Program::kOnlySelects>(rounded, frame[slot]);
        stream<sizeof(rounded)>(to, rounded);
      } else {
        prefetch<true, S::kLanes>(to);
        S::template store<Program::kOnlySelects>(to, frame[slot]);
      }
    });
    for_slots<Program, Role::kReduced>([&](auto slot) {
      if (!at[slot]) return;
      C* sum = static_cast<C*>(at[slot]) + turn;
      S::store(sum, S::load(sum) + frame[slot]);
    });
    for_slots<Program, Role::kMaskOut>([&](auto slot) {
      if (!at[slot]) return;
      const uint64_t bits = V::template to_bits<uint64_t>(frame.mask);
      memcpy(static_cast<char*>(at[slot]) + i / 8, &bits, S::kLanes / 8);
    });
  }
}

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "masks are copied as integers");

}  // namespace torchops::cpu
