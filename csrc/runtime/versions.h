// Saves tensors for a backward, and notices a write to one in the meantime.
//
// Autograd notices such a write itself, but not under saved-tensor hooks, as in checkpointing. A
// fused op saves its inputs where the stock ops save only values made from them. So `z += f(z)` can
// be right with stock ops, and would give a wrong gradient here unless it is refused.
#pragma once

#include <torch/csrc/autograd/custom_function.h>

#include "runtime/checks.h"

namespace torchops {

// As ctx.save_for_backward.
void save_versioned(torch::autograd::AutogradContext& ctx, torch::autograd::variable_list tensors);

// Refuses a saved tensor that was written to after save_versioned. One that a hook copied is safe.
void check_versions(const torch::autograd::AutogradContext& ctx, at::TensorList unpacked,
                    const char* op);

}  // namespace torchops
