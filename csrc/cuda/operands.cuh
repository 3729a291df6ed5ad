// A program's full-size operands, as the flat, rows and planes kernels all see them.
#pragma once

#include "cuda/arguments.h"
#include "cuda/packet.cuh"

namespace torchops::cuda {

template <class Program, DType kType, class Args>
class Operands {
 public:
  static constexpr int kSlots = Program::kSlots;
  static constexpr int kLanes = kPacketBytes / size_of(kType);
  using V = LanesOf<Program, kType, kLanes>;
  // It has room for any operand. The words that one leaves unused take no registers.
  static constexpr int kWords = Program::kIntegerSlots ? 16 : kPacketBytes / 4;
  using Packet = PacketOf<kWords>;

  template <int kSlot>
  static TORCHOPS_INLINE Format<Program::template kStored<kSlot, kType>, kLanes, kWords> format(
      Slot<kSlot>) {
    return {};
  }

 protected:
  TORCHOPS_INLINE explicit Operands(const Args& args) : args_(args) {}

  template <class Body>
  TORCHOPS_INLINE void for_present_inputs(const Body& body) const {
    for_slots<Program, Role::kInput>([&](auto slot) {
      if (!is_absent(slot)) body(slot);
    });
  }

  // An absent input reads as -0.0, which adds nothing.
  TORCHOPS_INLINE void decode(const Packet (&packets)[kSlots], FrameOf<Program, V>& frame) const {
    for_slots<Program, Role::kInput>([&](auto slot) {
      if (is_absent(slot)) {
        frame[slot] = Compute<kType>(-0.0);
      } else {
        format(slot).decode(packets[slot], frame[slot]);
      }
    });
  }

  const Args& args_;

 private:
  template <int kSlot>
  TORCHOPS_INLINE bool is_absent(Slot<kSlot>) const {
    return Program::kOptional >> kSlot & 1 && !args_.operands[kSlot].data;
  }
};

}  // namespace torchops::cuda
