// From a call and its plan to a kernel's arguments and grid.
#pragma once

#include "plan/plan.h"

namespace torchops::cuda {

// `kernel` is a CUkernel of the kind that kernel_for() names, and `stream` is a CUstream. Throws
// std::runtime_error if the call is too large, or if the driver refuses.
Geometry launch(const Call& call, const Plan& plan, const void* kernel, void* stream);

// `finisher` is the start of the kernel's argument.
void launch_finisher(Finishing& finisher, int device, const void* kernel, void* stream);

// Launches two passes, with the finisher's first `jobs` between them. `finisher` is the start of
// one of the kernel's arguments.
Geometry launch_on_chip(const OnChip& plan, const Call& first, const Finishing& finisher, int jobs,
                        const Call& second, const void* kernel, void* stream);

// As Backend::launch_list.
Geometry launch_list(const CallList& list, size_t& begin, void* stream);

}  // namespace torchops::cuda
