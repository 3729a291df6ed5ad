// How a GPU divides a call of the loop of owned rows.
#include <algorithm>
#include <climits>
#include <cstdint>
#include <stdexcept>

#include "cuda/tuning.h"
#include "plan/tables.h"

namespace torchops {
namespace {

using namespace cuda;

int count(const Call& call, const Plan& plan, Role role) {
  int found = 0;
  for (int i = 0; i < call.slots; ++i) {
    found += call.operands[i].role == role && !(plan.shape.per_row >> i & 1);
  }
  return found;
}

// The most packets of each input that a thread has registers for. Outputs count whether they are
// present or not, so that the order of a sum does not depend on which gradients are wanted.
Index most_packets(const Call& call, const Plan& plan, Index lanes) {
  constexpr Index kRegisters = 32, kRegistersWithSums = 88;
  const int sums = count(call, plan, Role::kReduced);
  Index bytes = sums * lanes * size_of(compute_type(call.dtype));
  for (int i = 0; i < call.slots; ++i) {
    const Operand& operand = call.operands[i];
    if (operand.role != Role::kInput) continue;
    bytes += operand.data ? lanes * size_of(operand.dtype) : kPacketBytes;
  }
  // An outer product has no full-size input, but its result takes a packet's registers too.
  const Index room =
      (sums ? kRegistersWithSums : kRegisters) * 4 / std::max<Index>(bytes, kPacketBytes);
  // An elementwise program may need many registers of its own.
  if (call.row_use() == RowUse::kNone) return room >= 4 ? 2 : 1;
  // With no totals to share, a wider owner is better, as it reads whole cache lines.
  if (call.row_use() == RowUse::kNoTotals && !sums) return 1;
  return std::clamp<Index>(room, 1, kPacketsInFlight);
}

// Calls body(slot) for each present operand that is read or written in packets.
template <class Body>
void for_packet_operands(const Call& call, const Plan& plan, const Body& body) {
  for (int i = 0; i < call.slots; ++i) {
    const Operand& operand = call.operands[i];
    const bool by_column = operand.data && operand.role == Role::kBroadcast;
    if ((operand.is_full() || by_column) && !(plan.shape.per_row >> i & 1)) body(i);
  }
}

// Sets how a row's elements make packets. Which thread has an element depends on strides alone, and
// not on addresses, since it sets the order of the row's sums.
void choose_access(const Call& call, Plan& plan, Index lanes, bool by_elements) {
  RowShape& shape = plan.shape;
  bool starts_aligned = true, rows_are_whole = true, rows_are_in_step = true;
  for_packet_operands(call, plan, [&](int slot) {
    const Operand& operand = call.operands[slot];
    shape.strided |= uint64_t{call.axes[0].stride[slot] != 1} << slot;
    starts_aligned &=
        reinterpret_cast<uintptr_t>(operand.data) % alignment(operand.dtype, lanes) == 0;
    for (size_t axis = 1; axis < call.axes.size(); ++axis) {
      rows_are_whole &= call.axes[axis].stride[slot] % lanes == 0;
      rows_are_in_step &= (call.axes[axis].stride[slot] - call.axes[axis].stride[0]) % lanes == 0;
    }
  });
  const bool is_whole = !shape.strided && rows_are_whole && plan.width % lanes == 0;
  shape.peels = !is_whole && !shape.holds && !shape.strided && rows_are_in_step &&
                plan.width >= kWarp * lanes;
  shape.is_aligned = (is_whole || shape.peels) && starts_aligned && !by_elements;
  shape.interleaves = !is_whole && !shape.peels && !(call.program && call.program->pairs_lanes);
}

// The rows of a block with sums, which fills a multiprocessor. A wave of blocks takes as long as an
// owner's rows and one start, so there is usually one wave.
Index long_chunk(const Call& call, const Plan& plan, Index owners, int multiprocessors) {
  constexpr Index kStart = 3;  // in rows
  const Index rows = extent(plan.inner), lanes = kPacketBytes / size_of(call.dtype);
  const Index most = call.row_use() == RowUse::kNone ? chain_length(lanes) : kOwnedChain;
  const Index wave = multiprocessors * (kLargestOwner / plan.block);
  const Index tiles = extent(plan.outer) / plan.width * ceil_div(plan.width, plan.across);
  const Index fewest = ceil_div(tiles * ceil_div(rows, owners * most), wave);
  Index best = 1, shortest = LLONG_MAX;
  for (Index waves = fewest; waves < fewest + 4; ++waves) {
    const Index chunk = std::max(owners, ceil_div(rows, waves * wave / tiles));
    if (const Index time = waves * (ceil_div(chunk, owners) + kStart); time < shortest) {
      shortest = time;
      best = chunk;
    }
  }
  return best;
}

}  // namespace

Plan plan_owned_rows_on_gpu(const Call& call, const Forced& forced, int multiprocessors) {
  Plan plan = as_owned_rows(call);
  RowShape& shape = plan.shape;
  shape.axes = std::max<int>(call.axes.size() - 1, 1);
  if (plan.numel / plan.width > INT_MAX) {
    throw std::runtime_error("torchops: on CUDA a call must have fewer than 2^31 rows");
  }
  for (int i = 0; i < call.slots; ++i)
    shape.present |= uint64_t{call.operands[i].data != nullptr} << i;

  // An owner is the fewest threads that can hold a row, so that each has most loads in flight.
  const Index lanes = kPacketBytes / size_of(call.dtype), packets = ceil_div(plan.width, lanes);
  const Index most = most_packets(call, plan, lanes);
  const RowUse use = call.row_use();
  const bool may_tile = use == RowUse::kNone || use == RowUse::kNoTotals;
  // Narrow tiles let a block have many rows, and so leave few partial sums of columns.
  const bool has_sums = count(call, plan, Role::kReduced) > 0;
  const Index widest = !may_tile                          ? kLargestOwner
                       : has_sums && use != RowUse::kNone ? kWarp
                                                          : kBlock;
  const Index largest = forced.block_size ? forced.block_size : widest;
  shape.holds = may_tile || (use == RowUse::kSeveralSweeps && packets <= most * largest);
  const Index tiles = may_tile ? ceil_div(packets, most * largest) : 1;
  Index threads = ceil_div(packets, tiles * most);
  // A row that is not held has several pieces for each thread, which share the cost of its totals.
  if (!shape.holds && threads < 4 * largest) {
    const bool writes = count(call, plan, Role::kOutput) > 0;
    threads = std::min<Index>(threads, writes ? kBlock : kPlanesBlock);
  }
  // An owner's load should fill a cache line, or half of one if that leaves fewer threads idle.
  threads = std::clamp(threads, std::min<Index>(packets, packets % 8 == 0 ? 8 : 4), largest);
  threads = threads <= kWarp ? ceil_pow2(threads) : round_up(threads, kWarp);
  shape.packets = shape.holds ? ceil_div(packets, tiles * threads) : most;
  plan.across = may_tile ? shape.packets * threads * lanes : plan.width;
  shape.sure =
      shape.holds ? (plan.width - (plan.tiles() - 1) * plan.across) / (threads * lanes) : 0;
  choose_access(call, plan, lanes, /*by_elements=*/forced.loop == Loop::kStrided);

  // Without sums, blocks are small and brief, so that they drain evenly.
  const bool sums = shape.holds && has_sums;
  const Index usual = sums ? kLargestOwner : threads > kWarp ? threads : kPlanesBlock;
  const Index block = forced.block_size ? std::min(usual, largest) : usual;
  const Index needed = round_up(extent(plan.inner) * threads, kWarp);
  const Index owners = std::max<Index>(1, std::min(block, needed) / threads);
  shape.threads = threads;
  plan.block = owners * threads;
  plan.chunk = sums ? long_chunk(call, plan, owners, multiprocessors) : owners * (may_tile ? 2 : 1);
  return plan;
}

}  // namespace torchops
