// A call and its plan, as a kernel receives them.
#pragma once

#include "cuda/tuning.h"
#include "program.h"

namespace torchops::cuda {

// n / size as a multiplication and a shift, for n below 2^63 (Granlund and Montgomery, 1994).
struct Divisor {
  Index size;
  unsigned long long multiplier;
  int shift;
};

template <int kAxes>
struct Argument {
  void* data;
  DType dtype;
  // For the vector kernels: elements from one lane to the next, which is 1 or 0, and bytes (bits
  // for a mask) from one of a thread's packets to the next.
  int lane_stride, step;
  Index split_stride;
  double number;
  Index stride[kAxes];
};

// The operands come last, so the arguments for any number of slots are a prefix of those for
// kMaxSlots, and one launcher serves every program.
template <int kSlots, int kAxes>
struct Arguments {
  Index outer, inner, numel, chunk;
  // A task's number is split * tiles + tile, or, if the inner axes are fastest, tile * splits +
  // split.
  Divisor tasks_per_row;
  int across;
  bool outer_is_fastest;
  bool has_blocks;           // see Note [Blocks of rows]
  bool packets_are_uniform;  // in rows: no broadcast operand varies within a packet
  bool shares_mask_bytes;
  bool steps_are_aligned;  // every packet of a thread is contiguous, and aligned if its first is
  bool writes;             // some full-size output is present
  bool sum_follows;        // see Note [Programmatic dependent launch]
  bool finisher_follows;   // the same, but it is let in only as a long task ends
  bool reverses;           // see Note [Reversed passes]
  int inner_rank, rank;    // the inner axes come first
  Divisor axes[kAxes];
  // In the compute type, since a kernel that is short of registers would convert them at each use.
  union {
    float singles[kMaxParams];
    double doubles[kMaxParams];
  };
  Argument<kAxes> operands[kSlots];
};

template <class Program>
using VectorArguments = Arguments<Program::kSlots, kVectorAxes>;

// How the warps of a cluster share a set. See Note [On chip].
struct OnChipArguments {
  Index length;         // from one set's start to the next's
  Index repeat_stride;  // the same for the planes of a slice
  Divisor plane;
  unsigned packets;  // of a slice
  unsigned warps_of_slice, warps_of_set, blocks;
  int jobs;               // the finisher's first ones, which have a result for each set
  bool finisher_follows;  // for the others; see Note [Programmatic dependent launch]
};

// Those of the loop of owned rows. The rows are numbered along `axes`, and make groups, each of
// which has sums of its own. Strides are in bytes.
template <int kSlots, int kAxes>
struct RowArguments {
  Index width;
  unsigned group_rows;
  Divisor tiles, splits;
  bool sum_follows;
  union {
    float singles[kMaxParams];
    double doubles[kMaxParams];
  };
  Divisor axes[kAxes];
  struct {
    char* data;
    double number;
    float single;  // the same number
    DType dtype;
    Index column_stride, split_stride;
    Index stride[kAxes];
  } operands[kSlots];
};

// All that the flat kernel reads, with numbers in the compute type. Each cache line of arguments
// delays a kernel's first warps.
template <int kSlots, class T>
struct FlatArguments {
  Index numel;
  Index aligned;  // numel if all full-size operands are contiguous and aligned to packets, else 0
  // About as many blocks as start at once. See Note [Programmatic dependent launch].
  unsigned first_wave;
  T params[kMaxParams];
  struct {
    void* data;
    T number;
    int lane_stride;
  } operands[kSlots];
};

// The members of one launch of the list kernel. Each has a row of words: its number of elements,
// the address of each slot, and then its parameters in the compute type.
union ListWord {
  Index numel;
  void* data;
};
struct ListArguments {
  int members, row_words, params;
  int rounds;  // the steps that a warp takes
  unsigned first_block[kListMembers];
  ListWord rows[kListWords];
};

#ifdef __CUDACC__

template <class T, class Args>
TORCHOPS_INLINE const T* params_of(const Args& args) {
  if constexpr (sizeof(T) == 4) {
    return args.singles;
  } else {
    return args.doubles;
  }
}

// Only a program that is slow to start can be a first pass, so the others need not ask.
template <class Program, class Args>
TORCHOPS_INLINE bool reverses(const Args& args) {
  return Program::kSlowToStart && args.reverses;
}

// The block's number among the tasks.
template <class Program, class Args>
TORCHOPS_INLINE unsigned block_of(const Args& args) {
  return reverses<Program>(args) ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
}

// Writes what Note [Origins] asks of a loop, beside the partial sum at offset `at`.
template <class Args, class T>
TORCHOPS_INLINE void store_origin(const Args& args, Index at, T origin, int count) {
  T* const fields = static_cast<T*>(args.operands[Moments::kSum].data) + at;
  fields[Moments::kOriginField] = origin;
  fields[Moments::kCountField] = count;
}

// Returns n / divisor, and leaves the remainder in n.
TORCHOPS_INLINE Index divide(Index& n, const Divisor& divisor) {
  const auto wide = static_cast<unsigned long long>(n);
  const auto quotient =
      static_cast<Index>((__umul64hi(wide, divisor.multiplier) + wide) >> divisor.shift);
  n -= quotient * divisor.size;
  return quotient;
}

// The same with fewer instructions, if n and the divisor are below 2^31.
TORCHOPS_INLINE unsigned divide(unsigned& n, const Divisor& divisor) {
  const unsigned quotient = (__umulhi(n, (divisor.multiplier >> 32) + 1) + n) >> divisor.shift;
  n -= quotient * static_cast<unsigned>(divisor.size);
  return quotient;
}

// Calls body(axis, coordinate) for the outer position `index`.
template <class Args, class Body>
TORCHOPS_INLINE void for_outer_axes(const Args& args, Index index, const Body& body) {
#pragma unroll 1
  for (int axis = args.inner_rank; axis < args.rank; ++axis) {
    Index coordinate = index;
    if (axis + 1 < args.rank) index = divide(coordinate, args.axes[axis]);
    body(axis, coordinate);
  }
}

template <class Args>
TORCHOPS_INLINE Index outer_offset(const Args& args, int slot, Index index) {
  Index offset = 0;
  for_outer_axes(args, index, [&](int axis, Index coordinate) {
    offset += coordinate * args.operands[slot].stride[axis];
  });
  return offset;
}

template <class Program, class Body>
TORCHOPS_INLINE void for_used_slots(const Body& body) {
  for_slots<Program, Role::kInput, Role::kOutput>(body);
  for_slots<Program, Role::kMaskIn, Role::kMaskOut>(body);
  for_slots<Program, Role::kBroadcast, Role::kReduced>(body);
}

// Sets each operand's offset, in elements, of the outer position `index`.
template <class Program, class Args>
TORCHOPS_INLINE void find_outer(const Args& args, Index index, Index (&offsets)[Program::kSlots]) {
  for_used_slots<Program>([&](auto slot) { offsets[slot] = 0; });
  for_outer_axes(args, index, [&](int axis, Index coordinate) {
    for_used_slots<Program>(
        [&](auto slot) { offsets[slot] += coordinate * args.operands[slot].stride[axis]; });
  });
}

#endif

}  // namespace torchops::cuda
