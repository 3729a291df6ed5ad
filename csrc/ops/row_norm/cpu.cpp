#include "cpu/kernels.h"
#include "ops/row_norm/programs.h"

namespace torchops::cpu {
namespace {

template <bool kCenters, bool kAdds>
using BothDirections = Kernels<NormalizeRow<kCenters, kAdds>, RowNormGradients<kCenters, kAdds>>;

const BothDirections<true, false> layer_norm;
const BothDirections<true, true> add_layer_norm;
const BothDirections<false, false> rms_norm;
const BothDirections<false, true> add_rms_norm;

}  // namespace
}  // namespace torchops::cpu
