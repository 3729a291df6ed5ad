// The tensors of an activation's call, and their checks.
#pragma once

#include <array>

#include "runtime/checks.h"
#include "runtime/lookup.h"

namespace torchops {

// The tensors of act(x + bias + other), or of act(x) * other, or else their gradients. An absent
// one is undefined.
struct Terms {
  enum : int { kX, kBias, kOther, kFirst, kSecond, kCount };

  Tensor x, bias, other;
  Tensor first, second;        // the function's parameters, where they are tensors
  std::optional<int64_t> dim;  // of the broadcast operands; from 0 once checked
  bool gated = false;

  static Terms of(const Tensor& x, const MaybeTensor& bias, const MaybeTensor& other,
                  const MaybeTensor& first, const MaybeTensor& second, std::optional<int64_t> dim,
                  bool gated);

  Tensor& operator[](int i) { return this->*kMembers[i]; }
  const Tensor& operator[](int i) const { return this->*kMembers[i]; }
  // What the user calls each.
  std::array<const char*, kCount> names(const BoundFunction& act) const {
    const Param* params = act.info().params;
    return {gated ? "gate" : "x", "bias", gated ? "up" : "residual", params[0].name,
            params[1].name};
  }
  Named named(int i, const BoundFunction& act) const { return {names(act)[i], (*this)[i]}; }
  static constexpr bool is_broadcast(int i) { return i != kX && i != kOther; }

  bool has_params() const { return first.defined() || second.defined(); }
  // Whether x holds the gate in the first half of its last axis, and the rest in the second.
  bool is_packed() const { return gated && !other.defined(); }
  // The same with a packed x as its two halves.
  Terms unpacked() const;

  at::ScalarType result_type() const {
    return other.defined() ? c10::promoteTypes(x.scalar_type(), other.scalar_type())
                           : x.scalar_type();
  }

  void check(const char* op, const BoundFunction& act) {
    check_memory(op, act);
    check_metadata(op, act);
  }
  void check_memory(const char* op, const BoundFunction& act) const;
  // Checks shapes, dtypes and devices, and wraps `dim`.
  void check_metadata(const char* op, const BoundFunction& act);

 private:
  static constexpr Tensor Terms::* kMembers[kCount] = {&Terms::x, &Terms::bias, &Terms::other,
                                                       &Terms::first, &Terms::second};
};

}  // namespace torchops
