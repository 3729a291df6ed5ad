#include "runtime/mask.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <numeric>

#include "runtime/allocation.h"
#include "runtime/torch_private.h"

namespace torchops {

static c10::SymInt mask_bytes(const Tensor& x) { return (x.sym_numel() + 7) / 8; }

void check_mask(const char* op, const Tensor& mask, const Tensor& x) {
  check_device(op, {"the mask", mask}, {"grad", x});
  check_memory(op, {"the mask", mask});
  TORCH_CHECK(mask.scalar_type() == at::kByte && mask.dim() == 1 && mask.is_contiguous() &&
                  mask.sym_size(0) == mask_bytes(x),
              op, ": the mask must be ", mask_bytes(x), " contiguous uint8 values, but is ",
              mask.scalar_type(), " of shape ", mask.sym_sizes());
}

// A GPU writes some masks a word at a time, so the storage is rounded up.
Tensor empty_mask(const Tensor& x) {
  const at::TensorOptions options = x.options().dtype(at::kByte);
  if (x.is_meta()) return at::empty_symint({mask_bytes(x)}, options);
  const int64_t bytes = mask_bytes(x).expect_int();
  Tensor mask = unfilled_strided({(bytes + 3) / 4 * 4}, {1}, options);
  torch_private::truncate(mask, bytes);
  return mask;
}

void check_order(const char* op, at::IntArrayRef order, int64_t rank) {
  at::DimVector axes(rank);
  std::iota(axes.begin(), axes.end(), 0);
  TORCH_CHECK(std::is_permutation(axes.begin(), axes.end(), order.begin(), order.end()), op,
              ": order must be a permutation of ", rank, " axes, but is ", order);
}

Tensor signs_of(const Tensor& mask, const Tensor& like, at::IntArrayRef order) {
  const Tensor bits = mask.unsqueeze(1).bitwise_right_shift(at::arange(8, mask.options()));
  c10::SymDimVector strides(order.size());
  c10::SymInt dense = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    strides[*axis] = dense;
    dense *= like.sym_size(*axis);
  }
  const Tensor set = bits.bitwise_and(1).as_strided_symint(like.sym_sizes(), strides);
  return set.to(like.scalar_type()).mul(2).sub(1);
}

}  // namespace torchops
