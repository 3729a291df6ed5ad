// The loop of owned rows. A block is a few owners, one under another, which go down a chunk of rows
// together. Each keeps its row in registers and, beside it, the sums of its columns.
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
    for_slots<ByRows, Role::kRowOutput>([&](auto slot) { row.store(slot, row.add_up(sums[slot])); });
  }
};

template <class Program, class Shape>
using AsRowProgram =
    Choose<Program::kRowUse == RowUse::kNone, ByRows<Program, Shape::kPerRow>, Program>;

// Adds up the sums that a block's owners have of one packet. Calls store(thread, lane, sum) for each
// of those columns, in one thread of the block.
template <class V, class Store>
TORCHOPS_INLINE void add_up_columns(V sums, const Store& store) {
  __shared__ __align__(kPacketBytes) typename V::Scalar exchange[kLargestOwner * V::kParts];
#pragma unroll 1
  for (int apart = blockDim.x; apart < kWarp; apart *= 2) {
    sums = sums + exchanged(kWholeWarp, sums, apart);
  }
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, threads = blockDim.x * blockDim.y;
  TORCHOPS_UNROLL
  for (int i = 0; i < V::kParts; ++i) exchange[thread * V::kParts + i] = sums.part[i];
  __syncthreads();
  const int apart = max(blockDim.x, kWarp) * V::kParts;
#pragma unroll 1
  for (int i = thread; i < blockDim.x * V::kParts; i += threads) {
    typename V::Scalar sum = 0;
#pragma unroll 4
    for (int at = i; at < threads * V::kParts; at += apart) sum += exchange[at];
    store(i / V::kParts, i % V::kParts, sum);
  }
  __syncthreads();
}

// Resident blocks of the largest size to ask for, which sets the registers of a thread.
template <class Program, class Shape>
constexpr int kOwnedRowsBlocks =
    kSumsColumns<Program, Shape> || !Shape::kIsAligned || Program::kNeedsRegisters ? 1 : 2;

template <class Given, class Shape, DType kType>
__global__ void __launch_bounds__(kLargestOwner,
                                  kOwnedRowsBlocks<AsRowProgram<Given, Shape>, Shape>)
    owned_rows_kernel(const __grid_constant__ RowArguments<Given::kSlots> args) {
  using Program = AsRowProgram<Given, Shape>;
  using R = Row<Program, Shape, kType>;
  using Whole = typename R::Whole;
  using Place = typename Whole::Row;
  constexpr bool kSums = kSumsColumns<Program, Shape>;

  // A task's number is (group * splits + split) * tiles + tile.
  unsigned tile = blockIdx.x, split = divide(tile, args.tiles);
  const unsigned group = divide(split, args.splits);
  const Index top = group * args.group_rows + split * args.chunk;
  const Index bottom = min(top + args.chunk, (group + 1) * args.group_rows);
  const Index left = Index{tile} * Whole::length();

  // The sums leave room for few threads, whose own loads would not keep memory busy.
  const auto prefetch_row = [&](Index row) {
    if (!kSums || row >= bottom) return;
    const Place place(args, row);
    Whole(place, left, args.width).prefetch();
    for_slots<Program, Role::kRowInput>([&](auto slot) {
      constexpr int kSize = size_of(Program::template kStored<decltype(slot)::value, kType>);
      const char* const data = static_cast<char*>(args.operands[slot].data);
      if (data) prefetch(data + place.offset(slot) * kSize);
    });
  };
  prefetch_row(top + threadIdx.y);
  await_earlier_kernels(args.sum_follows);

  typename R::Team owner;
  typename R::Sums sums;
  TORCHOPS_UNROLL
  for (auto& of_packet : sums) {
    for_slots<Program, Role::kReduced>([&](auto slot) { of_packet[slot] = Compute<kType>(0); });
  }
#pragma unroll 1
  for (Index number = top + threadIdx.y; number < bottom; number += blockDim.y) {
    const Place place(args, number);
    R row(place, tile, owner, sums);
    prefetch_row(number + blockDim.y);
    Program::run(row);
  }

  if constexpr (kSums) {
    const Place place(args, top);
    const Whole piece(place, left, args.width);
    for_slots<Program, Role::kReduced>([&](auto slot) {
      const auto& output = args.operands[slot];
      if (!output.data) return;
      TORCHOPS_UNROLL
      for (int packet = 0; packet < Shape::kPackets; ++packet) {
        add_up_columns(sums[packet][slot], [&](int thread, int lane, Compute<kType> sum) {
          const Index column = left + piece.column(packet, lane, thread);
          if (column >= args.width) return;
          Element::store(output.data, Program::template kStored<decltype(slot)::value, kType>,
                         place.offset(slot, column) + split * output.split_stride, sum);
        });
      }
    });
  }
}

}  // namespace torchops::cuda
