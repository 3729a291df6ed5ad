// A row as a row program sees it on a GPU. csrc/row_program.h says what its methods do.
#pragma once

#include "cuda/owner.cuh"
#include "cuda/piece.cuh"

// The driver's function behind assert(). That macro takes no message, and NDEBUG would remove it.
extern "C" __device__ void __assertfail(const char* message, const char* file, unsigned line,
                                        const char* function, size_t character_size);

namespace torchops::cuda {

// Only an owner that holds its columns in registers can keep their sums there too.
template <class Program, class Shape>
constexpr bool kSumsColumns = Shape::kHolds && kSlotCount<Program, Role::kReduced> > 0;

template <class Program, class Shape, DType kType>
class Row {
 public:
  using Scalar = Compute<kType>;
  using Whole = Piece<Program, Shape, kType>;
  using V = typename Whole::V;
  using Sums = V[Shape::kPackets][Program::kSlots];
  using Team = Owner<Shape::kThreads, kSumsColumns<Program, Shape>>;

  // One tile of the row. If the owner holds that, this starts to load it.
  TORCHOPS_INLINE Row(const typename Whole::Row& place, unsigned tile, Team& owner, Sums& sums)
      : place_(place),
        args_(place.args),
        tile_(tile),
        owner_(owner),
        sums_(sums),
        held_(place, Index{tile} * Whole::kLength, args_.width) {
    if constexpr (Shape::kHolds) held_.load();
  }

  TORCHOPS_INLINE Index width() const { return args_.width; }
  TORCHOPS_INLINE Scalar param(int i) const { return params_of<Scalar>(args_)[i]; }

  template <class OfPiece>
  TORCHOPS_INLINE auto reduce(const OfPiece& of_piece) {
    decltype(of_piece(held_)) part{};
    for_pieces([&](auto& piece) {
      const auto next = of_piece(piece);
      part = Shape::kHolds ? next : part + next;
    });
    return owner_.add_up(part);
  }

  template <class Term>
  TORCHOPS_INLINE auto sum(const Term& term) {
    return reduce([&](auto& piece) { return piece.sum(term); });
  }

  template <class Written, class Fill>
  TORCHOPS_INLINE void write(Written, const Fill& fill) {
    for_pieces([&](auto& piece) {
      piece.template write<Written>(fill, [&](auto slot, int packet, const V& terms) {
        if constexpr (Shape::kHolds) sums_[packet][slot] = sums_[packet][slot] + terms;
      });
    });
  }

  template <class Slot>
  TORCHOPS_INLINE Scalar read(Slot slot, Index column = 0) const {
    Scalar value;
    read_into(slot, value, column);
    return value;
  }

  template <class Slot, class Value>
  TORCHOPS_INLINE void read_into(Slot slot, Value& value, Index column = 0) const {
    constexpr bool kIntegers = kMayBeInteger<Program, Slot>;
    constexpr DType kItsType = Program::template kStored<Slot::value, kType>;
    value = place_.template number<Scalar>(slot);
    if (!Shape::has(slot)) return;
    Element::fetch<kIntegers>(place_.address(slot, column), kItsType, 0)
        .template decode_to<kIntegers>(value, kItsType);
  }

  template <class Slot>
  TORCHOPS_INLINE Index read_index(Slot slot) const {
    return *reinterpret_cast<const Index*>(place_.address(slot));
  }

  template <class Slot, class Value>
  TORCHOPS_INLINE void store(Slot slot, Value value) const {
    put(slot, place_.address(slot), value);
  }

  // Stores this tile's part of a row's sum.
  template <class Slot>
  TORCHOPS_INLINE void store_sum(Slot slot, Scalar own) {
    if (!Shape::has(slot)) return;
    const auto& output = args_.operands[slot];
    const Scalar sum = owner_.add_up(own);
    char* const to = place_.address(slot) + tile_ * output.split_stride;
    if (threadIdx.x == 0) Element::store(to, output.dtype, 0, sum);
  }

  template <class Slot>
  TORCHOPS_INLINE void replace(Slot slot, Index column, Scalar value) const {
    owner_.sync();  // so that this store comes after that of the thread which has the column
    put(slot, place_.address(slot, column), value);
  }

  TORCHOPS_INLINE void require(bool condition, const char* message) const {
    if (!condition && threadIdx.x == 0) __assertfail(message, "torchops", 0, "a row program", 1);
  }

 private:
  template <class Slot, class Value>
  TORCHOPS_INLINE void put(Slot slot, char* to, Value value) const {
    if (threadIdx.x > 0 || !Shape::has(slot)) return;
    Element::store(to, Program::template kStored<Slot::value, kType>, 0, value);
  }

  // A row that is not held is read again in each sweep, with luck from the L2 cache.
  template <class Body>
  TORCHOPS_INLINE void for_pieces(const Body& body) {
    if constexpr (Shape::kHolds) {
      body(held_);
      held_.forget_floats();
    } else {
      // Peeling leaves out the columns before the row's first whole packet, and after its last.
      constexpr int kLanes = Whole::kLanes;
      constexpr int kSize = size_of(Program::template kStored<0, kType>);
      const unsigned offset = place_.address(0) - args_.operands[0].data;
      const Index begin = Shape::kPeels ? -offset / kSize % kLanes : 0;
      const Index end = Shape::kPeels ? width() - ((width() - begin) & (kLanes - 1)) : width();
      sweep<Whole>(begin, end, body);
#pragma unroll 1
      for (int edge = 0; Shape::kPeels && edge < 2; ++edge) {
        sweep<Piece<Program, typename Shape::Edge, kType>>(edge ? end : 0, edge ? width() : begin,
                                                           body);
      }
    }
  }

  template <class Kind, class Body>
  TORCHOPS_INLINE void sweep(Index begin, Index end, const Body& body) const {
#pragma unroll 1
    for (; begin < end; begin += Kind::kLength) {
      Kind piece(place_, begin, end);
      piece.template load</*kReadsBack=*/true>();
      body(piece);
    }
  }

  const typename Whole::Row& place_;
  const typename Whole::Row::Args& args_;
  const unsigned tile_;
  Team& owner_;
  Sums& sums_;
  Whole held_;
};

}  // namespace torchops::cuda
