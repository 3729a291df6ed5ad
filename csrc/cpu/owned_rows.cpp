#include "cpu/owned_rows.h"

#include <algorithm>
#include <memory>
#include <vector>

#include "cpu/parallel.h"
#include "cpu/runner.h"
#include "cpu/total.h"

namespace torchops::cpu {
namespace {

// The rows and columns that a task takes. Rows are numbered along the inner axes first.
struct Task {
  Index top, bottom, split;
  Index left, columns, tile;
};

// Calls make_worker() on each thread, and then what that returns for each of the thread's tasks.
template <class MakeWorker>
void for_tasks(const Plan& plan, const MakeWorker& make_worker) {
  const Index rows = extent(plan.inner), splits = plan.splits(), tiles = plan.tiles();
  const Index tasks = extent(plan.outer) / plan.width * splits * tiles;
  const Index grain = std::max<Index>(1, kGrain / (plan.across * plan.chunk));
  parallel_for(tasks, grain, [&](Index begin, Index end) {
    auto work = make_worker();
    for (Index number = begin; number < end; ++number) {
      const Index tile = number % tiles, split = number / tiles % splits;
      const Index start = number / tiles / splits * rows, left = tile * plan.across;
      work(Task{start + split * plan.chunk, start + std::min(rows, (split + 1) * plan.chunk), split,
                left, std::min(plan.across, plan.width - left), tile});
    }
  });
}

// One reduced output's sums over a task's rows. The inner loop adds a chain of terms to `chain`,
// which may have several rows.
template <class C>
class ColumnSums {
 public:
  ColumnSums(const Call& call, int slot, C* chain)
      : view_(call.operands[slot], call.axes, slot),
        split_stride_(call.operands[slot].split_stride),
        width_(call.axes[0].size),
        chain_(chain) {}

  void start_chain(Index elements) { std::fill_n(chain_, elements, C(0)); }

  void end_chain(const Task& task, Index rows, bool is_last) {
    if (!is_last || rows > 1 || !totals_.empty()) {
      totals_.resize(task.columns);
      for (Index row = 0; row < rows; ++row) {
        for (Index i = 0; i < task.columns; ++i) totals_[i].add(chain_[row * task.columns + i]);
      }
    }
    if (!is_last) return;
    for (size_t i = 0; i < totals_.size(); ++i) chain_[i] = totals_[i].value();
    totals_.clear();
    view_.scatter(task.top * width_ + task.left, task.columns, chain_, kComputeType<C>,
                  task.split * split_stride_);
  }

 private:
  View view_;
  Index split_stride_, width_;
  C* chain_;
  std::vector<Total<C>> totals_;
};

// A copy of a broadcast operand that is contiguous along a row, and of the compute type. The call's
// operand becomes the copy.
template <class C>
std::unique_ptr<C[]> widen(Call& call, int slot) {
  Axes own;
  Index count = 1;
  for (Axis& axis : call.axes) {
    if (axis.stride[slot] == 0 && !own.empty()) continue;
    own.push_back(axis);
    axis.stride[slot] = count;
    count *= axis.size;
  }
  std::unique_ptr<C[]> copy(new C[count]);
  const View view(call.operands[slot], own, slot);
  parallel_for(count, kGrain, [&](Index begin, Index end) {
    view.gather(begin, end - begin, copy.get() + begin, kComputeType<C>);
  });
  call.operands[slot].data = copy.get();
  call.operands[slot].dtype = kComputeType<C>;
  return copy;
}

// One thread's state for a row program. Operands that are strided along a row, or of another dtype
// than the call's, pass through buffers a few rows at a time.
template <class C>
class RowWorker {
 public:
  RowWorker(const Call& call, const Plan& plan, RunRows run, bool streams)
      : call_(call), plan_(plan), run_(run) {
    rows_.width = plan.width;
    rows_.piece = plan.block;
    rows_.params = call.params.data();
    for (int i = 0; i < call.slots; ++i) {
      const Operand& operand = call.operands[i];
      const Index stride = call.axes[0].stride[i];
      const Index step = call.axes.size() > 1 ? call.axes[1].stride[i] : 0;
      rows_.operands[i] = {nullptr, 0, operand.dtype, stride, operand.number, false};
      if (!operand.data) continue;
      const bool fits = stride == 1 && operand.dtype == call.dtype && !plan.buffers_all;
      if (operand.role == Role::kReduced) {
        sums_.emplace_back(call, i, reinterpret_cast<C*>(buffer(i, plan.width)));
      } else if (operand.is_full() && !fits) {
        together_ = std::max<Index>(1, kLongestRun / plan.width);
        buffer(i, together_ * plan.width);
        rows_.operands[i].step = plan.width * size_of(call.dtype);
        buffered_.push_back({i, View(operand, call.axes, i)});
      } else {
        rows_.operands[i].step = step * size_of(operand.dtype);
        rows_.operands[i].streams = streams && rows_start_lines(i);
        direct_.push_back({i, View(operand, call.axes, i)});
      }
    }
  }

  void operator()(const Task& task) {
    // Terms from 16-bit tensors can bear a longer chain.
    const Index chain = sums_.empty()               ? plan_.chunk
                        : size_of(call_.dtype) == 2 ? 2 * kChain
                                                    : kChain;
    const Index line = call_.axes.size() > 1 ? call_.axes[1].size : 1;  // of evenly spaced rows
    for (Index top = task.top; top < task.bottom; top += chain) {
      const Index bottom = std::min(top + chain, task.bottom);
      for (auto& sums : sums_) sums.start_chain(round_up(plan_.width, kRunMultiple));
      for (Index row = top; row < bottom; row += rows_.count) {
        rows_.count = std::min({bottom - row, line - row % line, together_});
        run(row * plan_.width, rows_.count * plan_.width);
      }
      for (auto& sums : sums_) sums.end_chain(task, 1, bottom == task.bottom);
    }
    finish_streaming();
  }

 private:
  struct Seen {
    int slot;
    View view;
  };

  bool rows_start_lines(int slot) const {
    const Operand& operand = call_.operands[slot];
    uintptr_t bits = reinterpret_cast<uintptr_t>(operand.data);
    for (size_t axis = 1; axis < call_.axes.size(); ++axis) {
      bits |= call_.axes[axis].stride[slot] * size_of(operand.dtype);
    }
    return bits % kCacheLine == 0;
  }

  char* buffer(int slot, Index elements) {
    const size_t bytes = round_up(elements, kRunMultiple) * sizeof(C) + kCacheLine;
    char* const start = memory_.emplace_back(new char[bytes]).get();
    return rows_.operands[slot].data = start + -reinterpret_cast<uintptr_t>(start) % kCacheLine;
  }

  void run(Index position, Index count) {
    for (const auto& [slot, view] : direct_) {
      const Operand& operand = call_.operands[slot];
      rows_.operands[slot].data =
          static_cast<char*>(operand.data) + view.offset(position) * size_of(operand.dtype);
    }
    for (const auto& [slot, view] : buffered_) {
      if (call_.operands[slot].role != Role::kInput) continue;
      view.gather(position, count, rows_.operands[slot].data, call_.dtype);
    }
    run_(rows_);
    for (const auto& [slot, view] : buffered_) {
      if (call_.operands[slot].role != Role::kOutput) continue;
      view.scatter(position, count, rows_.operands[slot].data, call_.dtype);
    }
  }

  const Call& call_;
  const Plan& plan_;
  const RunRows run_;
  Rows rows_;
  Index together_ = plan_.chunk;  // the most rows in one run
  c10::SmallVector<Seen, 8> direct_, buffered_;
  c10::SmallVector<ColumnSums<C>, 2> sums_;
  c10::SmallVector<std::unique_ptr<char[]>, 4> memory_;
};

// One thread's state for an elementwise program. Its inner loop takes a few rows as one run, with
// each broadcast operand spread over all of them.
template <class C>
class ElementWorker {
 public:
  ElementWorker(const Call& call, const Plan& plan, Kernel kernel)
      : call_(call),
        plan_(plan),
        together_(plan.tiles() == 1 ? std::clamp<Index>(plan.block / plan.width, 1, plan.chunk)
                                    : 1),
        runner_(call, plan, kernel, together_ * plan.across, /*streams=*/false) {
    for (int i = 0; i < call.slots; ++i) {
      const Operand& operand = call.operands[i];
      const bool is_per_row = plan.shape.per_row >> i & 1;
      if (operand.role == Role::kBroadcast && !operand.data) {
        std::fill_n(runner_.values<C>(i), together_ * plan.across, C(operand.number));
      } else if (operand.role == Role::kBroadcast) {
        (is_per_row ? of_rows_ : of_columns_).push_back({i, View(operand, call.axes, i)});
      } else if (operand.is_broadcast() && is_per_row) {
        row_sums_.push_back({i, View(operand, Axes(call.axes.begin() + 1, call.axes.end()), i)});
      } else if (operand.is_broadcast()) {
        sums_.emplace_back(call, i, runner_.values<C>(i));
      }
    }
  }

  void operator()(const Task& task) {
    const Index most = std::min(together_, task.bottom - task.top);
    for (const auto& [slot, view] : of_columns_) {
      runner_.load(slot, view, task.top * plan_.width + task.left, most * task.columns);
    }
    for (Index top = task.top; top < task.bottom; top += kChain * most) {
      const Index bottom = std::min(top + kChain * most, task.bottom);
      for (auto& sums : sums_) sums.start_chain(most * task.columns);
      for (Index row = top; row < bottom; row += most) run(task, row, std::min(most, bottom - row));
      for (auto& sums : sums_) sums.end_chain(task, most, bottom == task.bottom);
    }
  }

 private:
  struct Seen {
    int slot;
    View view;
  };

  void run(const Task& task, Index first, Index rows) {
    const Index position = first * plan_.width + task.left, count = rows * task.columns;
    for (const auto& [slot, view] : of_rows_) runner_.load(slot, view, position, count);
    for (const Seen& output : row_sums_) std::fill_n(runner_.values<C>(output.slot), count, C(0));
    runner_(position, count, Ring{count, false});
    for (const auto& [slot, view] : row_sums_) {
      C* const values = runner_.values<C>(slot);
      for (Index row = 0; row < rows; ++row) {
        values[row] = sum_in_place(values + row * task.columns, task.columns);
      }
      view.scatter(first, rows, values, kComputeType<C>,
                   task.tile * call_.operands[slot].split_stride);
    }
  }

  // A tree, each of whose levels adds the second half to the first.
  static C sum_in_place(C* terms, Index count) {
    for (Index half; count > 1; count = half) {
      half = ceil_div(count, 2);
      for (Index i = 0; i < count - half; ++i) terms[i] += terms[half + i];
    }
    return terms[0];
  }

  const Call& call_;
  const Plan& plan_;
  const Index together_;  // the most rows in one run
  const Runner runner_;
  c10::SmallVector<Seen, 4> of_rows_, of_columns_, row_sums_;
  c10::SmallVector<ColumnSums<C>, 2> sums_;
};

template <class C>
void run_as(Call& call, const Plan& plan) {
  const Kernel kernel = find_kernel(call);
  if (!kernel.run_rows) {
    return for_tasks(plan, [&] { return ElementWorker<C>(call, plan, kernel); });
  }
  c10::SmallVector<std::unique_ptr<C[]>, 4> copies;
  for (int i = 0; i < call.slots; ++i) {
    const Operand& operand = call.operands[i];
    const bool fits = operand.dtype == kComputeType<C> && call.axes[0].stride[i] == 1;
    if (operand.data && operand.role == Role::kBroadcast && !fits)
      copies.push_back(widen<C>(call, i));
  }
  const bool streams = is_worth_streaming(call, plan);
  for_tasks(plan, [&] { return RowWorker<C>(call, plan, kernel.run_rows, streams); });
}

}  // namespace

void run_owned_rows(Call& call, const Plan& plan) {
  call.axes = plan.axes_of_owned_rows();
  call.dtype == DType::kFloat64 ? run_as<double>(call, plan) : run_as<float>(call, plan);
}

}  // namespace torchops::cpu
