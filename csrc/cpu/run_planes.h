// A second inner loop, for the programs that set kSlowToStart. It takes many planes in one call,
// and keeps their broadcast operands and sums in registers, so a plane costs only a few steps more
// than its elements do.
#pragma once

#include <algorithm>

#include "cpu/run.h"

namespace torchops::cpu {

// `count` planes of `length` elements, which start `pitch` elements apart. A program with an output
// takes whole planes, whose length is their pitch.
struct Planes {
  Index count, length, pitch;

  Index span() const { return (count - 1) * pitch + length; }
  // The most elements by which a plane's last step goes past its end.
  Index overrun() const { return -length & (kRunMultiple - 1); }
};

// As Run, but a broadcast operand or a reduced output has one value for each plane.
//
// A plane's last step runs over into the next plane, whose own steps then replace what it wrote
// there. So with an overrun, each full-size operand must have room for it, and no output may be an
// input. A mask must have room for one byte more than that.
using RunPlanes = void (*)(void* const* data, const double* params, Planes planes);

// A step's bits of a mask. They may start within a byte, and so reach into one byte more.
template <int kLanes>
TORCHOPS_INLINE uint64_t load_bits(const void* mask, size_t position) {
  const uint8_t* const from = static_cast<const uint8_t*>(mask) + position / 8;
  const int shift = position % 8;
  uint64_t bits = 0;
  memcpy(&bits, from, kLanes / 8);
  return bits >> shift | uint64_t{from[kLanes / 8]} << 1 << (kLanes - 1 - shift);
}
// This keeps the bits before `position`, and not those after the step.
template <int kLanes>
TORCHOPS_INLINE void store_bits(void* mask, size_t position, uint64_t bits) {
  uint8_t* const to = static_cast<uint8_t*>(mask) + position / 8;
  const int shift = position % 8;
  const uint64_t joined = bits << shift | (to[0] & ((1u << shift) - 1));
  memcpy(to, &joined, kLanes / 8);
  to[kLanes / 8] = bits >> 1 >> (kLanes - 1 - shift);
}

// These add by a tree: the registers of a step, and then the lanes of a register.
template <class V>
TORCHOPS_INLINE auto sum_of_parts(const V& values) {
  static_assert(V::kParts == 4);
  return (values.part[0] + values.part[1]) + (values.part[2] + values.part[3]);
}
template <class C, class Register>
TORCHOPS_INLINE C sum_of_lanes(const Register& values) {
  constexpr int kBytes = sizeof(Register) / 2;
  if constexpr (kBytes == sizeof(C)) {
    return values[0] + values[1];
  } else {
    typedef C Half __attribute__((vector_size(kBytes)));
    Half halves[2];
    memcpy(halves, &values, sizeof(halves));
    return sum_of_lanes<C>(halves[0] + halves[1]);
  }
}

template <class Program, class T>
__attribute__((flatten)) void run_planes(void* const* data, const double* params, Planes planes) {
  using S = Batch<T, Program::kApproximates>;
  using V = typename S::V;
  using C = Compute<T>;
  using Register = typename V::Unit::Value;
  constexpr Index kLanes = S::kLanes;

  void* at[Program::kSlots];
  TORCHOPS_UNROLL
  for (int slot = 0; slot < Program::kSlots; ++slot) at[slot] = data[slot];
  FrameOf<Program, V> frame(params);
  Register sums[Program::kSlots], totals[Program::kSlots];
  const Index whole = planes.length / kLanes * kLanes;
  const auto in_last_step = V::from_bits((uint64_t{1} << (planes.length - whole)) - 1);

  const auto step = [&](Index plane, Index i, bool is_whole) TORCHOPS_INLINE_LAMBDA {
    const Index position = plane * planes.pitch + i;
    for_slots<Program, Role::kInput>([&](auto slot) {
      const T* from = static_cast<const T*>(at[slot]) + position;
      prefetch<false, kLanes>(from);
      S::load(from, frame[slot]);
    });
    for_slots<Program, Role::kMaskIn>(
        [&](auto slot) { frame.mask = V::from_bits(load_bits<kLanes>(at[slot], position)); });

    Program::apply(frame);

    for_slots<Program, Role::kOutput>([&](auto slot) {
      if (!at[slot]) return;
      T* const to = static_cast<T*>(at[slot]) + position;
      prefetch<true, kLanes>(to);
      S::template store<Program::kOnlySelects>(to, frame[slot]);
    });
    for_slots<Program, Role::kReduced>([&](auto slot) {
      sums[slot] += sum_of_parts(is_whole ? frame[slot] : select(in_last_step, frame[slot], V(0)));
    });
    for_slots<Program, Role::kMaskOut>([&](auto slot) {
      if (!at[slot]) return;
      store_bits<kLanes>(at[slot], position, V::template to_bits<uint64_t>(frame.mask));
    });
  };

  for (Index plane = 0; plane < planes.count; ++plane) {
    for_slots<Program, Role::kBroadcast>(
        [&](auto slot) { frame[slot] = V(static_cast<const C*>(at[slot])[plane]); });
    Program::prepare(frame);
    for_slots<Program, Role::kReduced>([&](auto slot) { totals[slot] = Register{}; });
    for (Index i = 0; i < planes.length;) {
      for_slots<Program, Role::kReduced>([&](auto slot) { sums[slot] = Register{}; });
      const Index end = std::min(planes.length, i + kChain * kLanes);
      for (; i < end; i += kLanes) step(plane, i, i < whole);
      for_slots<Program, Role::kReduced>([&](auto slot) { totals[slot] += sums[slot]; });
    }
    for_slots<Program, Role::kReduced>([&](auto slot) {
      if (at[slot]) static_cast<C*>(at[slot])[plane] = sum_of_lanes<C>(totals[slot]);
    });
  }
}

}  // namespace torchops::cpu
