// One pass over memory, described by pointers, sizes and strides.
#pragma once

#include <c10/util/SmallVector.h>
#include <stddef.h>
#include <array>
#include <atomic>
#include <typeinfo>
#include <vector>

#include "program.h"

namespace torchops {

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

constexpr Index ceil_pow2(Index n) { return n > 1 ? 2 * ceil_pow2(ceil_div(n, 2)) : 1; }

constexpr DType compute_type(DType dtype) {
  return dtype == DType::kFloat64 ? dtype : DType::kFloat32;
}

struct Axis {
  Index size;
  std::array<Index, kMaxSlots> stride;  // in elements (bits for a mask); 0 for an absent operand
};

// Fastest first.
using Axes = c10::SmallVector<Axis, 5>;

inline Index extent(const Axes& axes) {
  Index product = 1;
  for (const Axis& axis : axes) product *= axis.size;
  return product;
}

struct Operand {
  void* data = nullptr;  // null when absent
  DType dtype = DType::kFloat32;
  Role role = Role::kUnused;
  Index split_stride = 0;  // for a reduced output, from one split's partial sums to the next's
  double number = -0.0;    // what a broadcast operand reads as when it is absent

  bool is_full() const { return data && (role == Role::kInput || role == Role::kOutput); }
  bool is_broadcast() const { return data && (role == Role::kBroadcast || role == Role::kReduced); }
  bool is_read() const {
    return role == Role::kInput || role == Role::kBroadcast || role == Role::kMaskIn ||
           role == Role::kRowInput;
  }
  bool is_mask() const { return data && (role == Role::kMaskIn || role == Role::kMaskOut); }
};

// What host code knows of a built-in program. Each device finds a kernel by the type's name.
struct ProgramInfo {
  const std::type_info& type;
  const char* header;
  const Role* roles;
  int slots;
  // A more general program, for a CPU that has no kernel of this one; or null. It has each slot
  // that this one uses, in the same place.
  const ProgramInfo* fallback;
  bool is_slow_to_start = false, has_origin = false, approximates = false;  // as in ProgramDefaults
  RowUse row_use = RowUse::kNone;
  bool pairs_lanes = false;
  // For each float type, what cpu::find_kernel has found.
  mutable std::atomic<const void*> on_cpu[4] = {};
};

template <class Program, const ProgramInfo* kFallback = nullptr>
inline constexpr ProgramInfo kProgramInfo{
    typeid(Program),  Program::header,       Program::roles,      Program::kSlots,
    kFallback,        Program::kSlowToStart, Program::kHasOrigin, Program::kApproximates,
    Program::kRowUse, Program::kPairsLanes};

// Note [Reversed passes]
// A pass that reads a tensor from its end meets first what the pass before it left in the cache. It
// also leaves the tensor's start there for the pass after it. So the first of two passes over one
// tensor takes its tasks in reverse, and on a GPU each task's rows too.

struct Call {
  const ProgramInfo* program = nullptr;   // null for a generated one, which comes with its kernel
  const ProgramInfo* backward = nullptr;  // the likely one, which a GPU compiles at the same time
  DType dtype;  // holds any value of any full-size operand; sets the precision of the arithmetic
  int slots;
  std::array<Operand, kMaxSlots> operands;
  std::array<double, kMaxParams> params{};
  Axes axes;
  int device = 0;                 // a GPU's index
  const void* kernel = nullptr;   // of a generated program, for the loop that was chosen
  bool is_sum = false;            // it adds up the partial sums of another call
  bool sum_follows = false;       // the next launch adds up partial sums
  bool finisher_follows = false;  // it is the first of two passes: see Note [Reversed passes]

  void take_slots(const Role* roles, int count) {
    slots = count;
    for (int i = 0; i < slots; ++i) operands[i].role = roles[i];
  }

  // Whether the program sees a slot as integers. See Program::kIntegerSlots.
  bool holds_integers(int slot) const { return !program && is_integer(operands[slot].dtype); }

  bool is_slow_to_start() const { return program && program->is_slow_to_start; }

  RowUse row_use() const { return program ? program->row_use : RowUse::kNone; }
  // The first axis of a row program's call is the row.
  bool is_of_row_program() const { return row_use() != RowUse::kNone; }

  bool has(Role role) const {
    for (int i = 0; i < slots; ++i) {
      if (operands[i].data && operands[i].role == role) return true;
    }
    return false;
  }
  bool has_broadcast() const { return has(Role::kBroadcast) || has(Role::kReduced); }
  bool has_mask() const { return has(Role::kMaskIn) || has(Role::kMaskOut); }
};

// Calls of one generated kernel that are launched together. In each, every full-size operand is
// contiguous, and every broadcast one is a single element.
struct CallList {
  Call first;  // the others differ from it only in what follows
  size_t params_each;
  std::vector<Index> numels;
  std::vector<void*> data;     // first.slots for each call
  std::vector<double> params;  // params_each for each call

  size_t size() const { return numels.size(); }
  void* const* data_of(size_t member) const { return data.data() + member * first.slots; }
  const double* params_of(size_t member) const { return params.data() + member * params_each; }

  // Whether a call, whose axes are collapsed, can be in a list.
  static bool takes(const Call& call) {
    bool fits = call.axes.size() == 1;
    for (int i = 0; i < call.slots; ++i) {
      fits &= call.axes[0].stride[i] == Index{call.operands[i].is_full()};
    }
    return fits;
  }
  void add(const Call& call) {
    numels.push_back(call.axes[0].size);
    for (int i = 0; i < call.slots; ++i) data.push_back(call.operands[i].data);
    params.insert(params.end(), call.params.begin(), call.params.begin() + params_each);
  }
};

}  // namespace torchops
