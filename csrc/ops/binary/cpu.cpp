// The inner loops of the operations of two operands, on a CPU.
#include "cpu/kernels.h"
#include "ops/binary/programs.h"

namespace torchops {

template <class Among>
using KernelsOf = cpu::Kernels<BinaryForward<Among, false>, BinaryForward<Among, true>,
                               BinaryBackward<Among, false>, BinaryBackward<Among, true>>;
static const KernelsOf<Arithmetic> arithmetic;
static const KernelsOf<Power> power;

}  // namespace torchops
