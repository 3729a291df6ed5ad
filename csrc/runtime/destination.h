// The rules for writing a result into a tensor that exists: in place, or to `out`.
#pragma once

#include <c10/util/FunctionRef.h>

#include "runtime/checks.h"
#include "runtime/torch_private.h"

namespace torchops {

// That `out` is of the result's shape and dtype, on the device of `lead`.
void check_out(const char* op, const Tensor& out, c10::SymIntArrayRef shape, at::ScalarType dtype,
               Named lead);
// In grad mode, refuses an operand of a call with `out` that needs a gradient.
void check_no_gradient(const char* op, Named operand);

// Refuses an inference tensor outside inference mode. A stock op would write to it, and then raise.
void check_mutable(const char* op, Named destination);
// Also refuses a destination that overlaps itself.
void check_writable(const char* op, Named destination);
// Refuses an operand that overlaps the destination, unless it is the destination when laid over it:
// each element is then read before it is written.
void check_apart(const char* op, Named operand, std::optional<int64_t> dim, Named destination);

// Note [Writes under a mode]
// A dispatch mode may answer an op without running it, as selective checkpointing does from its
// cache. A write of ours could then be lost unnoticed, whereas modes know what to do with copy_.
using torch_private::under_a_mode;

// x.copy_(result), but differentiable under torch.func.functionalize too.
Tensor assign(const Tensor& x, const Tensor& result);

// Note [In place]
// mark_dirty would overwrite a leaf before it raised, and fails under compiled autograd. So x is
// checked first, `write` applies a Function that returns an alias with x's memory and version
// counter, and x then takes over the alias's history. Once it has written, `write` must not
// ask for x's history: a view would rebuild it then, from the old one, and take it to be current.
void record_in_place(const char* op, const Tensor& x, c10::function_ref<Tensor()> write);

}  // namespace torchops
