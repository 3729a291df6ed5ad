// Note [Streaming stores]
// An ordinary store first reads the line that it will overwrite. A result that is too large to stay
// in the cache is better sent past it, which takes a third off a pass. That does not pay where the
// line is in the cache already: in place, or in a page that the system has only just zeroed.
#pragma once

#include <cstddef>
#include <cstring>

#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
#include <immintrin.h>
#define TORCHOPS_STREAMS 1
#else
#define TORCHOPS_STREAMS 0
#endif

namespace torchops::cpu {

constexpr bool kCanStream = TORCHOPS_STREAMS;

#if TORCHOPS_STREAMS

// Both addresses start a cache line.
template <size_t kBytes>
__attribute__((always_inline)) inline void stream(void* to, const void* from) {
#ifdef CPU_CAPABILITY_AVX512
  for (size_t i = 0; i < kBytes / 64; ++i) {
    _mm512_stream_si512(static_cast<__m512i*>(to) + i, static_cast<const __m512i*>(from)[i]);
  }
#else
  for (size_t i = 0; i < kBytes / 32; ++i) {
    _mm256_stream_si256(static_cast<__m256i*>(to) + i, static_cast<const __m256i*>(from)[i]);
  }
#endif
}

// Until this, another thread may not see what this one has streamed.
inline void finish_streaming() { _mm_sfence(); }

#else

template <size_t kBytes>
void stream(void* to, const void* from) {
  std::memcpy(to, from, kBytes);
}
inline void finish_streaming() {}

#endif
#undef TORCHOPS_STREAMS

}  // namespace torchops::cpu
