#include "plan/bands.h"

#include <algorithm>

#include "plan/plan.h"

namespace torchops {
namespace {

// The bytes of each operand that a thread takes at a time. Those of a backward then fit in L2.
constexpr Index kBytesAtOnce = 128 << 10;
// A band with repeats, such as a channel, lies in pieces. Memory is slow to deliver short pieces,
// so a thread takes more neighbours at a time, as many as fit in its share of L3.
constexpr Index kBytesInPieces = 2 << 20, kShortestPiece = 8 << 10;

// Whether each plane, or each block of rows, lies within one band.
bool fits(const Plan& plan, const Bands& bands) {
  if (!plan.outer_is_fastest) return bands.length % extent(plan.inner) == 0;
  return bands.repeats == 1 && bands.length % plan.block_length() == 0;
}

}  // namespace

Index bands_at_once(const Bands& bands, const Plan& first, const Plan& second, DType dtype,
                    int threads) {
  const Index piece = bands.length * size_of(dtype);
  const Index bytes = bands.repeats > 1 ? kBytesInPieces : kBytesAtOnce;
  const Index at_once = std::max<Index>(1, bytes / (bands.repeats * piece));
  if (bands.count <= threads * at_once || !fits(first, bands) || !fits(second, bands)) return 0;
  if (bands.repeats > 1 && at_once * piece < kShortestPiece) return 0;
  // A band has one thread, so with few bands some threads would be idle.
  const Index idle = round_up(bands.count, threads) - bands.count;
  return 4 * idle <= bands.count ? at_once : 0;
}

}  // namespace torchops
