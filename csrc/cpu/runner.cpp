#include "cpu/runner.h"

#include <c10/util/ArrayRef.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <vector>

namespace torchops::cpu {
namespace {

// Kept from call to call, since malloc would take as long as a small call's arithmetic.
char* scratch(size_t bytes) {
  struct alignas(kCacheLine) Line {
    char bytes[kCacheLine];
  };
  thread_local std::vector<Line> lines;
#ifdef __SANITIZE_ADDRESS__
  lines = std::vector<Line>();  // so that an overrun leaves the allocation
#endif
  if (lines.size() * kCacheLine <= bytes) lines.resize(bytes / kCacheLine + 1);
  return lines.front().bytes;
}

// False for a page that has been mapped and not yet touched.
bool is_resident([[maybe_unused]] const char* address) {
  unsigned char state = 0;
#ifdef __linux__
  const uintptr_t page = reinterpret_cast<uintptr_t>(address) / getpagesize() * getpagesize();
  mincore(reinterpret_cast<void*>(page), 1, &state);
#endif
  return state & 1;
}

// The size of the widest element in any buffer.
int widest_held(const Call& call) {
  int size = size_of(compute_type(call.dtype));
  for (int i = 0; i < call.slots; ++i) {
    if (call.holds_integers(i)) size = std::max(size, size_of(call.operands[i].dtype));
  }
  return size;
}

// Copies to any address, with streaming stores for its whole cache lines.
void stream_bytes(void* destination, const void* source, Index bytes) {
  char* const to = static_cast<char*>(destination);
  const char* const from = static_cast<const char*>(source);
  Index done = std::min<Index>(bytes, -reinterpret_cast<uintptr_t>(to) % kCacheLine);
  std::memcpy(to, from, done);
  for (; done + kCacheLine <= bytes; done += kCacheLine) {
    alignas(kCacheLine) char line[kCacheLine];
    std::memcpy(line, from + done, kCacheLine);
    stream<kCacheLine>(to + done, line);
  }
  std::memcpy(to + done, from + done, bytes - done);
}

// Repeats the first `count` elements until there are kRunMultiple.
void repeat(void* elements, Index count, DType dtype) {
  char* const bytes = static_cast<char*>(elements);
  const Index end = kRunMultiple * size_of(dtype);
  for (Index filled = count * size_of(dtype); filled < end; filled *= 2) {
    std::memcpy(bytes + filled, bytes, std::min(filled, end - filled));
  }
}

bool writes_in_place(const Call& call) {
  const auto operands = c10::ArrayRef(call.operands.data(), call.slots);
  for (const Operand& output : operands) {
    if (!output.data || output.role != Role::kOutput) continue;
    const auto reads_it = [&](const Operand& input) {
      return input.role == Role::kInput && input.data == output.data;
    };
    if (std::any_of(operands.begin(), operands.end(), reads_it)) return true;
  }
  return false;
}

}  // namespace

bool is_worth_streaming(const Call& call, const Plan& plan) {
  if (!kCanStream || plan.numel * size_of(call.dtype) < kStreamedBytes) return false;
  for (const Operand& output : c10::ArrayRef(call.operands.data(), call.slots)) {
    if (!output.data || output.role != Role::kOutput) continue;
    if (!is_resident(static_cast<char*>(output.data) + plan.numel / 2)) return false;
  }
  return call.has(Role::kOutput) && !writes_in_place(call);
}

Runner::Runner(const Call& call, const Plan& plan, Kernel kernel, Index room, bool streams)
    : call_(call),
      kernel_(kernel),
      shares_mask_bytes_(plan.shares_mask_bytes),
      buffers_all_(plan.buffers_all),
      has_mask_(call.has_mask()),
      streams_(streams),
      numel_(plan.numel),
      slot_bytes_(round_up(room, kRunMultiple) * widest_held(call)),
      start_(scratch(call.slots * slot_bytes_)),
      is_direct_(!buffers_all_),
      views_(call.slots) {
  for (int i = 0; i < call.slots; ++i) {
    const Operand& operand = call.operands[i];
    const DType of_floats = operand.is_full() ? call.dtype : compute_type(call.dtype);
    held_[i] = call.holds_integers(i) ? operand.dtype : of_floats;
    bits_[i] = operand.is_full() ? 8 * size_of(held_[i]) : operand.is_mask();
    const bool is_used = operand.data || operand.role == Role::kBroadcast;
    origins_[i] = static_cast<char*>(bits_[i] ? operand.data : is_used ? buffer(i) : nullptr);
    if (!operand.is_full()) continue;
    views_[i] = View(operand, call.axes, i);
    is_direct_ &= views_[i].find(0, plan.numel, held_[i]) != nullptr;
  }
}

void Runner::load_constant(int slot, const View& view, Index position) const {
  load(slot, view, position, 1);
  visit_size(held_[slot], [&](auto tag) {
    typename decltype(tag)::type bits;
    std::memcpy(&bits, buffer(slot), sizeof(bits));
    for (Index i = 1; i < kRunMultiple; ++i) {
      std::memcpy(values<char>(slot) + i * sizeof(bits), &bits, sizeof(bits));
    }
  });
}

void Runner::operator()(Index position, Index count, Ring ring) const {
  const Index whole = count / kRunMultiple * kRunMultiple;
  if (whole > 0) {
    is_direct_from(position) ? run_direct(position, whole, ring)
                             : run_buffered(position, whole, ring);
  }
  if (whole < count)
    run_tail(position + whole, count - whole, whole % ring.period, ring.is_constant);
}

// A result is written where it lies if its plane's last step runs over only into later planes of
// this call. Otherwise it goes through a buffer, as it does to be streamed.
void Runner::operator()(Index position, Planes planes) const {
  const Index last = ceil_div(planes.overrun(), planes.pitch);
  Index direct = call_.has(Role::kOutput) ? std::max<Index>(planes.count - last, 0) : planes.count;
  if (streams_ || (last > 0 && writes_in_place(call_))) direct = 0;
  const Planes rest{planes.count - direct, planes.length, planes.pitch};
  if (direct > 0) run_planes(position, 0, {direct, planes.length, planes.pitch}, true);
  if (rest.count > 0) run_planes(position + direct * planes.pitch, direct, rest, false);
}

void Runner::run_planes(Index position, Index first, Planes planes, bool writes_directly) const {
  const Index span = planes.span(), reach = span + planes.overrun();
  void* data[kMaxSlots];
  for (int i = 0; i < call_.slots; ++i) {
    const Operand& operand = call_.operands[i];
    if (operand.is_full()) {
      const bool is_input = operand.role == Role::kInput;
      const bool may_stay =
          !buffers_all_ && position + reach <= numel_ && (is_input || writes_directly);
      if ((data[i] = may_stay ? views_[i].find(position, reach, held_[i]) : nullptr)) continue;
      data[i] = buffer(i);
      if (is_input) views_[i].gather(position, span, data[i], held_[i]);
    } else if (operand.is_mask()) {
      data[i] = buffer(i);
      if (operand.role == Role::kMaskIn) gather_bits(operand.data, position, span, data[i]);
    } else {
      data[i] = origins_[i] ? origins_[i] + first * size_of(held_[i]) : nullptr;
    }
  }

  kernel_.run_planes(data, call_.params.data(), planes);

  for (int i = 0; i < call_.slots; ++i) {
    if (data[i] != buffer(i)) continue;
    if (call_.operands[i].role == Role::kOutput && streams_ && is_direct_) {
      stream_bytes(address(i, position), data[i], span * size_of(held_[i]));
    } else {
      write_back(i, position, span, data[i]);
    }
  }
}

void Runner::run_direct(Index position, Index count, Ring ring) const {
  void* data[kMaxSlots];
  for (int i = 0; i < call_.slots; ++i) data[i] = address(i, position);
  bool streams = streams_;
  for (int i = 0; streams && i < call_.slots; ++i) {
    streams = call_.operands[i].role != Role::kOutput ||
              reinterpret_cast<uintptr_t>(data[i]) % kCacheLine == 0;
  }
  kernel_.run(data, call_.params.data(), count, ring, streams);
}

void Runner::run_buffered(Index position, Index count, Ring ring) const {
  void* data[kMaxSlots];
  for (int i = 0; i < call_.slots; ++i) {
    const Operand& operand = call_.operands[i];
    if (operand.is_full()) {
      data[i] = buffers_all_ ? nullptr : views_[i].find(position, count, held_[i]);
      if (data[i]) continue;
      data[i] = buffer(i);
      if (operand.role == Role::kInput) views_[i].gather(position, count, data[i], held_[i]);
    } else if (operand.is_mask() && position % 8 != 0) {
      data[i] = buffer(i);
      if (operand.role == Role::kMaskIn) gather_bits(operand.data, position, count, data[i]);
    } else {
      data[i] = address(i, position);
    }
  }

  kernel_.run(data, call_.params.data(), count, ring, /*streams=*/false);

  for (int i = 0; i < call_.slots; ++i) {
    if (data[i] == buffer(i)) write_back(i, position, count, data[i]);
  }
}

// The lanes past `count` repeat the others. Zeros could be divided by, which raises for integers.
void Runner::run_tail(Index position, Index count, Index turn, bool is_constant) const {
  alignas(kCacheLine) char padded[kMaxSlots][kRunMultiple * sizeof(double)];
  const auto values = [&](int i) {
    const bool stays = is_constant && call_.operands[i].role == Role::kBroadcast;
    return static_cast<char*>(buffer(i)) + (stays ? 0 : turn) * size_of(held_[i]);
  };

  void* data[kMaxSlots];
  for (int i = 0; i < call_.slots; ++i) {
    const Operand& operand = call_.operands[i];
    data[i] = origins_[i] ? padded[i] : nullptr;
    if (!data[i]) continue;
    if (operand.role == Role::kInput) {
      views_[i].gather(position, count, data[i], held_[i]);
      repeat(data[i], count, held_[i]);
    } else if (operand.role == Role::kBroadcast || operand.role == Role::kReduced) {
      std::memcpy(data[i], values(i), count * size_of(held_[i]));
      repeat(data[i], count, held_[i]);
    } else if (operand.is_mask()) {
      std::memset(data[i], 0, sizeof(padded[i]));
      if (operand.role == Role::kMaskIn) gather_bits(operand.data, position, count, data[i]);
    }
  }

  kernel_.run(data, call_.params.data(), kRunMultiple, {kRunMultiple, false}, /*streams=*/false);

  for (int i = 0; i < call_.slots; ++i) {
    if (!data[i]) continue;
    if (call_.operands[i].role == Role::kReduced)
      std::memcpy(values(i), data[i], count * size_of(held_[i]));
    write_back(i, position, count, data[i]);
  }
}

void Runner::write_back(int slot, Index position, Index count, void* from) const {
  const Operand& operand = call_.operands[slot];
  if (operand.role == Role::kOutput) {
    views_[slot].scatter(position, count, from, held_[slot]);
  } else if (operand.role == Role::kMaskOut) {
    scatter_bits(operand.data, position, count, from, shares_mask_bytes_);
  }
}

}  // namespace torchops::cpu
