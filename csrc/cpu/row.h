// A row as a row program sees it on a CPU. csrc/row_program.h says what its methods do. Each sweep
// reads the row where it lies, and all but the first find it in the cache.
#pragma once

#include <string.h>

#include <algorithm>

#include "cpu/batch.h"
#include "cpu/streaming.h"
#include "cpu/tuning.h"
#include "row_program.h"

namespace torchops::cpu {

// Evenly spaced rows. Along one, each full-size operand is contiguous in the call's dtype, and each
// broadcast operand or reduced output in the compute type. A reduced output has room for whole
// vectors.
struct Rows {
  Index count, width;
  Index piece;  // the most columns in a piece
  const double* params;
  struct {
    char* data;  // of the first row; null if the operand is absent
    Index step;  // in bytes, from one row to the next
    // The operand's own, which row inputs and outputs keep.
    DType dtype;
    Index column_stride;
    double number;
    bool streams;  // see Note [Streaming stores]; each row then starts a cache line
  } operands[kMaxSlots];
};

using RunRows = void (*)(const Rows& rows);

// Folds a register's lanes into one, a half at a time.
template <class T, int kCount, class Fold>
TORCHOPS_INLINE T folded(const typename VectorOf<T, kCount>::type& lanes, const Fold& fold) {
  if constexpr (kCount == 2) {
    return fold(lanes[0], lanes[1]);
  } else {
    typename VectorOf<T, kCount / 2>::type halves[2];
    memcpy(halves, &lanes, sizeof(lanes));
    return folded<T, kCount / 2>(fold(halves[0], halves[1]), fold);
  }
}

template <class V, class Fold>
TORCHOPS_INLINE auto folded(const V& values, const Fold& fold) {
  return folded<typename V::Scalar, V::Unit::kWidth>(fold(values.part[0], values.part[1]), fold);
}

template <class V>
TORCHOPS_INLINE auto sum_of_lanes(const V& values) {
  return folded(values, [](auto a, auto b) { return a + b; });
}
template <class V>
TORCHOPS_INLINE auto sum_of_lanes(const Both<V>& values) {
  return both(sum_of_lanes(values.first), sum_of_lanes(values.second));
}

template <class Program, class T>
class Row {
  // Two registers, so that a narrow row is not all tail.
  using S = Batch<T, Program::kApproximates, 2>;
  static constexpr int kLanes = S::kLanes;

 public:
  using Scalar = Compute<T>;
  using V = typename S::V;

  class Piece {
   public:
    TORCHOPS_INLINE Piece(const Row& row, Index begin, Index end)
        : row_(row), begin_(begin), end_(end) {}

    template <class Term>
    TORCHOPS_INLINE auto sum(const Term& term) const {
      decltype(term(std::declval<Frame&>())) sums = zero(term);
      row_.template sweep<true>(
          begin_, end_, [&](Frame& f, Index, auto lanes) TORCHOPS_INLINE_LAMBDA {
            sums = sums + (lanes == kLanes ? term(f) : only_where<V>(f.mask, term(f)));
          });
      return sum_of_lanes(sums);
    }

    template <class Term>
    TORCHOPS_INLINE Scalar largest(const Term& term) const {
      V found(scalar::kLowest<Scalar>);
      row_.template sweep<false>(
          begin_, end_, [&](Frame& f, Index, auto lanes) TORCHOPS_INLINE_LAMBDA {
            found = at_least(found, lanes == kLanes ? term(f) : select(f.mask, term(f), found));
          });
      return folded(found, [](auto a, auto b) { return a < b ? b : a; });
    }

   private:
    template <class Term>
    TORCHOPS_INLINE static auto zero(const Term& term) {
      using Terms = decltype(term(std::declval<Frame&>()));
      if constexpr (std::is_same_v<Terms, V>) {
        return V(0);
      } else {
        return Terms{};
      }
    }

    const Row& row_;
    const Index begin_, end_;
  };

  TORCHOPS_INLINE explicit Row(const Rows& rows)
      : rows_(rows),
        width_(rows.width),
        ahead_(
            std::clamp<Index>(rows.width * sizeof(T), kPrefetchDistance, 4 * kPrefetchDistance)) {
    TORCHOPS_UNROLL
    for (int slot = 0; slot < Program::kSlots; ++slot) {
      at_[slot] = rows.operands[slot].data;
      numbers_[slot] = static_cast<Scalar>(rows.operands[slot].number);
      streams_[slot] = rows.operands[slot].streams;
    }
  }

  TORCHOPS_INLINE void advance() {
    TORCHOPS_UNROLL
    for (int slot = 0; slot < Program::kSlots; ++slot) at_[slot] += rows_.operands[slot].step;
  }

  TORCHOPS_INLINE Index width() const { return width_; }
  TORCHOPS_INLINE Scalar param(int i) const { return static_cast<Scalar>(rows_.params[i]); }

  // A chain of pieces is added up before it joins the total.
  template <class OfPiece>
  TORCHOPS_INLINE auto reduce(const OfPiece& of_piece) const {
    decltype(of_piece(std::declval<Piece&>())) total{}, chain{};
    for (Index begin = 0, number = 0; begin < width_; begin += rows_.piece, ++number) {
      Piece piece(*this, begin, std::min(begin + rows_.piece, width_));
      const auto part = of_piece(piece);
      if (number > 0 && number % kChain == 0) total = total + chain;
      chain = number % kChain == 0 ? part : chain + part;
    }
    return width_ > kChain * rows_.piece ? total + chain : chain;
  }

  template <class Term>
  TORCHOPS_INLINE auto sum(const Term& term) const {
    return reduce([&](Piece& piece) TORCHOPS_INLINE_LAMBDA { return piece.sum(term); });
  }

  template <class Written, class Fill>
  TORCHOPS_INLINE void write(Written, const Fill& fill) const {
    sweep<true>(0, width_, [&](Frame& f, Index column, auto lanes) TORCHOPS_INLINE_LAMBDA {
      fill(f);
      for_slots<Program, Role::kOutput>([&](auto slot) TORCHOPS_INLINE_LAMBDA {
        if (!Written::template kHas<decltype(slot)> || !at_[slot]) return;
        T* const to = reinterpret_cast<T*>(at_[slot]) + column;
        if (kCanStream && slot != Program::kReadBack && lanes == kLanes && streams_[slot]) {
          alignas(kCacheLine) T rounded[kLanes];
          S::store(rounded, f[slot]);
          return stream<sizeof(rounded)>(to, rounded);
        }
        prefetch<true>(to);
        store(to, slot == Program::kReadBack ? as_stored(slot, f[slot]) : f[slot], lanes);
      });
      for_slots<Program, Role::kReduced>([&](auto slot) TORCHOPS_INLINE_LAMBDA {
        if (!Written::template kHas<decltype(slot)> || !at_[slot]) return;
        Scalar* const sums = reinterpret_cast<Scalar*>(at_[slot]) + column;
        S::store(sums, S::load(sums) + f[slot]);
      });
    });
  }

  template <int kSlot>
  TORCHOPS_INLINE Scalar read(Slot<kSlot>, Index column = 0) const {
    const auto& operand = rows_.operands[kSlot];
    if (Program::roles[kSlot] == Role::kInput) return reinterpret_cast<T*>(at_[kSlot])[column];
    if (!at_[kSlot]) return numbers_[kSlot];
    return visit_dtype(operand.dtype, [&](auto tag) TORCHOPS_INLINE_LAMBDA {
      const auto* from = reinterpret_cast<typename decltype(tag)::type*>(at_[kSlot]);
      return static_cast<Scalar>(from[column * operand.column_stride]);
    });
  }

  TORCHOPS_INLINE Index read_index(int slot) const { return *reinterpret_cast<Index*>(at_[slot]); }

  template <class Value>
  TORCHOPS_INLINE void store(int slot, Value value) const {
    if (!at_[slot]) return;
    visit_dtype(rows_.operands[slot].dtype, [&](auto tag) TORCHOPS_INLINE_LAMBDA {
      using Stored = typename decltype(tag)::type;
      *reinterpret_cast<Stored*>(at_[slot]) = static_cast<Stored>(value);
    });
  }

  TORCHOPS_INLINE void replace(int slot, Index column, Scalar value) const {
    reinterpret_cast<T*>(at_[slot])[column] = static_cast<T>(value);
  }

  TORCHOPS_INLINE void require(bool, const char*) const {}

 private:
  using Frame = torchops::Frame<V, Program::kSlots>;
  // The number of lanes in a whole vector, as a constant that the compiler can see.
  using AllLanes = std::integral_constant<int, kLanes>;

  // Asks for the memory of a later row, or piece, while this one is computed from the cache.
  template <bool kForWriting>
  TORCHOPS_INLINE void prefetch(const T* vector) const {
    for (size_t byte = 0; byte < kLanes * sizeof(T); byte += kCacheLine) {
      const uintptr_t later = reinterpret_cast<uintptr_t>(vector) + ahead_ + byte;
      __builtin_prefetch(reinterpret_cast<const void*>(later), kForWriting);
    }
  }

  template <class Stored>
  TORCHOPS_INLINE static V load(const Stored* from, AllLanes) {
    return S::load(from);
  }
  template <class Stored>
  TORCHOPS_INLINE static V load(const Stored* from, int lanes) {
    return S::load_first(from, lanes);
  }
  TORCHOPS_INLINE static void store(T* to, const V& values, AllLanes) { S::store(to, values); }
  TORCHOPS_INLINE static void store(T* to, const V& values, int lanes) {
    S::store_first(to, values, lanes);
  }

  // The output may be of a narrower dtype than the buffer from which it is read back.
  TORCHOPS_INLINE V as_stored(int slot, const V& values) const {
    const DType dtype = rows_.operands[slot].dtype;
    if (size_of(dtype) == sizeof(T)) return values;
    return dtype == DType::kBFloat16  ? V::template rounded<DType::kBFloat16>(values)
           : dtype == DType::kFloat16 ? V::template rounded<DType::kFloat16>(values)
                                      : V::template rounded<DType::kFloat32>(values);
  }

  // Calls body(frame, column, lanes) for each vector of these columns. The frame's mask has the
  // lanes that exist. What a body does not read is dead code.
  template <bool kPrefetches, class Body>
  TORCHOPS_INLINE void sweep(Index begin, Index end, const Body& body) const {
    const auto step = [&](Index column, auto lanes) TORCHOPS_INLINE_LAMBDA {
      Frame f;
      f.mask = V::from_bits((uint64_t{1} << lanes) - 1);
      for_slots<Program, Role::kInput, Role::kOutput>([&](auto slot) TORCHOPS_INLINE_LAMBDA {
        constexpr bool kIsInput = Program::roles[decltype(slot)::value] == Role::kInput;
        if (!kIsInput && slot != Program::kReadBack) return;
        const T* const from = reinterpret_cast<T*>(at_[slot]) + column;
        if (kPrefetches && kIsInput) prefetch<false>(from);
        f[slot] = load(from, lanes);
      });
      for_slots<Program, Role::kBroadcast>([&](auto slot) TORCHOPS_INLINE_LAMBDA {
        f[slot] = at_[slot] ? load(reinterpret_cast<Scalar*>(at_[slot]) + column, lanes)
                            : V(numbers_[slot]);
      });
      body(f, column, lanes);
    };
    for (; begin + kLanes <= end; begin += kLanes) step(begin, AllLanes());
    if (begin < end) step(begin, static_cast<int>(end - begin));
  }

  const Rows& rows_;
  const Index width_, ahead_;
  char* at_[Program::kSlots];  // each operand's row
  // Copies from rows_, which the compiler would read again after each store of a vector.
  Scalar numbers_[Program::kSlots];
  bool streams_[Program::kSlots];
};

template <class Program, class T>
__attribute__((flatten)) void run_rows(const Rows& rows) {
  Row<Program, T> row(rows);
  for (Index i = 0; i < rows.count; ++i, row.advance()) Program::run(row);
}

}  // namespace torchops::cpu
