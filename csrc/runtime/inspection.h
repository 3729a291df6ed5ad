// torchops.force and torchops.explain, which torchops/_inspection.py sets through a C interface.
#pragma once

#include <string_view>

#include "plan/plan.h"

namespace torchops {

Forced forced();
bool reference_is_forced();

// What a launch is reported as.
struct Label {
  const char* op;
  std::string_view function;  // may be empty
  bool backward = false;

  Label of_backward() const { return {op, function, true}; }
};

// Tells this thread's listener, if it has one. `sums` launches follow to add up partial sums.
void report(const Label& label, const char* kernel, const Geometry& geometry = {}, int sums = 0);
inline void report_reference(const Label& label) { report(label, "reference"); }

}  // namespace torchops
