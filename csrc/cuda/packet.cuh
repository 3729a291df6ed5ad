#pragma once

#include "cuda/thread.cuh"

namespace torchops::cuda {

// What a thread loads or stores of one operand in a step.
template <int kWords>
struct PacketOf {
  unsigned word[kWords];
};

// Packets of kLanes elements of kType, in kRoom words. The call's dtype fills four words, and a
// narrower operand fewer. Only integers can be wider.
template <DType kType, int kLanes, int kRoom = kPacketBytes / 4>
struct Format {
  using Packet = PacketOf<kRoom>;
  static constexpr int kSize = size_of(kType), kBytes = kLanes * kSize;
  static constexpr int kWords = (kBytes + 3) / 4;

  // The word in which a lane's bits start, and their place in it.
  static TORCHOPS_INLINE int word_of(int lane) { return lane * kSize / 4; }
  static TORCHOPS_INLINE int shift(int lane) { return lane * kSize % 4 * 8; }

  static TORCHOPS_INLINE bool is_aligned(const char* address) {
    return reinterpret_cast<unsigned long long>(address) % alignment(kType, kLanes) == 0;
  }

  static TORCHOPS_INLINE Packet load(const char* from) {
    if constexpr (kBytes >= 16) {
      Packet packet;
      TORCHOPS_UNROLL
      for (int i = 0; i < kWords; i += 4) {
        const uint4 words = reinterpret_cast<const uint4*>(from)[i / 4];
        unsigned* const word = packet.word + i;
        word[0] = words.x, word[1] = words.y, word[2] = words.z, word[3] = words.w;
      }
      return packet;
    } else if constexpr (kBytes == 8) {
      const uint2 words = *reinterpret_cast<const uint2*>(from);
      return {{words.x, words.y}};
    } else {
      return {{*reinterpret_cast<const Word*>(from)}};
    }
  }
  static TORCHOPS_INLINE void store(char* to, const Packet& packet) {
    const unsigned* word = packet.word;
    if constexpr (kBytes >= 16) {
      TORCHOPS_UNROLL
      for (int i = 0; i < kWords; i += 4) {
        reinterpret_cast<uint4*>(to)[i / 4] = {word[i], word[i + 1], word[i + 2], word[i + 3]};
      }
    } else if constexpr (kBytes == 8) {
      *reinterpret_cast<uint2*>(to) = {word[0], word[1]};
    } else {
      *reinterpret_cast<Word*>(to) = word[0];
    }
  }

  // The first `lanes` elements, at any alignment. A stride of 0 repeats one.
  static TORCHOPS_INLINE Packet load(const char* from, int lanes, int stride) {
    if (lanes == kLanes && stride == 1 && is_aligned(from)) return load(from);
    return gather(from, lanes, stride * kSize);
  }
  static TORCHOPS_INLINE void store(char* to, const Packet& packet, int lanes) {
    if (lanes == kLanes && is_aligned(to)) return store(to, packet);
    scatter(to, packet, lanes, kSize);
  }

  // The same, one element at a time. They lie `apart` bytes apart.
  template <class Bytes>
  static TORCHOPS_INLINE Packet gather(const char* from, int lanes, Bytes apart) {
    Element elements[kLanes] = {};
    TORCHOPS_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i < lanes) elements[i] = Element::fetch<true>(from + i * apart, kType, 0);
    }
    Packet packet = {};
    TORCHOPS_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      packet.word[word_of(i)] |= elements[i].low << shift(i);
      if constexpr (kSize == 8) packet.word[word_of(i) + 1] = elements[i].high;
    }
    return packet;
  }
  template <class Bytes>
  static TORCHOPS_INLINE void scatter(char* to, const Packet& packet, int lanes, Bytes apart) {
    TORCHOPS_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i >= lanes) continue;
      char* const own = to + i * apart;
      const unsigned element = packet.word[word_of(i)] >> shift(i);
      if constexpr (kSize == 8)
        *reinterpret_cast<uint2*>(own) = {element, packet.word[word_of(i) + 1]};
      if constexpr (kSize == 4) *reinterpret_cast<unsigned*>(own) = element;
      if constexpr (kSize == 2) *reinterpret_cast<unsigned short*>(own) = element;
      if constexpr (kSize == 1) *reinterpret_cast<unsigned char*>(own) = element;
    }
  }

  template <class V>
  static TORCHOPS_INLINE void decode(const Packet& packet, V& values) {
    TORCHOPS_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if constexpr (kSize == 8) {
        values.part[i] = __hiloint2double(packet.word[2 * i + 1], packet.word[2 * i]);
      } else if constexpr (kSize == 4) {
        values.part[i] = __uint_as_float(packet.word[i]);
      } else if constexpr (kSize == 2) {
        values.part[i] = widen<kType>(packet.word[i / 2], i % 2);
      } else {
        const Element byte{packet.word[i / 4] >> shift(i) & 0xff};
        values.part[i] = byte.decode<float, true>(kType);
      }
    }
  }
  template <class V>
  static TORCHOPS_INLINE Packet encode(const V& values) {
    Packet packet;
    TORCHOPS_UNROLL
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kSize == 8) {
        packet.word[i] =
            i % 2 ? __double2hiint(values.part[i / 2]) : __double2loint(values.part[i / 2]);
      } else if constexpr (kSize == 4) {
        packet.word[i] = __float_as_uint(values.part[i]);
      } else if constexpr (kSize == 2) {
        packet.word[i] = narrow<kType>(values.part[2 * i], values.part[2 * i + 1]);
      } else {
        packet.word[i] = 0;
        TORCHOPS_UNROLL
        for (int j = 0; j < 4; ++j) {
          packet.word[i] |= unsigned{saturated(kType, values.part[4 * i + j])} << shift(j);
        }
      }
    }
    return packet;
  }

  template <class Int, class V>
  static TORCHOPS_INLINE void decode(const Packet& packet, Integers<Int, V>& values) {
    TORCHOPS_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      Element element{packet.word[word_of(i)] >> shift(i) & kLaneBits, 0};
      if constexpr (kSize == 8) element.high = packet.word[word_of(i) + 1];
      element.decode_to<true>(values.part[i], kType);
    }
  }
  template <class Int, class V>
  static TORCHOPS_INLINE Packet encode(const Integers<Int, V>& values) {
    Packet packet = {};
    TORCHOPS_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      packet.word[word_of(i)] |= (static_cast<unsigned>(values.part[i]) & kLaneBits) << shift(i);
      if constexpr (kSize == 8) packet.word[word_of(i) + 1] = values.part[i] >> 32;
    }
    return packet;
  }

 private:
  using Word = Choose<kBytes == 2, unsigned short, unsigned>;  // of a packet that has only one
  static constexpr unsigned kLaneBits = kSize >= 4 ? ~0u : kSize == 2 ? 0xffff : 0xff;
};

// How many of a packet's lanes exist, when `left` elements remain.
template <int kLanes>
TORCHOPS_INLINE int lanes_of(Index left) {
  return left >= kLanes ? kLanes : left > 0 ? static_cast<int>(left) : 0;
}

// A packet's bits of a mask. They are summed as floats, which end up in the low bits of 2^23: a
// function with a mask already crowds the unit that does comparisons and bitwise logic.
template <class V>
TORCHOPS_INLINE unsigned bits_of(const typename V::Mask& mask) {
  float sum = 0x1p23f;
  TORCHOPS_UNROLL
  for (int i = 0; i < V::kParts; ++i) {
    asm("{ .reg .pred set; setp.ne.u32 set, %1, 0; @set add.f32 %0, %0, %2; }"
        : "+f"(sum)
        : "r"(unsigned{mask.part[i]}), "f"(float(1 << i)));
  }
  return __float_as_uint(sum) & 0xff;
}

// Stores a packet's bits of a mask, which start at `bit` of `byte`. Called by the whole warp: with
// fewer than eight lanes, neighbouring threads fill a byte together.
template <int kLanes>
TORCHOPS_INLINE void store_byte(unsigned char* byte, int bit, unsigned bits, bool exists) {
  TORCHOPS_UNROLL
  for (int filled = kLanes; filled < 8; filled *= 2) {
    bits |= __shfl_down_sync(kWholeWarp, bits, filled / kLanes) << filled;
  }
  if constexpr (kLanes < 8) exists &= bit == 0;
  if (exists) *byte = static_cast<unsigned char>(bits);
}

}  // namespace torchops::cuda
