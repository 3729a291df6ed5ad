#include "runtime/launch.h"

#include <ATen/record_function.h>
#include <c10/core/Allocator.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <numeric>

#include "cuda/sum_of_two.h"
#include "runtime/allocation.h"
#include "runtime/cuda_backend.h"

namespace torchops {
namespace {

const Backend* cpu_backend = nullptr;

const Backend& backend_for(c10::Device device) {
  if (device.is_cpu()) return *cpu_backend;
  TORCH_CHECK(device.is_cuda(), "torchops: there are no kernels for ", device.type());
  const std::string& reason = why_unsupported(device.index());
  TORCH_CHECK(reason.empty(), reason);
  return cuda_backend;
}

Plan plan_for(const Backend& backend, const Call& call, const Label& label) {
  const Forced wish = forced();
  try {
    return backend.plan(call, wish);
  } catch (const Unfit& reason) {
    TORCH_CHECK(false, "torchops.force(kernel=",
                wish.loop ? c10::str("'", kLoopNames[int(*wish.loop)], "'") : "None",
                ", block_size=", wish.block_size ? c10::str(wish.block_size) : "None",
                ") does not fit this ", label.backward ? "backward" : "call", " of ", label.op,
                ": ", reason.what());
  }
}

Geometry launch_once(const Backend& backend, Call& call, const Plan& plan) {
  RECORD_FUNCTION(std::string("torchops::") + (call.is_sum ? "sum" : kLoopNames[int(plan.loop)]),
                  c10::ArrayRef<const c10::IValue>());
  return backend.launch(call, plan);
}

// Makes `first` do the work of both calls of Sum, if they have the same axes.
bool join_sums(Call& first, const Call& second) {
  const auto is_same = [](const Axis& a, const Axis& b) {
    return a.size == b.size && a.stride == b.stride;
  };
  if (!std::equal(first.axes.begin(), first.axes.end(), second.axes.begin(), second.axes.end(),
                  is_same)) {
    return false;
  }
  first.program = &kProgramInfo<SumOfTwo>;
  first.slots = SumOfTwo::kSlots;
  for (const int slot : {Sum::kTerms, Sum::kTotal}) {
    first.operands[SumOfTwo::kSecond + slot] = second.operands[slot];
    for (Axis& axis : first.axes) axis.stride[SumOfTwo::kSecond + slot] = axis.stride[slot];
  }
  return true;
}

// Launches a call, and then a Sum for each reduced output of which the loop leaves partial sums.
// Returns the first launch's geometry, and how many followed it. A finisher counts as one, though
// TwoPasses launches it.
std::pair<Geometry, int> execute(const Backend& backend, c10::DeviceType device, Call& call,
                                 Plan& plan) {
  if (call.finisher_follows) return {launch_once(backend, call, plan), 1};
  // The CUDA allocator reuses a freed block only in stream order, so no wait is needed to free it.
  struct PartialSums {
    PartialSums() {}  // so that a new one is not filled with zeros first
    Call sum;
    c10::DataPtr scratch;
  };
  c10::SmallVector<PartialSums, 2> sums;
  for (int slot = 0; slot < call.slots; ++slot) {
    const Operand& operand = call.operands[slot];
    if (operand.role != Role::kReduced || !operand.data || sums_are_final(plan, slot)) continue;
    PartialSums& added = sums.emplace_back();
    const auto allocate = [&](size_t bytes) {
      return (added.scratch = allocator_of(device).allocate(bytes)).get();
    };
    divert_sums(call, plan, slot, allocate, added.sum);
  }
  call.sum_follows = !sums.empty();
  const Geometry geometry = launch_once(backend, call, plan);
  int launches = 0;
  const bool may_join = device == c10::kCUDA && plan.loop == Loop::kOwnedRows;
  for (size_t i = 0; i < sums.size(); ++i) {
    Call& sum = sums[i].sum;
    if (may_join && i + 1 < sums.size() && join_sums(sum, sums[i + 1].sum)) ++i;
    collapse(sum);
    Plan of_sum = backend.plan(sum, {});
    launches += 1 + execute(backend, device, sum, of_sum).second;
  }
  return {geometry, launches};
}

}  // namespace

// torchops/_native.py loads the library for this CPU's instruction set, and hands over its Backend.
extern "C" __attribute__((visibility("default"))) void torchops_attach(const Backend* cpu) {
  cpu_backend = cpu;
}

DType dtype_of(at::ScalarType type) {
  const auto found = std::find(kScalarTypes.begin(), kScalarTypes.end(), type);
  TORCH_INTERNAL_ASSERT(found != kScalarTypes.end(), "torchops: no loop reads ", type);
  return DType(found - kScalarTypes.begin());
}

at::DimVector axis_order(const Tensor& tensor) {
  const at::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  at::DimVector order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](int64_t a, int64_t b) {
    return std::tie(strides[b], sizes[b], a) < std::tie(strides[a], sizes[a], b);
  });
  return order;
}

at::DimVector row_order(const Tensor& tensor) {
  at::DimVector order = axis_order(tensor);
  const auto row = std::find(order.begin(), order.end(), tensor.dim() - 1);
  std::rotate(row, row + 1, order.end());
  return order;
}

Launch::Launch(const Label& label, const ProgramInfo& program, c10::ArrayRef<double> params,
               const Tensor& like, at::IntArrayRef order)
    : Launch(label, program, params, like, like.sizes(),
             order.empty() ? at::IntArrayRef(axis_order(like)) : order) {}

Launch::Launch(const Label& label, const ProgramInfo& program, c10::ArrayRef<double> params,
               const Tensor& like, at::IntArrayRef shape, at::IntArrayRef order)
    : Launch(label, {program.roles, size_t(program.slots)}, params,
             is_byte(like.scalar_type()) ? at::kFloat : like.scalar_type(), like.device(), shape,
             order) {
  call_.program = &program;
}

Launch::Launch(const Label& label, c10::ArrayRef<Role> roles, c10::ArrayRef<double> params,
               at::ScalarType narrowest, c10::Device device, at::IntArrayRef shape,
               at::IntArrayRef order)
    : backend_(backend_for(device)),
      label_(label),
      device_(device),
      order_(order),
      dtype_(narrowest) {
  call_.device = device.index();
  std::copy(params.begin(), params.end(), call_.params.begin());
  call_.take_slots(roles.data(), roles.size());
  call_.axes.resize(order.size());
  for (size_t i = 0; i < order.size(); ++i) call_.axes[i].size = shape[axis(i)];
}

Operand& Launch::point_at(int slot, const Tensor& tensor) {
  Operand& operand = call_.operands[slot];
  operand.data =
      operand.is_read() ? const_cast<void*>(tensor.const_data_ptr()) : tensor.mutable_data_ptr();
  // check_memory passes over a subclass, which gets here if its own dispatch is turned off.
  TORCH_CHECK(operand.data && tensor.storage().nbytes() > 0, "torchops: a tensor of shape ",
              tensor.sizes(), " has no memory behind it");
  operand.dtype = dtype_of(tensor.scalar_type());
  if (operand.is_full()) dtype_ = c10::promoteTypes(dtype_, tensor.scalar_type());
  return operand;
}

void Launch::attach(int slot, const Tensor& tensor, at::IntArrayRef strides, int64_t offset) {
  Operand& operand = point_at(slot, tensor);
  operand.data = static_cast<char*>(operand.data) + offset * size_of(operand.dtype);
  for (size_t i = 0; i < order_.size(); ++i) call_.axes[i].stride[slot] = strides[axis(i)];
}

void Launch::attach(int slot, const Tensor& tensor, int64_t dim) {
  const Operand& operand = point_at(slot, tensor);
  const at::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  Index dense = 1;  // a mask's stride: see Note [Mask layout]
  for (size_t i = 0; i < order_.size(); dense *= call_.axes[i++].size) {
    call_.axes[i].stride[slot] =
        operand.is_mask() ? dense : broadcast_stride(sizes, strides, dim, order_.size(), axis(i));
  }
}

Set Launch::join_pairs() {
  Set pairs = 0;
  for (int slot = 0; slot + 1 < call_.slots && dtype_ != at::kDouble; ++slot) {
    Operand &even = call_.operands[slot], &odd = call_.operands[slot + 1];
    const int size = size_of(even.dtype);
    const auto address = reinterpret_cast<uintptr_t>(even.data);
    if (!even.is_full() || address + size != reinterpret_cast<uintptr_t>(odd.data)) continue;
    const auto in_step = [&](const Axis& axis) {
      return axis.stride[slot] == axis.stride[slot + 1] && axis.stride[slot] % 2 == 0;
    };
    if (odd.role != even.role || odd.dtype != even.dtype || is_integer(even.dtype) ||
        address % (2 * size) != 0 || !std::all_of(call_.axes.begin(), call_.axes.end(), in_step))
      continue;
    even.dtype = size == 2 ? DType::kInt32 : DType::kInt64;
    odd = {};
    for (Axis& axis : call_.axes) axis.stride[slot] /= 2, axis.stride[slot + 1] = 0;
    pairs |= only(slot);
  }
  return pairs;
}

bool Launch::can_sum_columns() const {
  if (device_.is_cpu()) return true;
  Call call = call_;
  call.dtype = dtype_of(dtype_);
  collapse(call);
  return plan_for(backend_, call, label_).shape.holds;
}

Plan Launch::prepare(FindKernel find) {
  call_.dtype = dtype_of(dtype_);
  collapse(call_);
  Plan plan = plan_for(backend_, call_, label_);
  if (find) call_.kernel = find(kernel_for(call_, plan), plan.shape, call_.dtype);
  return plan;
}

void Launch::start(Plan& plan) {
  const c10::OptionalDeviceGuard guard(to_guard(device_));
  const auto [geometry, sums] = execute(backend_, device_.type(), call_, plan);
  report(label_, kLoopNames[int(plan.loop)], geometry, sums);
}

bool Launch::run(FindKernel find) {
  Plan plan = prepare(find);
  if (find && !call_.kernel) return false;
  start(plan);
  return true;
}

void Launch::compile_ahead() {
  const Plan plan = prepare({});
  compile_ahead_on_gpu(call_, plan);
}

bool Batch::add(Launch& launch, size_t params, Launch::FindKernel find) {
  Call& call = launch.call_;
  collapse(call);
  if (!joins_ || !CallList::takes(call)) {
    Plan plan = launch.prepare(find);
    singles_.emplace_back(launch, std::move(plan));
    return call.kernel != nullptr;
  }
  call.dtype = dtype_of(launch.dtype_);
  call.kernel = find(KernelKind::kList, {}, call.dtype);
  if (!call.kernel) return false;
  // A kernel's source names each slot's role and dtype, so calls of one kernel agree in those.
  const auto same = std::find_if(lists_.begin(), lists_.end(), [&](const List& list) {
    const CallList& calls = list.calls;
    return calls.first.kernel == call.kernel && calls.params_each == params &&
           list.device == launch.device_;
  });
  List& list = same != lists_.end()
                   ? *same
                   : lists_.emplace_back(List{launch.label_, launch.device_, {call, params}});
  list.calls.add(call);
  return true;
}

void Batch::run() {
  for (auto& [launch, plan] : singles_) launch.start(plan);
  for (const auto& [label, device, calls] : lists_) {
    const c10::OptionalDeviceGuard guard(to_guard(device));
    for (size_t begin = 0; begin < calls.size();) {
      RECORD_FUNCTION("torchops::list", c10::ArrayRef<const c10::IValue>());
      report(label, "list", backend_for(device).launch_list(calls, begin));
    }
  }
}

}  // namespace torchops
