#include "runtime/allocation.h"

#include "runtime/torch_private.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_permuted.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/SmallBuffer.h>
#include <sys/mman.h>

namespace torchops {
namespace {

// glibc maps a result of this size afresh each time, and the faults of its small pages then cost
// more than the kernel. Only whole huge pages inside it are advised, so it takes no more memory.
constexpr size_t kAlwaysMapped = 32 << 20, kHugePage = 2 << 20;

void advise_huge_pages([[maybe_unused]] const c10::Storage& storage) {
#ifdef MADV_HUGEPAGE
  if (storage.nbytes() < kAlwaysMapped) return;
  char* const data = static_cast<char*>(storage.mutable_data());
  const size_t skipped = -reinterpret_cast<uintptr_t>(data) % kHugePage;
  madvise(data + skipped, (storage.nbytes() - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

}  // namespace

c10::Allocator& allocator_of(c10::DeviceType device) {
  return *(device == c10::kCUDA ? torch_private::cuda_allocator() : c10::GetCPUAllocator());
}

Tensor unfilled_strided(at::IntArrayRef sizes, at::IntArrayRef strides, at::TensorOptions options) {
  const c10::Device device = options.device();
  const c10::OptionalDeviceGuard guard(to_guard(device));
  Tensor tensor =
      torch_private::empty_strided(sizes, strides, allocator_of(device.type()), options);
  if (device.is_cpu()) advise_huge_pages(tensor.storage());
  return tensor;
}

Tensor unfilled(c10::SymIntArrayRef sizes, at::IntArrayRef order, at::TensorOptions options) {
  if (options.device().is_meta()) return at::empty_permuted_symint(sizes, order, options);
  const at::IntArrayRef shape = C10_AS_INTARRAYREF_SLOW(sizes);
  c10::SmallBuffer<int64_t, 5> strides(shape.size());
  int64_t dense = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    strides[*axis] = dense;
    dense *= std::max<int64_t>(shape[*axis], 1);
  }
  return unfilled_strided(shape, strides, options);
}

Tensor unfilled(c10::SymIntArrayRef sizes, at::TensorOptions options) {
  at::DimVector order;
  for (size_t axis = 0; axis < sizes.size(); ++axis) order.push_back(axis);
  return unfilled(sizes, order, options);
}

Tensor unfilled_like(const Tensor& like, at::ScalarType dtype) {
  const at::TensorOptions options = like.options().dtype(dtype);
  if (like.is_meta()) return at::empty_like(like, options);
  const at::IntArrayRef sizes = like.sizes(), strides = like.strides();
  if (like.is_non_overlapping_and_dense()) return unfilled_strided(sizes, strides, options);
  return unfilled_strided(sizes, at::infer_dense_strides(sizes, strides), options);
}

}  // namespace torchops
