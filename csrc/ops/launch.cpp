#include "ops/launch.h"

#include <ATen/record_function.h>
#include <c10/core/Allocator.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <numeric>

namespace torchops {
namespace {

const Backend* cpu_backend = nullptr;
const Backend* cuda_backend = nullptr;

const Backend* backend_for(c10::DeviceType device) {
  return device == c10::kCPU ? cpu_backend : device == c10::kCUDA ? cuda_backend : nullptr;
}

DType dtype_of(at::ScalarType type) {
  return type == at::kHalf       ? DType::kFloat16
         : type == at::kBFloat16 ? DType::kBFloat16
         : type == at::kDouble   ? DType::kFloat64
                                 : DType::kFloat32;
}

// What the profiler calls a launch.
const char* label(const Call& call, const Plan& plan) {
  constexpr const char* kLoops[] = {"torchops::flat", "torchops::rows", "torchops::planes",
                                    "torchops::strided"};
  return call.program.pass == Pass::kSum ? "torchops::sum" : kLoops[static_cast<int>(plan.loop)];
}

bool execute(const Backend& backend, c10::DeviceType device, Call& call, Launch::FindKernel find) {
  collapse(call);
  Plan plan = backend.plan(call);
  if (find && !(call.kernel = find(plan.loop, call.dtype))) return false;

  // The CUDA allocator reuses a freed block only in stream order, so no wait is needed to free it.
  std::vector<std::pair<Call, c10::DataPtr>> sums;
  for (int slot = 0; slot < call.slots; ++slot) {
    const Operand& operand = call.operands[slot];
    if (operand.role != Role::kReduced || !operand.data || sums_are_final(plan, slot)) continue;
    c10::DataPtr scratch = c10::GetAllocator(device)->allocate(extent(plan.held) * plan.splits() *
                                                               size_of(compute_type(call.dtype)));
    Call sum = divert_sums(call, plan, slot, scratch.get());
    sums.emplace_back(std::move(sum), std::move(scratch));
  }
  {
    RECORD_FUNCTION(label(call, plan), c10::ArrayRef<const c10::IValue>());
    backend.launch(call, plan);
  }
  for (auto& [sum, scratch] : sums) execute(backend, device, sum, {});
  return true;
}

}  // namespace

// torchops/_native.py loads the devices' libraries, and hands over their Backends. `cuda` may be
// null.
extern "C" __attribute__((visibility("default"))) void torchops_attach(const Backend* cpu,
                                                                       const Backend* cuda) {
  cpu_backend = cpu;
  cuda_backend = cuda;
}

bool has_backend(c10::DeviceType device) { return backend_for(device) != nullptr; }

at::DimVector axis_order(const Tensor& tensor) {
  const at::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  at::DimVector order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](int64_t a, int64_t b) {
    return std::tie(strides[b], sizes[b], a) < std::tie(strides[a], sizes[a], b);
  });
  return order;
}

Launch::Launch(const ProgramId& program, const Activation& act, const Tensor& like,
               at::IntArrayRef order)
    : Launch({}, act.values, like.scalar_type(), like.device(), like.sizes(), order) {
  call_.program = program;
  visit_program(program, [&](auto tag) {
    using Program = typename decltype(tag)::type;
    call_.slots = Program::kSlots;
    for (int i = 0; i < call_.slots; ++i) call_.operands[i].role = Program::roles[i];
  });
}

Launch::Launch(c10::ArrayRef<Role> roles, c10::ArrayRef<double> params, at::ScalarType narrowest,
               c10::Device device, at::IntArrayRef shape, at::IntArrayRef order)
    : device_(device), order_(order), dtype_(narrowest) {
  call_.program = {Pass::kGenerated};
  std::copy(params.begin(), params.end(), call_.params.begin());
  call_.slots = static_cast<int>(roles.size());
  for (int i = 0; i < call_.slots; ++i) call_.operands[i].role = roles[i];
  call_.axes.resize(order.size());
  for (size_t i = 0; i < order.size(); ++i) call_.axes[i].size = shape[axis(i)];
}

bool Launch::attach(int slot, const Tensor& tensor) {
  Operand& operand = call_.operands[slot];
  if (!tensor.defined() || operand.role == Role::kUnused) return false;
  const bool read_only =
      operand.role == Role::kInput || operand.role == Role::kSide || operand.role == Role::kMaskIn;
  operand.data = read_only ? const_cast<void*>(tensor.const_data_ptr()) : tensor.mutable_data_ptr();
  // FSDP, for one, frees the storage under a tensor.
  TORCH_CHECK(operand.data && tensor.storage().nbytes() > 0, "torchops: a tensor of shape ",
              tensor.sizes(), " has no memory behind it");
  operand.dtype = dtype_of(tensor.scalar_type());
  return true;
}

Launch& Launch::full(int slot, const Tensor& tensor) {
  if (!attach(slot, tensor)) return *this;
  dtype_ = c10::promoteTypes(dtype_, tensor.scalar_type());
  const at::IntArrayRef strides = tensor.strides();
  const int64_t missing = order_.size() - strides.size();  // leading axes of size 1
  for (size_t i = 0; i < order_.size(); ++i) {
    call_.axes[i].stride[slot] = axis(i) < missing ? 0 : strides[axis(i) - missing];
  }
  return *this;
}

Launch& Launch::side(int slot, const Tensor& tensor, std::optional<int64_t> dim) {
  if (!attach(slot, tensor)) return *this;
  for (size_t i = 0; i < order_.size(); ++i) {
    call_.axes[i].stride[slot] = side_stride(tensor, dim, order_.size(), axis(i));
  }
  return *this;
}

Launch& Launch::mask(int slot, const Tensor& tensor) {
  if (!attach(slot, tensor)) return *this;
  Index dense = 1;
  for (Axis& axis : call_.axes) {
    axis.stride[slot] = dense;
    dense *= axis.size;
  }
  return *this;
}

bool Launch::run(FindKernel find) {
  const Backend* backend = backend_for(device_.type());
  TORCH_CHECK(backend, "torchops: this build has no kernels for ", device_.type());
  call_.dtype = dtype_of(dtype_);
  const c10::DeviceGuard guard(device_);
  return execute(*backend, device_.type(), call_, find);
}

}  // namespace torchops
