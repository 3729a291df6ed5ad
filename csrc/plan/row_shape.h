// How a GPU's owners take their rows. A kernel of the loop of owned rows is compiled for one shape.
#pragma once

#include <cstdint>
#include <string>

namespace torchops {

struct RowShape {
  int packets = 0;  // of each input, that a thread loads at once; 0 in any other loop
  int axes = 0;     // along which the rows lie
  // Whether an owner's packets make a whole row or tile, which then stays in its registers.
  bool holds = false;
  // Whether each packet is one load.
  bool is_aligned = false;
  // Whether rows start inside a packet, so that their first and last few elements are taken apart.
  bool peels = false;
  // Of an elementwise program: the slots that have one value for each row, one bit each.
  uint64_t per_row = 0;

  int64_t key() const {
    return per_row << 12 | packets << 8 | axes << 3 | holds << 2 | is_aligned << 1 | peels;
  }

  // What it adds to a kernel's template arguments.
  std::string arguments() const {
    if (packets == 0) return "";
    std::string text = ", torchops::cuda::FixedShape<";
    for (const int number : {packets, axes, int{holds}, int{is_aligned}, int{peels}}) {
      text += std::to_string(number) + ", ";
    }
    return text + std::to_string(per_row) + ">";
  }
};

}  // namespace torchops
