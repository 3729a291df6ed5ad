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
// number, an enum, or an optional or a vector of such.
class Record {
 public:
  Record() { list_.reserve(40); }
  explicit Record(c10::List<int64_t> written) : list_(std::move(written)), is_reading_(true) {}

  const c10::List<int64_t>& list() const { return list_; }

  template <class... T>
  void operator()(T&... values) {
    (field(values), ...);
  }

 private:
  int64_t exchange(int64_t value) {
    if (is_reading_) return list_.get(next_++);
    list_.push_back(value);
    return value;
  }

  template <class T>
  void field(T& value) {
    if constexpr (std::is_same_v<T, double>) {
      value = c10::bit_cast<double>(exchange(c10::bit_cast<int64_t>(value)));
    } else if constexpr (std::is_scalar_v<T>) {
      value = static_cast<T>(exchange(static_cast<int64_t>(value)));
    } else {
      value.resize(exchange(value.size()));
      for (auto& element : value) field(element);
    }
  }

  template <class T>
  void field(std::optional<T>& value) {
    if (exchange(value.has_value())) field(value ? *value : value.emplace());
  }

  c10::List<int64_t> list_;
  const bool is_reading_ = false;
  size_t next_ = 0;
};

}  // namespace torchops
