// The planes loop for rows that start at any address, such as the halves of a packed gate of odd
// width. Their operands are out of step with one another, so no thread has a packet of all of them.
//
// Here a thread's lanes lie a warp apart. Each load or store is of one element per thread, and the
// warp's are adjacent, so they coalesce at any alignment. There are no broadcast tensors and no
// masks.
#pragma once

#include "cuda/operands.cuh"

namespace torchops::cuda {

// One warp's chunk of a row. Positions count from the chunk's nominal start.
template <class Program, DType kType>
class Interleaved : Operands<Program, kType, VectorArguments<Program>> {
  using Base = Operands<Program, kType, VectorArguments<Program>>;
  using Base::args_, Base::for_present_inputs, Base::kLanes, Base::kSlots;
  using T = Compute<kType>;
  static constexpr int kWidth = kWarp * kLanes;
  static constexpr int kSectorBytes = 32;  // the unit in which the L2 cache is written

 public:
  TORCHOPS_INLINE Interleaved(const VectorArguments<Program>& args, Index row, Index split)
      : Base(args), frame_(params_of<T>(args)) {
    Index origin[kSlots];
    find_outer<Program>(args, row, origin);
    const Index begin = split * args.chunk;
    for_slots<Program, Role::kInput, Role::kOutput>([&](auto slot) {
      start_[slot] = static_cast<char*>(args.operands[slot].data) +
                     (origin[slot] + begin) * size_of(dtype(slot));
    });

    // All chunks of a row move back by the same few elements, so that one output is written in
    // whole sectors. The row's own ends stay where they are.
    for_slots<Program, Role::kOutput>([&](auto slot) {
      if (!args.operands[slot].data) return;
      const int past = reinterpret_cast<unsigned long long>(start_[slot]) % kSectorBytes;
      first_ = -past / size_of(dtype(slot));
    });
    begin_ = split == 0 ? 0 : first_;
    end_ = args.inner - begin <= args.chunk ? args.inner - begin : args.chunk + first_;

    for_slots<Program, Role::kBroadcast>(
        [&](auto slot) { frame_[slot] = static_cast<T>(args.operands[slot].number); });
    Program::prepare(frame_);
  }

  TORCHOPS_INLINE void run() {
    prefetch_step(first_);
    await_earlier_kernels(/*sum_follows=*/false);
#pragma unroll 1
    for (int first = first_; first < end_; first += kWidth) step(first);
  }

 private:
  template <int kSlot>
  static TORCHOPS_INLINE constexpr DType dtype(Slot<kSlot>) {
    return Program::template kStored<kSlot, kType>;
  }
  template <int kSlot>
  TORCHOPS_INLINE char* at(Slot<kSlot> slot, int position) const {
    return start_[kSlot] + position * size_of(dtype(slot));
  }

  TORCHOPS_INLINE void prefetch_step(int first) const {
    const int position = max(first + static_cast<int>(threadIdx.x) * kLanes, begin_);
    if (position < end_) for_present_inputs([&](auto slot) { prefetch(at(slot, position)); });
  }

  // The kWidth elements from `first`.
  TORCHOPS_INLINE void step(int first) {
    const int own = first + threadIdx.x;
    const auto for_lanes = [&](const auto& body) {
      TORCHOPS_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if ((i > 0 || own >= begin_) && i * kWarp < end_ - own) body(i);
      }
    };

    Element elements[kSlots][kLanes] = {};
    for_present_inputs([&](auto slot) {
      const char* from = at(slot, own);
      for_lanes(
          [&](int i) { elements[slot][i] = Element::fetch<true>(from, dtype(slot), i * kWarp); });
    });
    prefetch_step(first + kWidth);

    for_slots<Program, Role::kInput>([&](auto slot) { frame_[slot] = T(-0.0); });
    for_present_inputs([&](auto slot) {
      TORCHOPS_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        elements[slot][i].template decode_to<true>(frame_[slot].part[i], dtype(slot));
      }
    });
    Program::apply(frame_);

    for_slots<Program, Role::kOutput>([&](auto slot) {
      if (!args_.operands[slot].data) return;
      char* to = at(slot, own);
      for_lanes(
          [&](int i) { Element::store<true>(to, dtype(slot), i * kWarp, frame_[slot].part[i]); });
    });
  }

  FrameOf<Program, typename Base::V> frame_;
  char* start_[kSlots];
  int first_ = 0;    // where the first step starts
  int begin_, end_;  // the elements that are this warp's
};

template <class Program, DType kType>
__global__ void __launch_bounds__(kBlock, Program::kNeedsRegisters ? 2 : 4)
    interleaved_kernel(const __grid_constant__ VectorArguments<Program> args) {
  Index split = static_cast<Index>(blockIdx.x) * blockDim.y + threadIdx.y;
  const Index row = divide(split, args.tasks_per_row);
  if (row < args.outer) Interleaved<Program, kType>(args, row, split).run();
}

}  // namespace torchops::cuda
