// The entry to the library of one instruction set.
#include <algorithm>
#include <utility>

#include "cpu/loops.h"
#include "cpu/owned_rows.h"
#include "cpu/parallel.h"

namespace torchops::cpu {
namespace {

Geometry geometry_of(const Call& call) {
  return {call.dtype == DType::kFloat64 ? Vector<double>::kWidth : Vector<float>::kWidth};
}

Geometry launch(Call& call, const Plan& plan) {
  if (call.is_sum) {
    run_sum(call, plan);
  } else if (plan.loop == Loop::kOwnedRows) {
    run_owned_rows(call, plan);
  } else {
    Pass(call, plan).run({0, plan.numel});
  }
  return geometry_of(call);
}

Geometry launch_list(const CallList& list, size_t& begin) {
  run_list(list, std::exchange(begin, list.size()));
  return geometry_of(list.first);
}

// See Note [Bands]. Within a thread, the loops' own parallel_for runs its tasks one by one.
std::array<Geometry, 2> launch_by_bands(Call& first_call, const Plan& first_plan, Call& second_call,
                                        const Plan& second_plan, const Bands& bands, Index at_once,
                                        FinishBands finish) {
  Pass first(first_call, first_plan), second(second_call, second_plan);
  // All that the first pass reads or writes is meant to stay in the cache.
  first.streams = first.reversed = false;
  parallel_for(bands.count, 1, [&](Index begin, Index end) {
    for (Index band = begin; band < end; band += at_once) {
      const Index count = std::min(at_once, end - band);
      const Part part{band * bands.length, count * bands.length, bands.repeats,
                      bands.count * bands.length};
      first.run(part);
      finish(band, band + count);
      second.run(part);
    }
  });
  return {geometry_of(first_call), geometry_of(second_call)};
}

}  // namespace

void torchops_divide_by_zero() {
  throw std::runtime_error("ZeroDivisionError: a torchops formula divided an integer by zero");
}

extern "C" __attribute__((visibility("default")))
const Backend torchops_backend = {plan_cpu, launch, launch_list, launch_by_bands};

}  // namespace torchops::cpu
