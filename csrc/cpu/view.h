// One operand as a sequence of elements, whatever its strides and dtype.
#pragma once

#include <c10/util/SmallVector.h>

#include "plan/call.h"

namespace torchops::cpu {

class View {
 public:
  View() = default;
  // The operand in `slot`, in the order of `axes`.
  View(const Operand& operand, const Axes& axes, int slot);

  // How many elements from the operand's first the one at `position` lies.
  Index offset(Index position) const;

  // The address of `count` elements from `position`, if they are adjacent and of this dtype.
  void* find(Index position, Index count, DType dtype) const;

  // Copy `count` elements from `position` to, or from, a buffer of `dtype`.
  void gather(Index position, Index count, void* buffer, DType dtype) const;
  // `shift` moves the destination by so many elements.
  void scatter(Index position, Index count, const void* buffer, DType dtype, Index shift = 0) const;

 private:
  struct Span {
    Index size, stride;
  };

  template <class Body>
  void for_stretches(Index position, Index count, const Body& body) const;

  void* data_;
  DType dtype_;
  c10::SmallVector<Span, 4> spans_;  // the axes, merged as far as this operand allows
};

// The same for the bits of a mask. Bytes at either end may belong to other threads too, so
// scatter_bits needs them zeroed beforehand unless the bits start, and end, with a byte or the
// mask.
void gather_bits(const void* mask, Index position, Index count, void* buffer);
void scatter_bits(void* mask, Index position, Index count, void* buffer, bool shared);

}  // namespace torchops::cpu
