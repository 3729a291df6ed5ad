// The inner loop of the vector kernels: a warp streams through evenly spaced packets.
#pragma once

#include "cuda/operands.cuh"

namespace torchops::cuda {

template <class Program>
struct SweepShape {
  static constexpr int inputs = kSlotCount<Program, Role::kInput>;
  static constexpr int room = Program::kLong ? 1 : kPacketsInFlight;
  static constexpr int batch = packets_in_batch(inputs, room);
  // Resident blocks to ask for, which caps the registers where the compiler need not spill.
  static constexpr int sums = kSlotCount<Program, Role::kReduced>;
  static constexpr int in_registers =
      kSlotCount<Program, Role::kBroadcast> + Program::kHoisted + sums;
  static constexpr int blocks = Program::kNeedsRegisters || inputs > 3 || in_registers > 4 ? 2
                                : sums > 0 || inputs > 2 || in_registers > 2               ? 3
                                                                                           : 4;
};

// A kernel sets the broadcast operands in `frame` and prepares it, seeks each streamed operand,
// calls run(), and then finds this thread's share of each reduced output in `sums`.
//
// With kDoublesBatch, loads alone keep memory busy, and nothing is prefetched.
template <class Program, DType kType, bool kDoublesBatch = false>
class Sweep : Operands<Program, kType, VectorArguments<Program>> {
  using Base = Operands<Program, kType, VectorArguments<Program>>;
  using Base::args_, Base::decode, Base::for_present_inputs, Base::format, Base::kSlots;
  using typename Base::Packet;

 public:
  using Base::kLanes;
  using typename Base::V;

  FrameOf<Program, V> frame;
  V sums[kSlots];

  TORCHOPS_INLINE explicit Sweep(const VectorArguments<Program>& args)
      : Base(args), frame(params_of<Compute<kType>>(args)) {
    clear_sums();
  }

  TORCHOPS_INLINE void clear_sums() {
    for_slots<Program, Role::kReduced>([&](auto slot) { sums[slot] = V(0); });
  }

  // This thread's first packet is at element offset(slot) of each operand.
  template <class Offset>
  TORCHOPS_INLINE void seek(const Offset& offset) {
    for_slots<Program, Role::kInput, Role::kOutput>([&](auto slot) {
      start_[slot] =
          static_cast<char*>(args_.operands[slot].data) + offset(slot) * format(slot).kSize;
    });
    for_slots<Program, Role::kMaskIn, Role::kMaskOut>([&](auto slot) {
      start_[slot] = static_cast<char*>(args_.operands[slot].data) + (offset(slot) >> 3);
      first_bit_ = offset(slot) & 7;
    });
  }

  TORCHOPS_INLINE void skip(int elements) {
    for_slots<Program, Role::kInput, Role::kOutput>([&](auto slot) {
      start_[slot] += elements * args_.operands[slot].lane_stride * format(slot).kSize;
    });
    for_slots<Program, Role::kMaskIn, Role::kMaskOut>([&](auto slot) {
      start_[slot] += (first_bit_ + elements) >> 3;
      first_bit_ = (first_bit_ + elements) & 7;
    });
  }

  // Moves on by whole steps, whose bits of a mask may start anywhere.
  TORCHOPS_INLINE void advance(int steps) {
    for_slots<Program, Role::kInput, Role::kOutput>(
        [&](auto slot) { start_[slot] = packet_at(slot, steps); });
    for_slots<Program, Role::kMaskIn, Role::kMaskOut>([&](auto slot) {
      const Index bits = first_bit_ + static_cast<Index>(steps) * args_.operands[slot].step;
      start_[slot] += bits >> 3;
      first_bit_ = bits & 7;
    });
  }

  TORCHOPS_INLINE void prefetch_batch(int first, int end) const {
    TORCHOPS_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (first + i >= end) continue;
      for_present_inputs([&](auto slot) { prefetch(packet_at(slot, first + i)); });
      for_slots<Program, Role::kMaskIn>([&](auto slot) { prefetch(byte_at(slot, first + i)); });
    }
  }

  // Takes `steps` packets, a number that is the same throughout the warp. This thread has `lanes`
  // elements in each but the last, which has `last_lanes`.
  TORCHOPS_INLINE void run(int steps, int lanes, int last_lanes) {
    bool regular = args_.steps_are_aligned && lanes % kLanes == 0;
    for_slots<Program, Role::kInput, Role::kOutput>(
        [&](auto slot) { regular &= format(slot).is_aligned(start_[slot]); });
    for_slots<Program, Role::kMaskIn>([&](auto) { regular &= first_bit_ % kLanes == 0; });

    int step = 0;
    if (__all_sync(kWholeWarp, regular)) {
      step = steps - __any_sync(kWholeWarp, last_lanes % kLanes != 0);
      stream(step, lanes == 0 ? 0 : min(step, steps - (last_lanes < kLanes)));
    }
#pragma unroll 1
    for (; step < steps; ++step) bounds_checked(step, step + 1 < steps ? lanes : last_lanes);
  }

 private:
  static constexpr int kBatch = SweepShape<Program>::batch * (kDoublesBatch ? 2 : 1);

  TORCHOPS_INLINE char* packet_at(int slot, int step) const {
    return start_[slot] + static_cast<Index>(step) * args_.operands[slot].step;
  }

  // A mask's step is in bits; this is for one of whole bytes.
  TORCHOPS_INLINE unsigned char* byte_at(int slot, int step) const {
    return reinterpret_cast<unsigned char*>(start_[slot]) +
           static_cast<Index>(step) * (args_.operands[slot].step >> 3);
  }

  // Whole aligned packets, of which the first `mine` exist for this thread. All loads of a batch
  // go out before its first store, which the compiler cannot arrange, as an output may be an input.
  TORCHOPS_INLINE void stream(int steps, int mine) {
#pragma unroll 1
    for (int first = 0; first < steps; first += kBatch) {
      Packet packets[kBatch][kSlots];
      unsigned bytes[kBatch];
      TORCHOPS_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (first + i >= mine) continue;
        for_present_inputs(
            [&](auto slot) { packets[i][slot] = format(slot).load(packet_at(slot, first + i)); });
        for_slots<Program, Role::kMaskIn>([&](auto slot) { bytes[i] = *byte_at(slot, first + i); });
      }
      // A light pass that only reads is back for its next batch at once, and gains nothing.
      if (!kDoublesBatch && (args_.writes || Program::kSlowToStart))
        prefetch_batch(first + kBatch, mine);
      TORCHOPS_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int step = first + i;
        unsigned bits = 0;
        if (step < mine) {
          decode(packets[i], frame);
          for_slots<Program, Role::kMaskIn>([&](auto) {
            frame.mask = V::from_bits(kLanes == 8 ? bytes[i] : bytes[i] >> first_bit_);
          });
          Program::apply(frame);
          // Even if the mask is absent, as eight predicates cannot be kept across a branch.
          for_slots<Program, Role::kMaskOut>([&](auto) { bits = bits_of<V>(frame.mask); });
          for_slots<Program, Role::kOutput>([&](auto slot) {
            if (!args_.operands[slot].data) return;
            format(slot).store(packet_at(slot, step), format(slot).encode(frame[slot]));
          });
          for_slots<Program, Role::kReduced>(
              [&](auto slot) { sums[slot] = sums[slot] + frame[slot]; });
        }
        for_slots<Program, Role::kMaskOut>([&](auto slot) {
          if (!args_.operands[slot].data) return;
          store_bits(byte_at(slot, step), first_bit_, bits, step < mine);
        });
      }
    }
  }

  // One packet of any length and alignment.
  TORCHOPS_INLINE void bounds_checked(int step, int lanes) {
    unsigned char* byte;
    int bit;
    for_slots<Program, Role::kMaskIn, Role::kMaskOut>([&](auto slot) {
      const Index bits = first_bit_ + static_cast<Index>(step) * args_.operands[slot].step;
      byte = reinterpret_cast<unsigned char*>(start_[slot]) + (bits >> 3);
      bit = bits & 7;
    });

    Packet packets[kSlots];
    for_present_inputs([&](auto slot) {
      packets[slot] =
          format(slot).load(packet_at(slot, step), lanes, args_.operands[slot].lane_stride);
    });
    for_slots<Program, Role::kMaskIn>([&](auto) {
      const unsigned low = lanes > 0 ? byte[0] : 0, high = bit + lanes > 8 ? byte[1] : 0;
      frame.mask = V::from_bits((low | high << 8) >> bit);
    });
    decode(packets, frame);

    Program::apply(frame);

    const unsigned present = (1u << lanes) - 1;
    for_slots<Program, Role::kOutput>([&](auto slot) {
      if (!args_.operands[slot].data) return;
      format(slot).store(packet_at(slot, step), format(slot).encode(frame[slot]), lanes);
    });
    for_slots<Program, Role::kReduced>([&](auto slot) {
      sums[slot] = sums[slot] + select(V::from_bits(present), frame[slot], V(0));
    });
    for_slots<Program, Role::kMaskOut>([&](auto slot) {
      if (!args_.operands[slot].data) return;
      store_bits(byte, bit, V::to_bits(frame.mask) & present, lanes > 0);
    });
  }

  // Called by the whole warp. Bits that do not exist are zero.
  TORCHOPS_INLINE void store_bits(unsigned char* byte, int bit, unsigned bits, bool exists) const {
    if (args_.shares_mask_bytes) {
      const int in_word = reinterpret_cast<unsigned long long>(byte) & 3;
      return set_bits(reinterpret_cast<unsigned*>(byte - in_word), in_word * 8 + bit, bits);
    }
    store_byte<kLanes>(byte, bit, bits, exists);
  }

  char* start_[kSlots];
  int first_bit_;  // of the mask, within its first byte
};

}  // namespace torchops::cuda
