#include "cpu/kernels.h"
#include "ops/rotary/programs.h"

namespace torchops::cpu {
namespace {

template <class Pairing>
using AllDirections =
    Kernels<Rotate<Pairing, false>, Rotate<Pairing, true>, RotaryTableGradients<Pairing>>;

const AllDirections<ByHalves> by_halves;
const AllDirections<ByNeighbours> by_neighbours;
const Kernels<PassThrough> for_the_rest;

}  // namespace
}  // namespace torchops::cpu
