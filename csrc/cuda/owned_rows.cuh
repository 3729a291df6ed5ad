// The loop of owned rows. A block is a few owners, one under another, each with a row in registers
// and, beside it, the sums of its columns. The blocks take turns at the rows, so that together they
// move through memory as one stream.
#pragma once

#include "cuda/row.cuh"

namespace torchops::cuda {

// An elementwise program as a row program. The broadcast operands and reduced outputs in the slots
// kPerRow have one value for each row.
template <class Program, unsigned long long kPerRow>
struct ByRows : Program {
  struct Roles {
    constexpr Role operator[](int slot) const {
      const Role role = Program::roles[slot];
      if (!(kPerRow >> slot & 1)) return role;
      return role == Role::kBroadcast ? Role::kRowInput : Role::kRowOutput;
    }
  };
  static constexpr Roles roles{};

  template <class Row>
  static TORCHOPS_INLINE void run(Row& row) {
    FrameOf<Program, typename Row::V> own;
    for_slots<ByRows, Role::kRowInput>([&](auto slot) {
      auto value = own[slot].part[0];
      row.read_into(slot, value);
      own[slot] = value;
    });
    typename Row::Scalar sums[Program::kSlots] = {};
    row.write(SlotSet<~0ull>(), [&](auto& f) {
      const auto present = f.mask;
      for_slots<ByRows, Role::kRowInput>([&](auto slot) { f[slot] = own[slot]; });
      Program::prepare(f);
      Program::apply(f);
      for_slots<ByRows, Role::kRowOutput>(
          [&](auto slot) { sums[slot] += sum_of_lanes(only_where(present, f[slot])); });
    });
    for_slots<ByRows, Role::kRowOutput>([&](auto slot) { row.store_sum(slot, sums[slot]); });
  }
};

template <class Program, class Shape>
using AsRowProgram =
    Choose<Program::kRowUse == RowUse::kNone, ByRows<Program, Shape::kPerRow>, Program>;

// Adds up the sums that a block's owners have of one packet. Calls store(thread, lane, sum) for
// each of those columns, in one thread of the block.
template <int kThreads, class V, class Store>
TORCHOPS_INLINE void add_up_columns(V sums, typename V::Scalar* exchange, const Store& store) {
  TORCHOPS_UNROLL
  for (int apart = kThreads; apart < kWarp; apart *= 2) {
    sums = sums + exchanged(kWholeWarp, sums, apart);
  }
  const int thread = threadIdx.y * kThreads + threadIdx.x, threads = kThreads * blockDim.y;
  TORCHOPS_UNROLL
  for (int i = 0; i < V::kParts; ++i) exchange[thread * V::kParts + i] = sums.part[i];
  __syncthreads();
  const int apart = max(kThreads, kWarp) * V::kParts;
#pragma unroll 1
  for (int i = thread; i < kThreads * V::kParts; i += threads) {
    typename V::Scalar sum = 0;
#pragma unroll 4
    for (int at = i; at < threads * V::kParts; at += apart) sum += exchange[at];
    store(i / V::kParts, i % V::kParts, sum);
  }
  __syncthreads();
}

// For an owner that has had one row fewer than its block's first. The result does not depend on
// this. But if the warps of a block have passed different numbers of barriers, compute-sanitizer
// can lose track of the later ones, and report races across them.
template <class Program, class Shape, class Team>
TORCHOPS_INLINE void pass_barriers_of_a_row(const Team& owner) {
  if constexpr (Shape::kThreads > kWarp) {
    if (Program::kRowUse == RowUse::kSeveralSweeps) owner.sync();
    for_slots<Program, Role::kRowOutput>([&](auto slot) {
      if (Shape::has(slot)) owner.sync();
    });
  }
}

// Resident blocks of the largest size to ask for, which sets the registers of a thread.
template <class Program, class Shape>
constexpr int kOwnedRowsBlocks =
    kSumsColumns<Program, Shape> || !Shape::kIsAligned || Program::kNeedsRegisters ? 1 : 2;

template <class Given, class Shape, DType kType>
__global__ void __launch_bounds__(kLargestOwner,
                                  kOwnedRowsBlocks<AsRowProgram<Given, Shape>, Shape>)
    owned_rows_kernel(
        const __grid_constant__ RowArguments<Given::kSlots, room_for_axes(Shape::kAxes)> args) {
  using Program = AsRowProgram<Given, Shape>;
  using R = Row<Program, Shape, kType>;
  using Whole = typename R::Whole;
  using Place = typename Whole::Row;
  constexpr bool kSums = kSumsColumns<Program, Shape>;

  // A task's number is (group * splits + split) * tiles + tile.
  unsigned tile = blockIdx.x, split = divide(tile, args.tiles);
  const unsigned group = divide(split, args.splits);
  const unsigned top = group * args.group_rows, bottom = top + args.group_rows;
  const unsigned first = top + split * blockDim.y + threadIdx.y;
  const unsigned apart = static_cast<unsigned>(args.splits.size) * blockDim.y;
  const Index left = Index{tile} * Whole::kLength;

  // The sums leave room for few threads, whose own loads keep memory busy only if they are many.
  // Prefetching so much would crowd the L2 cache.
  constexpr int kMostPrefetched = 6 * kPacketBytes;
  const auto prefetch_row = [&](unsigned row) {
    if (!kSums || Whole::bytes() > kMostPrefetched || row >= bottom) return;
    const Place place(args, row);
    Whole(place, left, args.width).prefetch();
    for_slots<Program, Role::kRowInput>([&](auto slot) {
      if (Shape::has(slot)) prefetch(place.address(slot));
    });
  };
  prefetch_row(first);
  await_earlier_kernels(/*ours_follows=*/false);

  typename R::Team owner;
  typename R::Sums sums;
  TORCHOPS_UNROLL
  for (auto& of_packet : sums) {
    for_slots<Program, Role::kReduced>([&](auto slot) { of_packet[slot] = Compute<kType>(0); });
  }
  unsigned number = first;
#pragma unroll 1
  for (; owner.template goes_on<Shape::kHolds>(number < bottom); number += apart) {
    const Place place(args, number);
    R row(place, tile, owner, sums);
    prefetch_row(number + apart);
    Program::run(row);
  }

  if (args.sum_follows) let_next_kernel_start();  // as a long task ends, and not as it starts

  if constexpr (kSums) {
    if (number - threadIdx.y < bottom) pass_barriers_of_a_row<Program, Shape>(owner);
    __shared__ __align__(kPacketBytes) Compute<kType> exchange[kLargestOwner * Whole::kLanes];
    const Place place(args, top);
    const Whole piece(place, left, args.width);
    for_slots<Program, Role::kReduced>([&](auto slot) {
      const auto& output = args.operands[slot];
      if (!Shape::has(slot)) return;
      TORCHOPS_UNROLL
      for (int packet = 0; packet < Shape::kPackets; ++packet) {
        add_up_columns<Shape::kThreads>(
            sums[packet][slot], exchange, [&](int thread, int lane, Compute<kType> sum) {
              const Index column = left + piece.column(packet, lane, thread);
              if (column >= args.width) return;
              Element::store(place.address(slot, column) + split * output.split_stride,
                             output.dtype, 0, sum);
            });
      }
    });
  }
}

}  // namespace torchops::cuda
