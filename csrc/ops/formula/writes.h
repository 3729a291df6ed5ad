// The checks that come before a formula writes to any argument.
#pragma once

#include "ops/formula/call.h"

namespace torchops {

// Collects the inputs of all the calls in a list, and refuses writes that a kernel cannot make in
// any order.
class Writes {
 public:
  // With `is_list`, errors say which member they mean.
  explicit Writes(bool is_list) : is_list_(is_list) {}

  // Takes the next member, and checks each of its destinations alone.
  void add(const FormulaCall& call);
  // Checks that no destination shares memory with another input, of its own member or of another.
  void check_overlaps();

 private:
  struct Use {
    intptr_t begin, end;  // its first byte, and the one after its last
    Tensor tensor;
    const Formula* formula;
    size_t member, input;
    const Formula::Write* write;  // null if it is only read
  };

  void check_pair(const Use& written, const Use& other) const;
  std::string name_of(const Use& use) const;

  const bool is_list_;
  size_t members_ = 0;
  std::vector<Use> uses_;
};

}  // namespace torchops
