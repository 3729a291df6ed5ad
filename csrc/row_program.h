// A row program is for work in which each element needs its whole row, as in a layer norm. It runs
// on the loop of owned rows, which gives each row to one owner: a CPU's thread, or some of a GPU's.
//
// In place of apply() it has run(row), which reads as the formula does. A term is a function of a
// Frame, in which the loop has put the inputs and the broadcast operands of some columns.
//
//   row.sum(term)                    the row's sum of a term, or of Both of two terms
//   row.reduce(of_piece)             any other total; see Note [Pieces]
//   row.write(Slots<...>(), fill)    stores what `fill` leaves in these outputs of a frame, or adds
//                                    it to a column's sum if the output is reduced
//   row.read(slot, column = 0)       one element of an input, or the value of a row input
//   row.read_index(slot)             the value of a row input of int64
//   row.store(slot, value)           sets a row output
//   row.replace(slot, column, value) sets one element of an output that has been written
//   row.width(), row.param(i)
//   row.require(condition, message)  on a GPU, an assertion; a CPU's caller must have checked
//
// Note [Pieces]
// A piece is as much of a row as one thread has at hand, so it can be gone over twice at no cost in
// memory traffic. It has sum(term) and largest(term). `of_piece` makes a total of one piece, and
// the loop adds up these totals. A total's `+` must commute, and its default value must add
// nothing.
#pragma once

#include "program.h"

namespace torchops {

template <unsigned long long kBits>
struct SlotSet {
  template <class Slot>
  static constexpr bool kHas = kBits >> Slot::value & 1;
};
template <int... kSlots>
using Slots = SlotSet<((1ull << kSlots) | ...)>;

// Two terms, or their sums.
template <class T>
struct Both {
  T first = 0, second = 0;

  friend TORCHOPS_INLINE Both operator+(const Both& a, const Both& b) {
    return {a.first + b.first, a.second + b.second};
  }
};

template <class T>
TORCHOPS_INLINE Both<T> both(const T& first, const T& second) {
  return {first, second};
}

// A term with zeros in the lanes that lie past the row's end.
template <class V>
TORCHOPS_INLINE V only_where(const typename V::Mask& present, const V& term) {
  return select(present, term, V(0));
}
template <class V>
TORCHOPS_INLINE Both<V> only_where(const typename V::Mask& present, const Both<V>& terms) {
  return {only_where(present, terms.first), only_where(present, terms.second)};
}

// Maths on a row's totals.
namespace scalar {

template <class T>
constexpr T kLowest = sizeof(T) == 4 ? -0x1.fffffep127 : -0x1.fffffffffffffp1023;

// A NaN may be passed over.
template <class T>
TORCHOPS_INLINE T larger(T a, T b) {
#ifdef __CUDACC__
  return ::fmax(a, b);
#else
  return a < b ? b : a;
#endif
}

#ifdef __CUDACC__
using ::exp, ::log, ::rsqrt;
#else
inline float exp(float x) { return __builtin_expf(x); }
inline double exp(double x) { return __builtin_exp(x); }
inline float log(float x) { return __builtin_logf(x); }
inline double log(double x) { return __builtin_log(x); }
inline float rsqrt(float x) { return 1 / __builtin_sqrtf(x); }
inline double rsqrt(double x) { return 1 / __builtin_sqrt(x); }
#endif

}  // namespace scalar
}  // namespace torchops
