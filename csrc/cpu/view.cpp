#include "cpu/view.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "cpu/batch.h"
#include "math/polynomial.h"

namespace torchops::cpu {
namespace {

// From a float to an integer type: rounded half to even, saturated, and 0 for a NaN.
template <class To, class From>
To converted(From value) {
  if constexpr (std::is_integral_v<To> && !std::is_integral_v<From>) {
    constexpr float kLowest = std::numeric_limits<To>::min(),
                    kMost = static_cast<float>(std::numeric_limits<To>::max());
    const float clamped = std::min(std::max(value == value ? value : 0, kLowest), kMost);
    return static_cast<To>(bit_cast<uint32_t>(clamped + kShifter));
  } else {
    return static_cast<To>(value);
  }
}

template <class From, class To>
void copy(const From* from, Index from_stride, To* to, Index to_stride, Index count) {
  constexpr Index kFewest = 8;  // that are worth starting a vector loop for
  if (from_stride == 0 && to_stride == 1 && count >= kFewest) {
    std::fill_n(to, count, converted<To>(*from));
  } else if (from_stride != 1 || to_stride != 1 || count < kFewest) {
    for (Index i = 0; i < count; ++i) to[i * to_stride] = converted<To>(from[i * from_stride]);
  } else if constexpr (std::is_same_v<From, To>) {
    std::copy_n(from, count, to);
  } else {
    Index done = 0;
    // The compiler vectorises the other conversions by itself.
    if constexpr (sizeof(From) + sizeof(To) == 6 && !std::is_integral_v<From>) {
      using Unit = Vector<float>;
      for (; done + 2 * Unit::kWidth <= count; done += 2 * Unit::kWidth) {
        Unit::store(to + done, Unit::load(from + done), Unit::load(from + done + Unit::kWidth));
      }
    }
    std::transform(from + done, from + count, to + done, converted<To, From>);
  }
}

// Calls visitor(Tag<stored>, Tag<buffered>). An integer is buffered as it is, or as a float32.
template <class Visitor>
void visit_dtypes(DType stored, DType buffered, const Visitor& visitor) {
  if (is_integer(buffered)) return visit_size(stored, [&](auto same) { visitor(same, same); });
  if (stored == DType::kInt8) return visitor(Tag<int8_t>{}, Tag<float>{});
  if (stored == DType::kUInt8) return visitor(Tag<uint8_t>{}, Tag<float>{});
  if (stored == DType::kInt32) return visitor(Tag<int32_t>{}, Tag<float>{});
  visit_dtype(stored, [&](auto a) { visit_dtype(buffered, [&](auto b) { visitor(a, b); }); });
}

}  // namespace

View::View(const Operand& operand, const Axes& axes, int slot)
    : data_(operand.data), dtype_(operand.dtype) {
  for (const Axis& axis : axes) {
    if (!spans_.empty() && axis.stride[slot] == spans_.back().stride * spans_.back().size) {
      spans_.back().size *= axis.size;
    } else {
      spans_.push_back({axis.size, axis.stride[slot]});
    }
  }
  if (spans_.empty()) spans_.push_back({1, 0});
}

Index View::offset(Index position) const {
  Index offset = 0;
  for (size_t i = 0; i + 1 < spans_.size(); ++i) {
    offset += position % spans_[i].size * spans_[i].stride;
    position /= spans_[i].size;
  }
  return offset + position * spans_.back().stride;
}

void* View::find(Index position, Index count, DType dtype) const {
  if (dtype != dtype_ || spans_[0].stride != 1) return nullptr;
  if (spans_.size() > 1 && position % spans_[0].size + count > spans_[0].size) return nullptr;
  return static_cast<char*>(data_) + offset(position) * size_of(dtype);
}

// Calls body(offset, elements done, length) for each stretch along the fastest axis.
template <class Body>
void View::for_stretches(Index position, Index count, const Body& body) const {
  const Span fastest = spans_[0];
  const Span next = spans_.size() > 1 ? spans_[1] : Span{1, 0};
  for (Index done = 0; done < count;) {
    // Divide once, then step along the second axis until it ends.
    const Index first = position + done;
    Index within = first % fastest.size;
    Index start = offset(first - within);
    for (Index i = first / fastest.size % next.size; i < next.size && done < count; ++i) {
      const Index length = std::min(fastest.size - within, count - done);
      body(start + within * fastest.stride, done, length);
      done += length;
      start += next.stride;
      within = 0;
    }
  }
}

void View::gather(Index position, Index count, void* buffer, DType dtype) const {
  visit_dtypes(dtype_, dtype, [&](auto stored, auto wanted) {
    const auto* from = static_cast<const typename decltype(stored)::type*>(data_);
    auto* to = static_cast<typename decltype(wanted)::type*>(buffer);
    for_stretches(position, count, [&](Index at, Index done, Index length) {
      copy(from + at, spans_[0].stride, to + done, 1, length);
    });
  });
}

void View::scatter(Index position, Index count, const void* buffer, DType dtype,
                   Index shift) const {
  visit_dtypes(dtype_, dtype, [&](auto stored, auto given) {
    const auto* from = static_cast<const typename decltype(given)::type*>(buffer);
    auto* to = static_cast<typename decltype(stored)::type*>(data_) + shift;
    for_stretches(position, count, [&](Index at, Index done, Index length) {
      copy(from + done, 1, to + at, spans_[0].stride, length);
    });
  });
}

void gather_bits(const void* mask, Index position, Index count, void* buffer) {
  const uint8_t* __restrict from = static_cast<const uint8_t*>(mask) + position / 8;
  uint8_t* __restrict to = static_cast<uint8_t*>(buffer);
  const int shift = position % 8;
  const Index last = (shift + count - 1) / 8;
  for (Index i = 0; i < last; ++i) to[i] = (from[i] | from[i + 1] << 8) >> shift;
  to[last] = from[last] >> shift;
}

void scatter_bits(void* mask, Index position, Index count, void* buffer, bool shared) {
  uint8_t* __restrict to = static_cast<uint8_t*>(mask) + position / 8;
  uint8_t* __restrict from = static_cast<uint8_t*>(buffer);
  from[count / 8] &= (1 << count % 8) - 1;
  if (!shared) {
    std::memcpy(to, from, ceil_div(count, 8));
    return;
  }
  const int shift = position % 8;
  const Index last = (shift + count - 1) / 8;
  const auto byte = [&](Index i) -> uint8_t {
    return (from[i - 1] | (i <= count / 8 ? from[i] << 8 : 0)) >> (8 - shift);
  };
  __atomic_fetch_or(to, static_cast<uint8_t>(from[0] << shift), __ATOMIC_RELAXED);
  for (Index i = 1; i < last; ++i) to[i] = (from[i - 1] | from[i] << 8) >> (8 - shift);
  if (last > 0) __atomic_fetch_or(to + last, byte(last), __ATOMIC_RELAXED);
}

}  // namespace torchops::cpu
