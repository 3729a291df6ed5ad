// Where a loop and a program meet. A program is all that a loop knows of the work: a role for each
// slot, and apply(), which fills the slots that are written from those that are read.
#pragma once

#include "math/integers.h"

namespace torchops {

// The loop fills the slots that the program reads, and stores those that it writes.
template <class Floats, int kSlots>
struct Frame {
  using V = Floats;

  V slot[kSlots];
  typename V::Mask mask;
  typename V::Scalar params[kMaxParams];

  Frame() = default;
  template <class Number>
  TORCHOPS_INLINE explicit Frame(const Number* numbers) {
    TORCHOPS_UNROLL
    for (int i = 0; i < kMaxParams; ++i) params[i] = static_cast<typename V::Scalar>(numbers[i]);
  }
  TORCHOPS_INLINE V& operator[](int i) { return slot[i]; }
};

// What a program need not say. It must have kSlots, roles and apply(), and a built-in one also has
// `header`, the file that NVRTC includes for it.
struct ProgramDefaults {
  // Whether it has approximations that may be shorter for 16-bit results.
  static constexpr bool kApproximates = false;
  // Whether its arithmetic is long enough to keep a GPU busy while the next loads arrive.
  static constexpr bool kLong = false;
  // Whether many values are alive at once, as in a derived backward, and need a GPU's registers.
  static constexpr bool kNeedsRegisters = false;
  // Whether each output is an input, its negative or zero, and so needs no rounding.
  static constexpr bool kOnlySelects = false;
  // Whether a task has much to set up, such as several broadcast operands. A GPU then takes long
  // tasks, and both devices have a loop for short planes.
  static constexpr bool kSlowToStart = false;
  // Whether it is Moments, which the loop must give an origin.
  static constexpr bool kHasOrigin = false;
  // The inputs that may be absent, one bit per slot.
  static constexpr unsigned long long kOptional = 0;
  // Whether an operand may be of an integer type, which the loop converts to floats and back.
  static constexpr bool kTakesIntegers = false;
  // The slots that hold integers as integers, one bit each. kStored has their dtypes.
  static constexpr unsigned long long kIntegerSlots = 0;
  // The dtype of a full-size operand, in a call of dtype kCall.
  template <int kSlot, DType kCall>
  static constexpr DType kStored = kCall;

  // These three are for row programs: see csrc/row_program.h.
  static constexpr RowUse kRowUse = RowUse::kNone;
  // The output that later sweeps read, as it was stored; or -1.
  static constexpr int kReadBack = -1;
  // Whether it calls turn(), for which lanes must be neighbours in the row.
  static constexpr bool kPairsLanes = false;

  // prepare() runs whenever the broadcast operands have changed. It leaves what depends on them
  // alone in kHoisted more slots, after the operands'.
  static constexpr int kHoisted = 0;
  template <class F>
  static TORCHOPS_INLINE void prepare(F&) {}
};

template <class Program, class Slot>
constexpr bool kHoldsIntegers = Program::kIntegerSlots >> Slot::value & 1;

// The frame of a program with integer slots. `frame[Slot<i>()]` has the type that slot i holds.
template <class Program, class V>
struct FrameWithIntegers : Frame<V, Program::kSlots + Program::kHoisted> {
  using Base = Frame<V, Program::kSlots + Program::kHoisted>;
  using Base::Base, Base::operator[];

  Integers<int, V> narrow[Program::kSlots];
  Integers<long long, V> wide[Program::kSlots];

  template <int kSlot>
  TORCHOPS_INLINE auto& operator[](Slot<kSlot>) {
    if constexpr (!kHoldsIntegers<Program, Slot<kSlot>>) {
      return this->slot[kSlot];
    } else if constexpr (Program::dtypes[kSlot] == DType::kInt64) {
      return wide[kSlot];
    } else {
      return narrow[kSlot];
    }
  }
};

template <class Program, class V>
using FrameOf = Choose<Program::kIntegerSlots != 0, FrameWithIntegers<Program, V>,
                       Frame<V, Program::kSlots + Program::kHoisted>>;

// Adds up the partial sums that another program's loop left.
struct Sum : ProgramDefaults {
  static constexpr auto header = "program.h";
  enum : int { kTerms, kTotal, kSlots };
  static constexpr Role roles[kSlots] = {Role::kInput, Role::kReduced};

  template <class V>
  static TORCHOPS_INLINE void apply(Frame<V, kSlots>& f) {
    f[kTotal] = f[kTerms];
  }
};

// Note [Origins]
// A variance that is found from the sums of x and of x^2 cancels when the mean is far from zero. So
// Moments sums the distances from an origin. Each task of a loop has its own: the mean of a sample,
// which is the first 1/32 or more of the task's elements. That lies within sqrt(32) deviations of
// the task's mean whatever the data, so at most five bits cancel, and usually none.
//
// The loop finds the origin by running the program on the sample, from an origin of zero. It then
// leaves the origin and the number of elements beside the task's two partial sums.
struct Moments : ProgramDefaults {
  static constexpr auto header = "program.h";
  static constexpr bool kSlowToStart = true, kHasOrigin = true;
  static constexpr int kSampleRatio = 32;
  enum : int { kX, kOrigin, kSum, kSquares, kSlots };
  static constexpr Role roles[kSlots] = {Role::kInput, Role::kBroadcast, Role::kReduced,
                                         Role::kReduced};
  // The values that a task leaves, in their order in memory.
  enum : int { kSumField, kSquaresField, kOriginField, kCountField, kFields };

  template <class V>
  static TORCHOPS_INLINE void apply(Frame<V, kSlots>& f) {
    const V distance = f[kX] - f[kOrigin];
    f[kSum] = distance;
    f[kSquares] = distance * distance;
  }
};

// A program for full-size operands of several dtypes, which are listed by slot.
template <class Program, DType... kTypes>
struct Mixed : Program {
  static constexpr DType dtypes[] = {kTypes...};
  template <int kSlot, DType>
  static constexpr DType kStored = dtypes[kSlot];
};

// A program with one copy of its code, which is called for each register in turn. It is
// for formulas that would take minutes to compile if unrolled.
template <class Program>
struct Compact : Program {
  static_assert(Program::kHoisted == 0);

  template <class F>
  static TORCHOPS_INLINE void apply(F& f) {
    using V = typename F::V;
    FrameOf<Program, Lanes<typename V::Unit, 1, V::kCoarse>> one;
    TORCHOPS_UNROLL
    for (int i = 0; i < kMaxParams; ++i) one.params[i] = f.params[i];
    TORCHOPS_UNROLL
    for (int i = 0; i < V::kParts; ++i) {
      for_slots<Program, Role::kInput, Role::kBroadcast>(
          [&](auto slot) { one[slot].part[0] = f[slot].part[i]; });
      call(one);
      for_slots<Program, Role::kOutput, Role::kReduced>(
          [&](auto slot) { f[slot].part[i] = one[slot].part[0]; });
    }
  }

 private:
  template <class F>
  static TORCHOPS_OUTLINE void call(F& f) {
    Program::apply(f);
  }
};

}  // namespace torchops
