// A second inner loop, for the programs that set kForShortPlanes. It takes many planes in one call,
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
  // The bytes from one plane's mask to the next's. Each has room for a step that overruns.
  Index mask_pitch() const { return length / 8 + kRunMultiple / 8; }
};

// As Run, but a broadcast operand or a reduced output has one value for each plane. No output may
// be an input.
using RunPlanes = void (*)(void* const* data, const double* params, Planes planes);

// The sum of all lanes, by a tree.
template <class V>
TORCHOPS_INLINE auto sum_of_lanes(const V& values) {
  static_assert(V::kParts == 4);
  const auto vector = (values.part[0] + values.part[1]) + (values.part[2] + values.part[3]);
  typename V::Scalar lanes[V::Unit::kWidth];
  memcpy(lanes, &vector, sizeof(lanes));
  TORCHOPS_UNROLL
  for (int half = V::Unit::kWidth / 2; half > 0; half /= 2) {
    TORCHOPS_UNROLL
    for (int i = 0; i < half; ++i) lanes[i] += lanes[i + half];
  }
  return lanes[0];
}

// A plane's last step runs over into the next plane, whose own steps then replace what it wrote
// there. Only a step that would leave the last plane goes through a padded copy.
template <class Program, class T>
__attribute__((flatten)) void run_planes(void* const* data, const double* params, Planes planes) {
  using S = Batch<T, Program::kApproximates>;
  using V = typename S::V;
  using C = Compute<T>;
  constexpr Index kLanes = S::kLanes;

  void* at[Program::kSlots];
  TORCHOPS_UNROLL
  for (int slot = 0; slot < Program::kSlots; ++slot) at[slot] = data[slot];
  FrameOf<Program, V> frame(params);
  V sums[Program::kSlots], totals[Program::kSlots];
  alignas(kCacheLine) T padded[kLanes] = {};

  const auto step = [&](Index plane, Index i) TORCHOPS_INLINE_LAMBDA {
    const Index position = plane * planes.pitch + i, left = planes.length - i;
    const bool overruns = __builtin_expect(position + kLanes > planes.span(), 0);
    const Index mask_byte = plane * planes.mask_pitch() + i / 8;
    for_slots<Program, Role::kInput>([&](auto slot) {
      const T* from = static_cast<const T*>(at[slot]) + position;
      prefetch<false, kLanes>(from);
      if (overruns) from = static_cast<T*>(memcpy(padded, from, left * sizeof(T)));
      S::load(from, frame[slot]);
    });
    for_slots<Program, Role::kMaskIn>([&](auto slot) {
      uint64_t bits = 0;
      memcpy(&bits, static_cast<char*>(at[slot]) + mask_byte, kLanes / 8);
      frame.mask = V::from_bits(bits);
    });

    Program::apply(frame);

    for_slots<Program, Role::kOutput>([&](auto slot) {
      if (!at[slot]) return;
      T* const to = static_cast<T*>(at[slot]) + position;
      prefetch<true, kLanes>(to);
      S::template store<Program::kOnlySelects>(overruns ? padded : to, frame[slot]);
      if (overruns) memcpy(to, padded, left * sizeof(T));
    });
    for_slots<Program, Role::kReduced>([&](auto slot) {
      if (left < kLanes) frame[slot] = select(V::from_bits((uint64_t{1} << left) - 1), frame[slot], V(0));
      sums[slot] = sums[slot] + frame[slot];
    });
    for_slots<Program, Role::kMaskOut>([&](auto slot) {
      if (!at[slot]) return;
      const uint64_t bits = V::template to_bits<uint64_t>(frame.mask);
      memcpy(static_cast<char*>(at[slot]) + mask_byte, &bits, kLanes / 8);
    });
  };

  for (Index plane = 0; plane < planes.count; ++plane) {
    for_slots<Program, Role::kBroadcast>(
        [&](auto slot) { frame[slot] = V(static_cast<const C*>(at[slot])[plane]); });
    Program::prepare(frame);
    for_slots<Program, Role::kReduced>([&](auto slot) { totals[slot] = V(0); });
    for (Index i = 0; i < planes.length;) {
      for_slots<Program, Role::kReduced>([&](auto slot) { sums[slot] = V(0); });
      const Index end = std::min(planes.length, i + kChain * kLanes);
      for (; i < end; i += kLanes) step(plane, i);
      for_slots<Program, Role::kReduced>([&](auto slot) { totals[slot] = totals[slot] + sums[slot]; });
    }
    for_slots<Program, Role::kReduced>([&](auto slot) {
      if (at[slot]) static_cast<C*>(at[slot])[plane] = sum_of_lanes(totals[slot]);
    });
  }
}

}  // namespace torchops::cpu
