// Sizes on which the CPU's selector and its loops agree.
#pragma once

#include "common.h"

namespace torchops::cpu {

constexpr Index kCacheLine = 64;
// How far ahead a run asks for memory, in bytes. A CPU's own prefetcher stops at the end of a page.
constexpr Index kPrefetchDistance = 4096;
// The most elements of a row or a plane that are taken at a time; their broadcast operands stay in
// L1.
constexpr Index kLongestRun = 4096;
// The most elements that the loop for short planes takes at a time, in one plane or in several.
constexpr Index kPlanesRun = 2 * kLongestRun;
// The most columns in a piece of an owned row. See Note [Pieces].
constexpr Index kPiece = 1024;
// The most terms that are added in the compute type before their sum moves on to another.
constexpr Index kChain = 16;
// The widest step of any instruction set. Every step divides it.
constexpr Index kRunMultiple = 64;
// The fewest elements that are worth a thread.
constexpr Index kGrain = 32768;
// The fewest bytes of a result that are streamed past the cache.
constexpr Index kStreamedBytes = 32 << 20;
// The most totals that one task of Sum keeps.
constexpr Index kSumWidth = 256;

}  // namespace torchops::cpu
