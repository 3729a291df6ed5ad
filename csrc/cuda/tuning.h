// Sizes on which the GPU's selector, its launcher and its kernels agree.
#pragma once

#include "common.h"

namespace torchops::cuda {

constexpr int kWarp = 32;
constexpr int kBlock = 256;  // threads, unless fewer are forced
constexpr int kWarps = kBlock / kWarp;
// The warps of the flat and planes loops share nothing, and a smaller block frees its place sooner.
constexpr int kPlanesBlock = 128;
// What a thread of a vector kernel loads at once.
constexpr int kPacketBytes = 16;
// What the address of a packet of `lanes` elements must be a multiple of.
constexpr int alignment(DType dtype, int lanes) {
  return lanes * size_of(dtype) < kPacketBytes ? lanes * size_of(dtype) : kPacketBytes;
}
// About this many in flight per thread fill the memory pipeline, and more only scatter the stream
// that DRAM sees.
constexpr int kPacketsInFlight = 4;
// The packets of each input that a thread loads together, if it has registers for `room` of one.
constexpr int packets_in_batch(int inputs, int room = kPacketsInFlight) {
  return inputs == 1 ? room : inputs <= 3 && room > 1 ? room / 2 : 1;
}
// The most packets whose terms a thread adds in a row: 4 per lane keeps a float32 sum to a few
// roundings.
constexpr int chain_length(int lanes) { return 4 * lanes; }
// Of a program that is slow to start: the blocks of the rows kernel that share a multiprocessor,
// and the most chains in a task.
constexpr int kLongBlocks = 2, kMostChains = 7;
// The elements of a short plane that one thread takes, and so the longest such plane.
constexpr int kShortLanes = 8, kShortPlane = kWarp * kShortLanes;
// The elements that a thread of the strided kernel has in flight.
constexpr int kStridedLanes = 4;
// The same for the partial sums of a finishing launch.
constexpr int kFinishBatch = 4;
constexpr int kLargestFinishBlock = 1024;

// The most threads that own a row, or that share a block with other owners.
constexpr int kLargestOwner = 512;
// The most rows whose terms an owner adds to its columns' sums, in a row program.
constexpr int kOwnedChain = 64;

// The most steps of a warp of the list kernel, which share the cost of finding its member.
constexpr int kListRounds = 4;
// The most members of one launch of it, and the words of their rows. Both fit in the 32,764 bytes
// that a kernel's arguments may have.
constexpr int kListMembers = 512, kListWords = 3800;

// The most axes in a plan, outer and inner together. Collapsed axes have two elements or more, so
// a call past the second limit has over 2^32 elements and no two axes that merge.
constexpr int kVectorAxes = 5;
constexpr int kStridedAxes = 32;
// The room for the axes along which owned rows lie. Fewer than 2^31 rows always fit.
TORCHOPS_INLINE constexpr int room_for_axes(int axes) {
  return axes <= kVectorAxes ? kVectorAxes : kStridedAxes;
}

}  // namespace torchops::cuda
