// The part of a set that one thread copies to shared memory. See Note [On chip].
#pragma once

#include "cuda/operands.cuh"

namespace torchops::cuda {

// Starts to copy a packet to shared memory, which takes no registers.
TORCHOPS_INLINE void start_copy(void* to, const void* from) {
  const unsigned shared = __cvta_generic_to_shared(to);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared), "l"(from) : "memory");
}
TORCHOPS_INLINE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A warp's packets all lie in one slice, and the threads of a slice take turns at its packets. A
// thread reads back only what it has copied, so it waits for no other. The inputs are those of the
// program First.
template <class First, DType kType>
class Staged {
  static constexpr int kLanes = kPacketBytes / size_of(kType);
  using F = Format<kType, kLanes>;

 public:
  // `warp` numbers the cluster's warps that run the passes. The last few may have no packets.
  TORCHOPS_INLINE Staged(const OnChipArguments& chip, Index set, unsigned warp)
      : chip_(chip),
        start_(set * chip.length +
               min(warp, chip.warps_of_set - 1) / chip.warps_of_slice * chip.plane.size),
        first_(warp % chip.warps_of_slice * kWarp + threadIdx.x),
        apart_(chip.warps_of_slice * kWarp),
        steps_(warp < chip.warps_of_set ? (chip.packets + apart_ - 1 - first_) / apart_ : 0) {}

  // The number of this thread's packets of each input.
  TORCHOPS_INLINE int steps() const { return steps_; }

  // Where a packet starts, among the elements of a full-size operand.
  TORCHOPS_INLINE Index position(int step) const {
    unsigned within = (first_ + step * apart_) * kLanes;
    const unsigned repeat = divide(within, chip_.plane);
    return start_ + repeat * chip_.repeat_stride + within;
  }

  // The packets are there after await_copies().
  TORCHOPS_INLINE void start_loads(const VectorArguments<First>& args) const {
#pragma unroll 2
    for (int step = 0; step < steps_; ++step) {
      for_slots<First, Role::kInput>([&](auto slot) {
        const char* const data = static_cast<char*>(args.operands[slot].data);
        const char* const from = data + position(step) * F::kSize;
        if (F::is_aligned(data)) {
          start_copy(place(slot, step), from);
        } else {
          F::store(place(slot, step), F::load(from, kLanes, 1));
        }
      });
    }
  }

  // A frame with the slice's broadcast operands, but for those in the slots kLater.
  template <class Program, unsigned kLater = 0>
  TORCHOPS_INLINE auto frame(const VectorArguments<Program>& args) const {
    FrameOf<Program, LanesOf<Program, kType, kLanes>> frame(params_of<Compute<kType>>(args));
    Index within = start_, offsets[Program::kSlots];
    find_outer<Program>(args, divide(within, args.axes[0]), offsets);
    load_broadcast<Program, kLater>(args, offsets, frame);
    return frame;
  }

  // Applies a program to the first `steps` packets, and calls after(step) for each.
  template <class Program, class Frame, class After>
  TORCHOPS_INLINE void run(Frame& frame, int steps, const After& after) const {
    Program::prepare(frame);
#pragma unroll 2
    for (int step = 0; step < steps; ++step) {
      for_slots<First, Role::kInput>(
          [&](auto slot) { F::decode(F::load(place(slot, step)), frame[slot]); });
      Program::apply(frame);
      after(step);
    }
  }

 private:
  // In shared memory. Neighbouring threads' packets are neighbours there, so no banks conflict.
  template <int kSlot>
  TORCHOPS_INLINE char* place(Slot<kSlot>, int step) const {
    extern __shared__ __align__(kPacketBytes) char packets[];
    const int row = step * kSlotCount<First, Role::kInput> + kSlotCount<First, Role::kInput, kSlot>;
    return packets + ((row * (blockDim.y - 1) + threadIdx.y) * kWarp + threadIdx.x) * kPacketBytes;
  }

  const OnChipArguments& chip_;
  const Index start_;             // the position of the slice's first element
  const unsigned first_, apart_;  // among the slice's packets
  const int steps_;
};

}  // namespace torchops::cuda
