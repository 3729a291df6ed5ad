// How a GPU's owners take their rows. A kernel of the loop of owned rows is compiled for one shape,
// since a thread has so few elements that tests and addresses would cost as much as the arithmetic.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>

namespace torchops {

struct RowShape {
  int threads = 0;  // of an owner; 0 in any other loop
  int packets = 0;  // of each input, that a thread loads at once
  int sure = 0;     // the first of those, which are whole in every thread
  int axes = 0;     // along which the rows lie
  // Whether an owner's packets make a whole row or tile, which then stays in its registers.
  bool holds = false;
  // Whether each packet is one load.
  bool is_aligned = false;
  // Whether rows start inside a packet, so that their first and last few elements are taken apart.
  bool peels = false;
  // Whether a thread's elements lie an owner's threads apart, so that single loads coalesce.
  bool interleaves = false;
  // These have a bit for each slot: the operands that are present, and those that are not
  // contiguous along a row.
  uint64_t present = 0, strided = 0;
  // The same for an elementwise program's broadcast operands and reduced outputs that have one
  // value for each row.
  uint64_t per_row = 0;

  auto fields() const {
    return std::tie(threads, packets, sure, axes, holds, is_aligned, peels, interleaves, present,
                    strided, per_row);
  }
  bool operator<(const RowShape& other) const { return fields() < other.fields(); }

  // What it adds to a kernel's template arguments.
  std::string arguments() const {
    const auto listed = [](auto first, auto... rest) {
      return (std::to_string(first) + ... + (", " + std::to_string(rest)));
    };
    return threads ? ", torchops::cuda::FixedShape<" + std::apply(listed, fields()) + ">" : "";
  }
};

}  // namespace torchops
