#pragma once

#include "cuda/thread.cuh"

namespace torchops::cuda {

// What a thread loads or stores at once.
struct Packet {
  unsigned word[4];
};

// Packets of kLanes elements of kType. Beside float32 operands, 16-bit ones fill only two words.
template <DType kType, int kLanes>
struct Format {
  static constexpr int kSize = size_of(kType);
  static constexpr int kWords = kLanes * kSize / 4;

  static TORCHOPS_INLINE bool is_aligned(const char* address) {
    return reinterpret_cast<unsigned long long>(address) % (4 * kWords) == 0;
  }

  static TORCHOPS_INLINE Packet load(const char* from) {
    if constexpr (kWords == 4) {
      const uint4 words = *reinterpret_cast<const uint4*>(from);
      return {{words.x, words.y, words.z, words.w}};
    } else {
      const uint2 words = *reinterpret_cast<const uint2*>(from);
      return {{words.x, words.y}};
    }
  }
  static TORCHOPS_INLINE void store(char* to, const Packet& packet) {
    const unsigned* word = packet.word;
    if constexpr (kWords == 4) {
      *reinterpret_cast<uint4*>(to) = {word[0], word[1], word[2], word[3]};
    } else {
      *reinterpret_cast<uint2*>(to) = {word[0], word[1]};
    }
  }

  // The first `lanes` elements, at any alignment. A stride of 0 repeats one.
  static TORCHOPS_INLINE Packet load(const char* from, int lanes, int stride) {
    if (lanes == kLanes && stride == 1 && is_aligned(from)) return load(from);
    unsigned element[kLanes] = {};
    TORCHOPS_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i >= lanes) continue;
      element[i] = kSize == 4 ? reinterpret_cast<const unsigned*>(from)[i * stride]
                              : reinterpret_cast<const unsigned short*>(from)[i * stride];
    }
    Packet packet;
    TORCHOPS_UNROLL
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kSize == 4) {
        packet.word[i] = element[i];
      } else {
        packet.word[i] = element[2 * i] | element[2 * i + 1] << 16;
      }
    }
    return packet;
  }
  static TORCHOPS_INLINE void store(char* to, const Packet& packet, int lanes) {
    if (lanes == kLanes && is_aligned(to)) return store(to, packet);
    TORCHOPS_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i >= lanes) continue;
      if constexpr (kSize == 4) {
        reinterpret_cast<unsigned*>(to)[i] = packet.word[i];
      } else {
        reinterpret_cast<unsigned short*>(to)[i] = packet.word[i / 2] >> (i % 2 * 16);
      }
    }
  }

  template <class V>
  static TORCHOPS_INLINE void decode(const Packet& packet, V& values) {
    TORCHOPS_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if constexpr (kSize == 4) {
        values.part[i] = __uint_as_float(packet.word[i]);
      } else {
        values.part[i] = widen<kType>(packet.word[i / 2], i % 2);
      }
    }
  }
  template <class V>
  static TORCHOPS_INLINE Packet encode(const V& values) {
    Packet packet;
    TORCHOPS_UNROLL
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kSize == 4) {
        packet.word[i] = __float_as_uint(values.part[i]);
      } else {
        packet.word[i] = narrow<kType>(values.part[2 * i], values.part[2 * i + 1]);
      }
    }
    return packet;
  }
};

}  // namespace torchops::cuda
