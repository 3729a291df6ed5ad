// What a backward knows of its forward, tensors aside, as one list of integers.
//
// Note [Compiled autograd]
// It runs each node's backward on fake tensors, whose sizes may be symbolic, and so gets the
// reference. It may reuse that trace for any node with an equal record. So a record must have all
// that the backward depends on, and each size in it that changes costs another compilation.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/util/bit_cast.h>

#include <optional>
#include <type_traits>

namespace torchops {

// `record(a, b)` writes the two variables in a forward, and sets them in a backward. Each is a
// number, an enum, an optional integer or enum, or a vector of such.
class Record {
 public:
  Record() = default;
  explicit Record(c10::ArrayRef<c10::IValue> written) : next_(written.data()) {}

  c10::IValue list() const { return c10::List<int64_t>(numbers_); }

  template <class... T>
  void operator()(T&... values) {
    (field(values), ...);
  }

 private:
  int64_t exchange(int64_t value) {
    if (next_) return next_++->toInt();
    numbers_.push_back(value);
    return value;
  }

  template <class T>
  void field(T& value) {
    if constexpr (std::is_floating_point_v<T>) {
      value = c10::bit_cast<double>(exchange(c10::bit_cast<int64_t>(double{value})));
    } else if constexpr (std::is_scalar_v<T>) {
      value = static_cast<T>(exchange(static_cast<int64_t>(value)));
    } else {
      value.resize(exchange(value.size()));
      for (auto& element : value) field(element);
    }
  }

  // An optional one must not be negative.
  template <class T>
  void field(std::optional<T>& value) {
    const int64_t number = exchange(value ? static_cast<int64_t>(*value) : -1);
    if (number >= 0) value = static_cast<T>(number);
  }

  c10::SmallVector<int64_t, 64> numbers_;  // what has been written
  const c10::IValue* next_ = nullptr;      // what is to be read
};

}  // namespace torchops
