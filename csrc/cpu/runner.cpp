#include "cpu/runner.h"

#include <cstring>

namespace torchops::cpu {

Runner::Runner(const Call& call, const Plan& plan, Run run, Index room)
    : call_(call),
      run_(run),
      shares_mask_bytes_(plan.shares_mask_bytes),
      buffers_all_(plan.buffers_all),
      slot_bytes_(round_up(room, kRunMultiple) * size_of(compute_type(call.dtype))),
      memory_(new char[call.slots * slot_bytes_ + kCacheLine]),
      start_(memory_.get() + -reinterpret_cast<uintptr_t>(memory_.get()) % kCacheLine) {
  for (int i = 0; i < call.slots; ++i) {
    if (call.operands[i].is_full()) views_[i] = View(call.operands[i], call.axes, i);
  }
}

void Runner::operator()(Index position, Index count, Index wrap) const {
  const Index whole = count / kRunMultiple * kRunMultiple;
  if (whole > 0) run_whole(position, whole, wrap);
  if (whole < count) run_tail(position + whole, count - whole, whole & wrap);
}

void Runner::run_whole(Index position, Index count, Index wrap) const {
  void* data[kMaxSlots];
  for (int i = 0; i < call_.slots; ++i) {
    const Operand& operand = call_.operands[i];
    data[i] = operand.data || operand.role == Role::kSide ? buffer(i) : nullptr;
    if (operand.is_full()) {
      if (void* direct = buffers_all_ ? nullptr : views_[i].find(position, count, call_.dtype)) {
        data[i] = direct;
      } else if (operand.role == Role::kInput) {
        views_[i].gather(position, count, data[i], call_.dtype);
      }
    } else if (operand.is_mask()) {
      if (position % 8 == 0) {
        data[i] = static_cast<char*>(operand.data) + position / 8;
      } else if (operand.role == Role::kMaskIn) {
        gather_bits(operand.data, position, count, data[i]);
      }
    }
  }

  run_(data, call_.params.data(), count, wrap);

  for (int i = 0; i < call_.slots; ++i) {
    if (data[i] == buffer(i)) write_back(i, position, count, data[i]);
  }
}

void Runner::run_tail(Index position, Index count, Index side_position) const {
  const int side_size = size_of(compute_type(call_.dtype));
  alignas(kCacheLine) char padded[kMaxSlots][kRunMultiple * sizeof(double)];
  const auto side = [&](int i) {
    return static_cast<char*>(buffer(i)) + side_position * side_size;
  };

  void* data[kMaxSlots];
  for (int i = 0; i < call_.slots; ++i) {
    const Operand& operand = call_.operands[i];
    data[i] = operand.data || operand.role == Role::kSide ? padded[i] : nullptr;
    if (!data[i]) continue;
    std::memset(data[i], 0, sizeof(padded[i]));
    if (operand.role == Role::kInput) {
      views_[i].gather(position, count, data[i], call_.dtype);
    } else if (operand.role == Role::kMaskIn) {
      gather_bits(operand.data, position, count, data[i]);
    } else if (operand.role == Role::kSide || operand.role == Role::kReduced) {
      std::memcpy(data[i], side(i), count * side_size);
    }
  }

  run_(data, call_.params.data(), kRunMultiple, -1);

  for (int i = 0; i < call_.slots; ++i) {
    if (!data[i]) continue;
    if (call_.operands[i].role == Role::kReduced) std::memcpy(side(i), data[i], count * side_size);
    write_back(i, position, count, data[i]);
  }
}

void Runner::write_back(int slot, Index position, Index count, void* from) const {
  const Operand& operand = call_.operands[slot];
  if (operand.role == Role::kOutput) {
    views_[slot].scatter(position, count, from, call_.dtype);
  } else if (operand.role == Role::kMaskOut) {
    scatter_bits(operand.data, position, count, from, shares_mask_bytes_);
  }
}

}  // namespace torchops::cpu
