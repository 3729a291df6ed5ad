// What one thread has of a row: a few packets of each input, in registers. See Note [Pieces].
#pragma once

#include "cuda/arguments.h"
#include "cuda/packet.cuh"
#include "row_program.h"

namespace torchops::cuda {

// Where a row lies in each operand.
template <class Program, DType kType, int kAxes>
class Place {
 public:
  const RowArguments<Program::kSlots>& args;

  TORCHOPS_INLINE Place(const RowArguments<Program::kSlots>& args, Index row) : args(args) {
    TORCHOPS_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) {
      coordinates_[axis] = row;
      if (axis + 1 < kAxes) row = divide(coordinates_[axis], args.axes[axis]);
    }
  }

  // Of the row's first element, in elements.
  TORCHOPS_INLINE Index offset(int slot) const {
    Index offset = 0;
    TORCHOPS_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) {
      offset += coordinates_[axis] * args.operands[slot].stride[axis];
    }
    return offset;
  }
  TORCHOPS_INLINE Index offset(int slot, Index column) const {
    return offset(slot) + column * args.operands[slot].column_stride;
  }

 private:
  Index coordinates_[kAxes];
};

template <class V>
TORCHOPS_INLINE auto sum_of_lanes(const V& values) {
  V sums = values;
  TORCHOPS_UNROLL
  for (int half = V::kParts / 2; half > 0; half /= 2) {
    TORCHOPS_UNROLL
    for (int i = 0; i < half; ++i) sums.part[i] += sums.part[i + half];
  }
  return sums.part[0];
}
template <class V>
TORCHOPS_INLINE auto sum_of_lanes(const Both<V>& values) {
  return both(sum_of_lanes(values.first), sum_of_lanes(values.second));
}

// The owner's threads share some neighbouring columns, and take turns at their packets. If
// kIsAligned, a packet is one load. Otherwise its elements are loaded one by one, and usually lie
// an owner's threads apart, so that those loads coalesce too.
template <class Program, DType kType, int kAxes, int kPackets, bool kIsAligned>
class Piece {
 public:
  static constexpr int kSlots = Program::kSlots, kLanes = kPacketBytes / size_of(kType);
  using V = LanesOf<Program, kType, kLanes>;
  using Row = Place<Program, kType, kAxes>;

  static TORCHOPS_INLINE int length() { return kPackets * kLanes * blockDim.x; }

  // The columns from `begin` on, for length() or until `end`.
  TORCHOPS_INLINE Piece(const Row& row, Index begin, Index end)
      : row_(row), args_(row.args), begin_(begin), count_(min(end - begin, Index{length()})) {}

  // A lane's column, counted from the piece's first.
  TORCHOPS_INLINE int column(int packet, int lane = 0, int thread = threadIdx.x) const {
    const int first = thread * (lane_step() == 1 ? kLanes : 1);
    return packet * kLanes * blockDim.x + first + lane * lane_step();
  }

  // Starts to load the inputs, and with kReadsBack the output that the program reads back.
  template <bool kReadsBack = false>
  TORCHOPS_INLINE void load() {
    TORCHOPS_UNROLL
    for (int packet = 0; packet < kPackets; ++packet) {
      for_held([&](auto slot) {
        if (slot == Program::kReadBack ? kReadsBack : !is_absent(slot)) {
          packets_[packet][slot] = fetch(slot, packet);
        }
      });
    }
  }

  TORCHOPS_INLINE void prefetch() const {
    TORCHOPS_UNROLL
    for (int packet = 0; packet < kPackets; ++packet) {
      for_slots<Program, Role::kInput>([&](auto slot) {
        // At any alignment, these addresses reach all that a contiguous row has.
        const int at = (packet * blockDim.x + threadIdx.x) * kLanes;
        if (at < count_ && !is_absent(slot)) cuda::prefetch(address(slot, at));
      });
    }
  }

  template <class Term>
  TORCHOPS_INLINE auto sum(const Term& term) {
    decltype(sum_of_lanes(term(*static_cast<Frame*>(nullptr)))) total{};
    each([&](Frame& f, int) {
      total = total + sum_of_lanes(kIsAligned ? term(f) : only_where<V>(f.mask, term(f)));
    });
    return total;
  }

  template <class Term>
  TORCHOPS_INLINE auto largest(const Term& term) {
    auto found = scalar::kLowest<Compute<kType>>;
    each([&](Frame& f, int) {
      const V values = term(f);
      TORCHOPS_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (f.mask.part[i]) found = scalar::larger(found, values.part[i]);
      }
    });
    return found;
  }

  // Calls add(slot, packet, terms) for each reduced output.
  template <class Written, class Fill, class Add>
  TORCHOPS_INLINE void write(const Fill& fill, const Add& add) {
    each([&](Frame& f, int packet) {
      fill(f);
      for_slots<Program, Role::kOutput>([&](auto slot) {
        if constexpr (Written::template kHas<decltype(slot)>) {
          const Packet stored = format(slot).encode(f[slot]);
          if (slot == Program::kReadBack) packets_[packet][slot] = stored;
          if (args_.operands[slot].data) put(slot, packet, stored);
        }
      });
      for_slots<Program, Role::kReduced>([&](auto slot) {
        if constexpr (Written::template kHas<decltype(slot)>) add(slot, packet, f[slot]);
      });
    });
  }

  // Makes the compiler decode the packets again. It would otherwise keep the floats from one sweep
  // for the next, which takes twice the registers if they came from 16 bits.
  TORCHOPS_INLINE void forget_floats() {
    TORCHOPS_UNROLL
    for (int packet = 0; packet < kPackets; ++packet) {
      for_held([&](auto slot) {
        TORCHOPS_UNROLL
        for (int i = 0; i < format(slot).kWords; ++i) asm("" : "+r"(packets_[packet][slot].word[i]));
      });
    }
  }

 private:
  using Frame = FrameOf<Program, V>;
  // It has room for any operand. The words that one leaves unused take no registers.
  static constexpr int kWords = 16;
  using Packet = PacketOf<kWords>;

  template <int kSlot>
  static TORCHOPS_INLINE Format<Program::template kStored<kSlot, kType>, kLanes, kWords> format(
      Slot<kSlot>) {
    return {};
  }

  // Calls body(slot) for each operand that stays in registers.
  template <class Body>
  static TORCHOPS_INLINE void for_held(const Body& body) {
    for_slots<Program, Role::kInput>(body);
    if constexpr (Program::kReadBack >= 0) body(Slot<Program::kReadBack>());
  }

  template <int kSlot>
  TORCHOPS_INLINE bool is_absent(Slot<kSlot>) const {
    return Program::kOptional >> kSlot & 1 && !args_.operands[kSlot].data;
  }

  TORCHOPS_INLINE int lane_step() const { return kIsAligned || !args_.interleaves ? 1 : blockDim.x; }

  // How many of a packet's lanes exist. They are its first ones.
  TORCHOPS_INLINE int lanes(int packet) const {
    if (kIsAligned) return column(packet) < count_ ? kLanes : 0;
    int lanes = 0;
    TORCHOPS_UNROLL
    for (int i = 0; i < kLanes; ++i) lanes += column(packet, i) < count_;
    return lanes;
  }

  template <class Slot>
  TORCHOPS_INLINE char* address(Slot slot, int column) const {
    const Index stride = kIsAligned ? 1 : args_.operands[slot].column_stride;
    char* const first = static_cast<char*>(args_.operands[slot].data) +
                        (row_.offset(slot) + begin_ * stride) * format(slot).kSize;
    return first + column * format(slot).kSize * stride;
  }

  template <class Slot>
  TORCHOPS_INLINE Packet fetch(Slot slot, int packet) const {
    const char* const from = address(slot, column(packet));
    if constexpr (kIsAligned) {
      return lanes(packet) > 0 ? format(slot).load(from) : Packet{};
    } else {
      return format(slot).gather(from, lanes(packet),
                                 args_.operands[slot].column_stride * lane_step());
    }
  }

  template <class Slot>
  TORCHOPS_INLINE void put(Slot slot, int packet, const Packet& stored) const {
    char* const to = address(slot, column(packet));
    if constexpr (kIsAligned) {
      format(slot).store(to, stored);
    } else {
      format(slot).scatter(to, stored, lanes(packet),
                           args_.operands[slot].column_stride * lane_step());
    }
  }

  // Calls body(frame, packet) for each packet that exists. The frame's mask has the lanes that do.
  // Broadcast operands come from the L1 cache each time, and what a body does not read is dead code.
  template <class Body>
  TORCHOPS_INLINE void each(const Body& body) {
    TORCHOPS_UNROLL
    for (int packet = 0; packet < kPackets; ++packet) {
      if (column(packet) >= count_) continue;
      Frame f(params_of<Compute<kType>>(args_));
      f.mask = V::from_bits((1u << lanes(packet)) - 1);
      for_held([&](auto slot) {
        format(slot).decode(packets_[packet][slot], f[slot]);
        if (is_absent(slot)) f[slot] = Compute<kType>(-0.0);
      });
      for_slots<Program, Role::kBroadcast>([&](auto slot) {
        if (args_.operands[slot].data) {
          format(slot).decode(fetch(slot, packet), f[slot]);
        } else {
          f[slot] = static_cast<Compute<kType>>(args_.operands[slot].number);
        }
      });
      body(f, packet);
    }
  }

  const Row& row_;
  const RowArguments<kSlots>& args_;
  const Index begin_;
  const int count_;
  Packet packets_[kPackets][kSlots] = {};
};

}  // namespace torchops::cuda
