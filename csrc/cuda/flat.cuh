// The flat loop when no side operand is a tensor: each warp loads a few packets, computes, stores
// and is gone. With no sum and no table to find its place in, it asks for memory within a few
// instructions of its start.
#pragma once

#include "cuda/arguments.h"
#include "cuda/packet.cuh"

namespace torchops::cuda {

template <class Program, DType kType>
class Flat {
 public:
  static constexpr int kSlots = Program::kSlots;
  static constexpr int kLanes = kPacketBytes / size_of(kType), kWidth = kWarp * kLanes;
  static constexpr int kSteps = flat_steps(kSlotCount<Program, Role::kInput>);

  // `first` is this thread's first element.
  TORCHOPS_INLINE Flat(const FlatArguments<kSlots>& args, Index first)
      : args_(args), first_(first), frame_(args.params) {
    for_slots<Program, Role::kSide>([&](auto slot) { frame_[slot] = args.operands[slot].number; });
    Program::prepare(frame_);
  }

  TORCHOPS_INLINE void prefetch_all() const {
#pragma unroll 1
    for (int step = 0; step < kSteps && lanes_at(step) > 0; ++step) {
      for_present_inputs([&](auto slot) { prefetch(strided_at(slot, step)); });
    }
  }

  // For a warp whose packets are all whole and aligned.
  TORCHOPS_INLINE void stream() {
    Loaded loaded[kSteps];
    TORCHOPS_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      for_present_inputs(
          [&](auto slot) { loaded[step].packets[slot] = format(slot).load(at(slot, step)); });
      for_slots<Program, Role::kMaskIn>(
          [&](auto slot) { loaded[step].byte = *byte_at(slot, step); });
    }
    constexpr int kCopies = Program::kLong ? 1 : kSteps;
#pragma unroll kCopies
    for (int step = 0; step < kSteps; ++step) {
      apply(loaded[0]);
      // Moving up keeps them in registers even where the loop is not unrolled.
      TORCHOPS_UNROLL
      for (int i = 1; i < kSteps; ++i) loaded[i - 1] = loaded[i];
      store(step, kLanes,
            [&](auto slot, const Packet& packet) { format(slot).store(at(slot, step), packet); });
    }
  }

  // For any other.
  TORCHOPS_INLINE void guarded() {
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step) {
      const int lanes = lanes_at(step);
      Loaded loaded;
      for_present_inputs([&](auto slot) {
        const int stride = args_.operands[slot].lane_stride;
        loaded.packets[slot] = format(slot).load(strided_at(slot, step), lanes, stride);
      });
      for_slots<Program, Role::kMaskIn>(
          [&](auto slot) { loaded.byte = lanes > 0 ? *byte_at(slot, step) : 0; });
      apply(loaded);
      store(step, lanes, [&](auto slot, const Packet& packet) {
        format(slot).store(at(slot, step), packet, lanes);
      });
    }
  }

 private:
  using V = Lanes<Thread<float>, kLanes, kType != DType::kFloat32 && Program::kApproximates>;
  struct Loaded {
    Packet packets[kSlots];
    unsigned byte;  // of the mask
  };

  template <int kSlot>
  static TORCHOPS_INLINE Format<Program::template kStored<kSlot, kType>, kLanes> format(
      Slot<kSlot>) {
    return {};
  }
  static TORCHOPS_INLINE int first_bit() { return threadIdx.x * kLanes % 8; }

  TORCHOPS_INLINE int lanes_at(int step) const {
    return lanes_of<kLanes>(args_.numel - first_ - step * kWidth);
  }
  template <int kSlot>
  TORCHOPS_INLINE char* at(Slot<kSlot> slot, int step) const {
    return static_cast<char*>(args_.operands[kSlot].data) +
           (first_ + step * kWidth) * format(slot).kSize;
  }
  // An input may be one value, as the gradient of a sum is.
  template <int kSlot>
  TORCHOPS_INLINE const char* strided_at(Slot<kSlot> slot, int step) const {
    const auto& input = args_.operands[kSlot];
    return input.lane_stride ? at(slot, step) : static_cast<char*>(input.data);
  }
  TORCHOPS_INLINE unsigned char* byte_at(int slot, int step) const {
    return static_cast<unsigned char*>(args_.operands[slot].data) + (first_ >> 3) +
           step * kWidth / 8;
  }
  template <class Body>
  TORCHOPS_INLINE void for_present_inputs(const Body& body) const {
    for_slots<Program, Role::kInput>([&](auto slot) {
      if (!(Program::kOptional >> slot & 1) || args_.operands[slot].data) body(slot);
    });
  }

  TORCHOPS_INLINE void apply(const Loaded& loaded) {
    for_slots<Program, Role::kInput>([&](auto slot) { frame_[slot] = -0.0f; });
    for_present_inputs([&](auto slot) { format(slot).decode(loaded.packets[slot], frame_[slot]); });
    for_slots<Program, Role::kMaskIn>(
        [&](auto) { frame_.mask = V::from_bits(loaded.byte >> first_bit()); });
    Program::apply(frame_);
  }

  template <class Put>
  TORCHOPS_INLINE void store(int step, int lanes, const Put& put) {
    for_slots<Program, Role::kOutput>([&](auto slot) {
      if (args_.operands[slot].data) put(slot, format(slot).encode(frame_[slot]));
    });
    for_slots<Program, Role::kMaskOut>([&](auto slot) {
      if (!args_.operands[slot].data) return;
      const unsigned bits = V::to_bits(frame_.mask) & ((1u << lanes) - 1);
      store_byte<kLanes>(byte_at(slot, step), first_bit(), bits, lanes > 0);
    });
  }

  const FlatArguments<kSlots>& args_;
  const Index first_;
  FrameOf<Program, V> frame_;
};

template <class Program, DType kType>
__global__ void __launch_bounds__(kBlock, Program::kCrowded ? 2 : 4)
    flat_kernel(const __grid_constant__ FlatArguments<Program::kSlots> args) {
  using F = Flat<Program, kType>;
  constexpr int kElements = F::kSteps * F::kWidth;
  const Index begin = (static_cast<Index>(blockIdx.x) * blockDim.y + threadIdx.y) * kElements;
  const bool regular = begin + kElements <= args.aligned;

  F flat(args, begin + threadIdx.x * F::kLanes);
  // The first blocks may have to wait, and guarded packets are loaded one after another.
  if (!regular || blockIdx.x < args.early_blocks) flat.prefetch_all();
  await_earlier_kernels();
  regular ? flat.stream() : flat.guarded();
}

}  // namespace torchops::cuda
