// The flat loop when no broadcast operand is a tensor: each warp loads a few packets, computes,
// stores and is gone. With no sum and no table to find its place in, it asks for memory within a
// few instructions of its start.
#pragma once

#include "cuda/operands.cuh"

namespace torchops::cuda {

template <class Program, DType kType>
class Flat : Operands<Program, kType, FlatArguments<Program::kSlots, Compute<kType>>> {
  using Base = Operands<Program, kType, FlatArguments<Program::kSlots, Compute<kType>>>;
  using Base::args_, Base::decode, Base::for_present_inputs, Base::kSlots;
  using typename Base::Packet;
  using typename Base::V;

 public:
  using Base::format, Base::kLanes;
  static constexpr int kWidth = kWarp * kLanes;
  static constexpr int kSteps = packets_in_batch(kSlotCount<Program, Role::kInput>);

  // `first` is this thread's first element.
  TORCHOPS_INLINE Flat(const FlatArguments<kSlots, Compute<kType>>& args, Index first)
      : Base(args), first_(first), frame_(args.params) {
    for_slots<Program, Role::kBroadcast>(
        [&](auto slot) { frame_[slot] = args.operands[slot].number; });
    Program::prepare(frame_);
  }

  // For cuda/list.cuh, whose broadcast operands are tensors of one element.
  TORCHOPS_INLINE void load_scalars() {
    for_slots<Program, Role::kBroadcast>([&](auto slot) {
      constexpr DType kStored = Program::template kStored<decltype(slot)::value, kType>;
      const Element element = Element::fetch<true>(args_.operands[slot].data, kStored, 0);
      set_constant<Program>(slot, frame_[slot], element, kStored);
    });
    Program::prepare(frame_);
  }
  TORCHOPS_INLINE void advance(int elements) { first_ += elements; }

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
  TORCHOPS_INLINE void bounds_checked() {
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
  struct Loaded {
    Packet packets[kSlots];
    unsigned byte;  // of the mask
  };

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

  TORCHOPS_INLINE void apply(const Loaded& loaded) {
    decode(loaded.packets, frame_);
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

  Index first_;
  FrameOf<Program, V> frame_;
};

template <class Program, DType kType>
__global__ void __launch_bounds__(kBlock, Program::kNeedsRegisters ? 2 : 4)
    flat_kernel(const __grid_constant__ FlatArguments<Program::kSlots, Compute<kType>> args) {
  using F = Flat<Program, kType>;
  constexpr int kElements = F::kSteps * F::kWidth;
  const Index begin = (static_cast<Index>(blockIdx.x) * blockDim.y + threadIdx.y) * kElements;
  const bool regular = begin + kElements <= args.aligned;

  F flat(args, begin + threadIdx.x * F::kLanes);
  // The first blocks may have to wait, and bounds-checked packets are loaded one after another.
  if (!regular || blockIdx.x < args.first_wave) flat.prefetch_all();
  await_earlier_kernels(/*sum_follows=*/false);
  regular ? flat.stream() : flat.bounds_checked();
}

}  // namespace torchops::cuda
