// What one thread has of a row: a few packets of each input, in registers. See Note [Pieces].
#pragma once

#include "cuda/arguments.h"
#include "cuda/packet.cuh"
#include "row_program.h"

namespace torchops::cuda {

// What a kernel is compiled for besides its program. RowShape in plan/row_shape.h has the meanings.
template <int kItsThreads, int kItsPackets, int kItsSure, int kItsAxes, bool kItHolds,
          bool kItIsAligned, bool kItPeels, bool kItInterleaves, unsigned long long kItsPresent,
          unsigned long long kItsStrided, unsigned long long kItsPerRow>
struct FixedShape {
  static constexpr int kThreads = kItsThreads, kPackets = kItsPackets, kSure = kItsSure;
  static constexpr int kAxes = kItsAxes;
  static constexpr bool kHolds = kItHolds, kIsAligned = kItIsAligned, kPeels = kItPeels;
  static constexpr bool kInterleaves = kItInterleaves;
  static constexpr unsigned long long kStrided = kItsStrided, kPerRow = kItsPerRow;
  // For the few elements at either end of a peeled row.
  using Edge =
      FixedShape<kThreads, 1, 0, kAxes, false, false, false, false, kItsPresent, 0, kPerRow>;

  static TORCHOPS_INLINE constexpr bool has(int slot) { return kItsPresent >> slot & 1; }
};

// Where a row lies in each operand.
template <int kSlots, int kAxes>
class Place {
 public:
  using Args = RowArguments<kSlots, room_for_axes(kAxes)>;
  const Args& args;

  TORCHOPS_INLINE Place(const Args& args, unsigned row) : args(args) {
    TORCHOPS_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) {
      coordinates_[axis] = row;
      if (axis + 1 < kAxes) row = divide(coordinates_[axis], args.axes[axis]);
    }
  }

  TORCHOPS_INLINE char* address(int slot, Index column = 0) const {
    char* address = args.operands[slot].data + column * args.operands[slot].column_stride;
    TORCHOPS_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) {
      address += coordinates_[axis] * args.operands[slot].stride[axis];
    }
    return address;
  }

  // What an absent operand reads as.
  template <class T>
  TORCHOPS_INLINE T number(int slot) const {
    return sizeof(T) == 8 ? T(args.operands[slot].number) : T(args.operands[slot].single);
  }

 private:
  unsigned coordinates_[kAxes];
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

// The owner's threads share some neighbouring columns, and take turns at their packets. If they
// are aligned, a packet is one load. Otherwise its elements are loaded one by one, and usually lie
// an owner's threads apart, so that those loads coalesce too.
template <class Program, class Shape, DType kType>
class Piece {
  static constexpr int kPackets = Shape::kPackets, kThreads = Shape::kThreads;
  static constexpr bool kIsAligned = Shape::kIsAligned;
  static constexpr int kLaneStep = Shape::kInterleaves ? kThreads : 1;  // in columns

 public:
  static constexpr int kSlots = Program::kSlots, kLanes = kPacketBytes / size_of(kType);
  using V = LanesOf<Program, kType, kLanes>;
  using Row = Place<kSlots, Shape::kAxes>;
  static constexpr int kLength = kPackets * kLanes * kThreads;

  // The columns from `begin` on, for kLength or until `end`.
  TORCHOPS_INLINE Piece(const Row& row, Index begin, Index end)
      : row_(row), args_(row.args), count_(min(end - begin, Index{kLength})) {
    const auto find = [&](auto slot) {
      first_[slot] = row.address(slot) + (begin + column(0)) * column_stride(slot);
    };
    for_slots<Program, Role::kInput, Role::kOutput>(find);
    for_slots<Program, Role::kBroadcast>(find);
  }

  // A lane's column, counted from the piece's first.
  TORCHOPS_INLINE int column(int packet, int lane = 0, int thread = threadIdx.x) const {
    const int first = thread * (Shape::kInterleaves ? 1 : kLanes);
    return packet * kLanes * kThreads + first + lane * kLaneStep;
  }

  // Starts to load the inputs, and with kReadsBack the output that the program reads back.
  template <bool kReadsBack = false>
  TORCHOPS_INLINE void load() {
    TORCHOPS_UNROLL
    for (int packet = 0; packet < kPackets; ++packet) {
      for_held([&](auto slot) {
        if (slot == Program::kReadBack ? kReadsBack : Shape::has(slot)) {
          packets_[packet][slot] = fetch(slot, packet);
        }
      });
    }
  }

  // Of all its inputs together.
  static TORCHOPS_INLINE int bytes() {
    int bytes = 0;
    for_slots<Program, Role::kInput>([&](auto slot) { bytes += format(slot).kBytes; });
    return kPackets * bytes;
  }

  TORCHOPS_INLINE void prefetch() const {
    TORCHOPS_UNROLL
    for (int packet = 0; packet < kPackets; ++packet) {
      for_slots<Program, Role::kInput>([&](auto slot) {
        // A lane that differs by thread, so that interleaved threads reach all of a packet's lines.
        const int lane = kIsAligned ? 0 : threadIdx.x % kLanes;
        if (!Shape::has(slot) || lanes(packet) <= lane) return;
        cuda::prefetch(address(slot, packet) + lane * kLaneStep * column_stride(slot));
      });
    }
  }

  template <class Term>
  TORCHOPS_INLINE auto sum(const Term& term) {
    decltype(sum_of_lanes(term(*static_cast<Frame*>(nullptr)))) total{};
    each([&](Frame& f, int packet) {
      const auto part = sum_of_lanes(only_where<V>(f.mask, term(f)));
      total = packet == 0 ? part : total + part;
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
          if (Shape::has(slot)) put(slot, packet, stored);
        }
      });
      for_slots<Program, Role::kReduced>([&](auto slot) {
        if (Written::template kHas<decltype(slot)> && Shape::has(slot)) add(slot, packet, f[slot]);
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
        for (int i = 0; i < format(slot).kWords; ++i)
          asm("" : "+r"(packets_[packet][slot].word[i]));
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

  // How many of a packet's lanes exist. They are its first ones.
  TORCHOPS_INLINE int lanes(int packet) const {
    if (packet < Shape::kSure) return kLanes;
    if (kIsAligned) return column(packet) < count_ ? kLanes : 0;
    return min(max(count_ - column(packet) + kLaneStep - 1, 0) / kLaneStep, kLanes);
  }

  template <class Slot>
  TORCHOPS_INLINE Index column_stride(Slot slot) const {
    return Shape::kStrided >> slot & 1 ? args_.operands[slot].column_stride : format(slot).kSize;
  }

  template <class Slot>
  TORCHOPS_INLINE char* address(Slot slot, int packet) const {
    return first_[slot] + packet * kLanes * kThreads * column_stride(slot);
  }

  template <class Slot>
  TORCHOPS_INLINE Packet fetch(Slot slot, int packet) const {
    const char* const from = address(slot, packet);
    if constexpr (kIsAligned) {
      return lanes(packet) > 0 ? format(slot).load(from) : Packet{};
    } else {
      return format(slot).gather(from, lanes(packet), column_stride(slot) * kLaneStep);
    }
  }

  template <class Slot>
  TORCHOPS_INLINE void put(Slot slot, int packet, const Packet& stored) const {
    char* const to = address(slot, packet);
    if constexpr (kIsAligned) {
      format(slot).store(to, stored);
    } else {
      format(slot).scatter(to, stored, lanes(packet), column_stride(slot) * kLaneStep);
    }
  }

  // Calls body(frame, packet) for each packet that exists. The frame's mask has the lanes that do.
  // Broadcast operands come from the L1 cache each time, and what a body does not read is dead
  // code.
  template <class Body>
  TORCHOPS_INLINE void each(const Body& body) {
    TORCHOPS_UNROLL
    for (int packet = 0; packet < kPackets; ++packet) {
      if (lanes(packet) == 0) continue;
      Frame f(params_of<Compute<kType>>(args_));
      f.mask = V::from_bits(kIsAligned ? ~0u : (1u << lanes(packet)) - 1);
      for_held([&](auto slot) {
        format(slot).decode(packets_[packet][slot], f[slot]);
        if (!Shape::has(slot)) f[slot] = Compute<kType>(-0.0);
      });
      for_slots<Program, Role::kBroadcast>([&](auto slot) {
        if (Shape::has(slot)) {
          format(slot).decode(fetch(slot, packet), f[slot]);
        } else {
          f[slot] = row_.template number<Compute<kType>>(slot);
        }
      });
      body(f, packet);
    }
  }

  const Row& row_;
  const typename Row::Args& args_;
  const int count_;
  char* first_[kSlots];  // where this thread's first packet is
  Packet packets_[kPackets][kSlots] = {};
};

}  // namespace torchops::cuda
