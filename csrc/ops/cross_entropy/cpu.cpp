#include "cpu/kernels.h"
#include "ops/cross_entropy/programs.h"

namespace torchops::cpu {
namespace {

const Kernels<RowLoss<false>, LogitGradients<false>, TotalLoss> plain;
const Kernels<RowLoss<true>, LogitGradients<true>> smoothed;

}  // namespace
}  // namespace torchops::cpu
