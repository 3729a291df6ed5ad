#include "cpu/loops.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "cpu/parallel.h"
#include "cpu/runner.h"
#include "cpu/total.h"

namespace torchops::cpu {
namespace {

// A plane's sums go round a ring of this many elements.
constexpr Index kRing = kLongestRun / kChain;

Broadcasts broadcasts(const Call& call, const Plan& plan, Role role) {
  Broadcasts found;
  for (int i = 0; i < call.slots; ++i) {
    const Operand& operand = call.operands[i];
    if (operand.role != role || !operand.data) continue;
    found.push_back({i, View(operand, plan.outer, i), operand.split_stride});
  }
  return found;
}

// Calls body(runner, task) for each task, each about `elements` long, on PyTorch's threads.
template <class C, class Body>
void for_tasks(const Pass& pass, Index tasks, Index elements, Index room, Index broadcast_room,
               const Body& body) {
  const Call& call = pass.call;
  parallel_for(tasks, std::max<Index>(1, kGrain / elements), [&](Index begin, Index end) {
    const Runner runner(call, pass.plan, pass.kernel, room, pass.streams);
    for (int i = 0; i < call.slots; ++i) {
      if (call.operands[i].role == Role::kBroadcast && !call.operands[i].data) {
        std::fill_n(runner.values<C>(i), broadcast_room, C(call.operands[i].number));
      }
    }
    for (Index i = begin; i < end; ++i) body(runner, pass.reversed ? begin + end - 1 - i : i);
  });
}

// Writes a task's sums for `count` outer positions, from `first` on.
template <class C>
void store_sums(const Runner& runner, const Broadcasts& outputs, Index first, Index count,
                Index split) {
  for (const Broadcast& output : outputs) {
    output.view.scatter(first, count, runner.values<C>(output.slot), kComputeType<C>,
                        split * output.split_stride);
  }
}

template <class C>
void planes(const Pass& pass) {
  const Plan& plan = pass.plan;
  const Index length = extent(plan.inner), splits = plan.splits();
  const Index ring = std::min(kRing, plan.chunk);
  const Broadcasts &inputs = pass.inputs, &outputs = pass.outputs;
  const auto task = [&](const Runner& runner, Index number) {
    const Index plane = number / splits, split = number % splits;
    for (const Broadcast& input : inputs) runner.load_constant(input.slot, input.view, plane);
    for (const Broadcast& output : outputs) std::fill_n(runner.values<C>(output.slot), ring, C(0));

    const Index begin = split * plan.chunk;
    runner(plane * length + begin, std::min(plan.chunk, length - begin), Ring{kRing, true});

    for (const Broadcast& output : outputs) {
      C* sums = runner.values<C>(output.slot);
      for (Index half = kRing / 2; half > 0; half /= 2) {
        for (Index i = 0; i < std::min(half, ring - half); ++i) sums[i] += sums[i + half];
      }
    }
    store_sums<C>(runner, outputs, plane, 1, split);
  };
  for_tasks<C>(pass, extent(plan.outer) * splits, plan.chunk, plan.chunk, kRunMultiple, task);
}

// Runs a task of Moments, as Note [Origins] says. sum(length) leaves the sums of the first `length`
// inner positions in the runner, and count(i, length) is how many elements outer position i has
// there.
template <class C, class Sum, class Count>
void find_moments(const Runner& runner, const Broadcasts& outputs, Index first, Index positions,
                  Index split, Index length, const Sum& sum, const Count& count) {
  C* const origins = runner.values<C>(Moments::kOrigin);
  C* const sums = runner.values<C>(Moments::kSum);
  const Index sample = ceil_div(length, Moments::kSampleRatio);
  std::fill_n(origins, positions, C(0));
  sum(sample);
  for (Index i = 0; i < positions; ++i) origins[i] = sums[i] / std::max(count(i, sample), 1);
  sum(length);
  store_sums<C>(runner, outputs, first, positions, split);

  const auto store = [&](const C* values, int field) {
    outputs[0].view.scatter(first, positions, values, kComputeType<C>,
                            split * outputs[0].split_stride + field);
  };
  for (Index i = 0; i < positions; ++i) sums[i] = count(i, length);
  store(origins, Moments::kOriginField);
  store(sums, Moments::kCountField);
}

// The planes loop of a program that has run_planes. A task is several planes, or a chunk of one.
template <class C>
void short_planes(const Pass& pass, const Part& part) {
  const Plan& plan = pass.plan;
  const Index pitch = extent(plan.inner), splits = plan.splits();
  const Index planes = part.length / pitch, tiles = ceil_div(planes, plan.across);  // of a piece
  const Broadcasts &inputs = pass.inputs, &outputs = pass.outputs;
  const auto task = [&](const Runner& runner, Index number) {
    const Index split = number % splits, piece = number / splits / tiles;
    const Index before = number / splits % tiles * plan.across;
    const Index first = (part.begin + piece * part.pitch) / pitch + before;
    const Index count = std::min(plan.across, planes - before), begin = split * plan.chunk;
    const Index length = std::min(plan.chunk, pitch - begin);
    for (const Broadcast& input : inputs) runner.load(input.slot, input.view, first, count);
    const auto sum = [&](Index some) { runner(first * pitch + begin, Planes{count, some, pitch}); };
    if (pass.call.program->has_origin) {
      return find_moments<C>(runner, outputs, first, count, split, length, sum,
                             [](Index, Index some) { return static_cast<int>(some); });
    }
    sum(length);
    store_sums<C>(runner, outputs, first, count, split);
  };
  const Index elements = plan.across * plan.chunk;
  for_tasks<C>(pass, part.repeats * tiles * splits, elements, elements + kRunMultiple, plan.across,
               task);
}

template <class C>
void rows(const Pass& pass, const Part& part) {
  const Call& call = pass.call;
  const Plan& plan = pass.plan;
  const Index width = plan.width, height = extent(plan.inner);
  const Index block_length = plan.block_length();
  const Index first_block = part.begin / block_length, blocks = part.length / block_length;
  const Index tiles = ceil_div(width, plan.across);
  // Terms from 16-bit tensors can bear a longer chain.
  const Index chain = size_of(call.dtype) == 2 ? 2 * kChain : kChain;
  const Broadcasts &inputs = pass.inputs, &outputs = pass.outputs;
  const auto task = [&](const Runner& runner, Index number) {
    const Index split = number / tiles % plan.splits();
    const Index block = first_block + number / tiles / plan.splits();
    const Index left = number % tiles * plan.across, first = block * width + left;
    const Index columns = std::min(plan.across, width - left);
    for (const Broadcast& input : inputs) runner.load(input.slot, input.view, first, columns);
    const Index top = split * plan.chunk, bottom = std::min(height, top + plan.chunk);
    // Whole rows that lie end to end make one run.
    const bool is_direct = runner.is_direct_from(block * block_length);
    const Index together = is_direct && tiles == 1 && width % kRunMultiple == 0 ? chain : 1;
    const auto run_chain = [&](Index begin, Index end) {
      for (const Broadcast& output : outputs)
        std::fill_n(runner.values<C>(output.slot), columns, C(0));
      for (Index row = begin; row < end; row += together) {
        const Index within = row * width + left;
        const Index count =
            std::min(std::min(together, end - row) * columns, block_length - within);
        if (count > 0) runner(block * block_length + within, count, Ring{columns, false});
      }
    };

    // Leaves the sums of the task's first `length` rows in the runner.
    const auto sum = [&](Index length) {
      c10::SmallVector<Total<C>, 1024> totals(length > chain ? outputs.size() * columns : 0);
      const auto for_totals = [&](const auto& body) {
        for (size_t i = 0; i < outputs.size() && !totals.empty(); ++i) {
          Total<C>* own = totals.data() + i * columns;
          C* sums = runner.values<C>(outputs[i].slot);
          for (Index column = 0; column < columns; ++column) body(own[column], sums[column]);
        }
      };
      for (Index row = top; row < top + length; row += chain) {
        run_chain(row, std::min(top + length, row + chain));
        for_totals([](Total<C>& total, C sum) { total.add(sum); });
      }
      for_totals([](const Total<C>& total, C& sum) { sum = total.value(); });
    };
    if (call.program && call.program->has_origin) {
      // The last row of a block may be short.
      const auto count = [&](Index column, Index length) {
        const Index last = (top + length - 1) * width + left + column;
        return static_cast<int>(length) - (last >= block_length);
      };
      return find_moments<C>(runner, outputs, first, columns, split, bottom - top, sum, count);
    }
    sum(bottom - top);
    store_sums<C>(runner, outputs, first, columns, split);
  };
  for_tasks<C>(pass, blocks * plan.splits() * tiles, plan.across * plan.chunk, plan.across,
               plan.across, task);
}

// Sum, in one split: a task adds up everything for a few neighbours along the first outer axis.
template <class C>
void sum(const Call& call, const Plan& plan) {
  const Operand& terms = call.operands[Sum::kTerms];
  const View outer(terms, plan.outer, Sum::kTerms), inner(terms, plan.inner, Sum::kTerms);
  const View output(call.operands[Sum::kTotal], plan.outer, Sum::kTotal);
  const Axis line = plan.outer.empty() ? Axis{1, {}} : plan.outer[0];
  const Index stride = line.stride[Sum::kTerms], tiles = ceil_div(line.size, plan.across);

  const Index grain = std::max<Index>(1, 4 * kGrain / (plan.across * plan.chunk));
  parallel_for(extent(plan.outer) / line.size * tiles, grain, [&](Index begin, Index end) {
    for (Index task = begin; task < end; ++task) {
      const Index within = task % tiles * plan.across, first = task / tiles * line.size + within;
      const Index count = std::min(plan.across, line.size - within);
      const C* origin = static_cast<const C*>(terms.data) + outer.offset(first);
      Total<C> totals[kSumWidth];
      std::fill_n(totals, count, Total<C>{});
      for (Index step = 0; step < plan.chunk; ++step) {
        const C* from = origin + inner.offset(step);
        for (Index i = 0; i < count; ++i) totals[i].add(from[i * stride]);
      }
      C values[kSumWidth];
      for (Index i = 0; i < count; ++i) values[i] = totals[i].value();
      output.scatter(first, count, values, call.dtype);
    }
  });
}

template <class C>
void run_as(const Pass& pass, const Part& part) {
  if (pass.plan.outer_is_fastest) return rows<C>(pass, part);
  pass.kernel.run_planes ? short_planes<C>(pass, part) : planes<C>(pass);
}

}  // namespace

Pass::Pass(Call& call, const Plan& plan)
    : kernel(find_kernel(call)),
      call(call),
      plan(plan),
      inputs(broadcasts(call, plan, Role::kBroadcast)),
      outputs(broadcasts(call, plan, Role::kReduced)),
      streams(is_worth_streaming(call, plan)),
      reversed(call.finisher_follows) {
  for (int i = 0; plan.shares_mask_bytes && i < call.slots; ++i) {
    if (call.operands[i].role != Role::kMaskOut) continue;
    std::memset(call.operands[i].data, 0, ceil_div(plan.numel, 8));
  }
}

void Pass::run(const Part& part) const {
  call.dtype == DType::kFloat64 ? run_as<double>(*this, part) : run_as<float>(*this, part);
}

void run_sum(const Call& call, const Plan& plan) {
  call.dtype == DType::kFloat64 ? sum<double>(call, plan) : sum<float>(call, plan);
}

// The calls lie end to end, and each thread takes an equal stretch of them all.
void run_list(const CallList& list, size_t first) {
  std::vector<Index> starts{0};  // in steps of kRunMultiple elements
  for (size_t i = first; i < list.size(); ++i) {
    starts.push_back(starts.back() + ceil_div(list.numels[i], kRunMultiple));
  }
  parallel_for(starts.back(), kGrain / kRunMultiple, [&](Index step, Index end) {
    Call call = list.first;
    Plan plan;
    size_t i = std::upper_bound(starts.begin(), starts.end(), step) - starts.begin() - 1;
    for (; step < end; step = starts[++i]) {
      plan.numel = call.axes[0].size = list.numels[first + i];
      std::copy_n(list.params_of(first + i), list.params_each, call.params.begin());
      for (int slot = 0; slot < call.slots; ++slot) {
        call.operands[slot].data = list.data_of(first + i)[slot];
      }
      const Runner runner(call, plan, find_kernel(call), kLongestRun, /*streams=*/false);
      for (const Broadcast& input : broadcasts(call, plan, Role::kBroadcast)) {
        runner.load_constant(input.slot, input.view, 0);
      }
      const Index last = std::min(plan.numel, (end - starts[i]) * kRunMultiple);
      for (Index at = (step - starts[i]) * kRunMultiple; at < last; at += kLongestRun) {
        runner(at, std::min(kLongestRun, last - at), Ring{kRing, true});
      }
    }
  });
}

}  // namespace torchops::cpu
