// Between AVX2 or AVX-512 registers of floats and the 16-bit types. A store rounds two registers
// into one, unless kExact says that the values fit already.
#pragma once

#include <immintrin.h>

#include "cpu/dtypes.h"

namespace torchops::cpu {

#ifdef CPU_CAPABILITY_AVX512

inline __m512 load_halves(const Half* from) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}

template <bool kExact>
void store_halves(Half* to, __m512 low, __m512 high) {
  auto* const halves = reinterpret_cast<__m256i*>(to);
  _mm256_storeu_si256(halves, _mm512_cvtps_ph(low, _MM_FROUND_TO_NEAREST_INT));
  _mm256_storeu_si256(halves + 1, _mm512_cvtps_ph(high, _MM_FROUND_TO_NEAREST_INT));
}

inline __m512 load_halves(const BFloat16* from) {
  const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16));
}

// A carry rounds each float's upper half, to even on a tie, and one shuffle collects these halves.
template <bool kExact>
void store_halves(BFloat16* to, __m512 low, __m512 high) {
  const auto rounded = [](__m512 value) {
    const __m512i bits = _mm512_castps_si512(value);
    if (kExact) return bits;
    const __mmask16 odd = _mm512_test_epi32_mask(bits, _mm512_set1_epi32(0x10000));
    const __m512i half =
        _mm512_mask_blend_epi32(odd, _mm512_set1_epi32(0x7fff), _mm512_set1_epi32(0x8000));
    const __mmask16 is_number = _mm512_cmp_ps_mask(value, value, _CMP_ORD_Q);
    return _mm512_mask_add_epi32(_mm512_set1_epi32(-1), is_number, bits, half);
  };
  const __m512i upper_halves =
      _mm512_set_epi16(63, 61, 59, 57, 55, 53, 51, 49, 47, 45, 43, 41, 39, 37, 35, 33, 31, 29, 27,
                       25, 23, 21, 19, 17, 15, 13, 11, 9, 7, 5, 3, 1);
  _mm512_storeu_si512(to, _mm512_permutex2var_epi16(rounded(low), upper_halves, rounded(high)));
}

#else

inline __m256 load_halves(const Half* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

template <bool kExact>
void store_halves(Half* to, __m256 low, __m256 high) {
  auto* const halves = reinterpret_cast<__m128i*>(to);
  _mm_storeu_si128(halves, _mm256_cvtps_ph(low, _MM_FROUND_TO_NEAREST_INT));
  _mm_storeu_si128(halves + 1, _mm256_cvtps_ph(high, _MM_FROUND_TO_NEAREST_INT));
}

// The load itself fills both halves of the register, so one shuffle within each half is enough.
inline __m256 load_halves(const BFloat16* from) {
  const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  const __m256i to_upper_halves =
      _mm256_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7, -1, -1, 8, 9, -1, -1,
                       10, 11, -1, -1, 12, 13, -1, -1, 14, 15);
  return _mm256_castsi256_ps(
      _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(halves), to_upper_halves));
}

template <bool kExact>
void store_halves(BFloat16* to, __m256 low, __m256 high) {
  const auto rounded = [](__m256 value) {
    const __m256i bits = _mm256_castps_si256(value), upper = _mm256_srli_epi32(bits, 16);
    if (kExact) return upper;
    const __m256i half =
        _mm256_add_epi32(_mm256_and_si256(upper, _mm256_set1_epi32(1)), _mm256_set1_epi32(0x7fff));
    const __m256i is_nan = _mm256_castps_si256(_mm256_cmp_ps(value, value, _CMP_UNORD_Q));
    return _mm256_srli_epi32(_mm256_or_si256(_mm256_add_epi32(bits, half), is_nan), 16);
  };
  const __m256i packed = _mm256_packus_epi32(rounded(low), rounded(high));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm256_permute4x64_epi64(packed, 0xd8));
}

#endif

}  // namespace torchops::cpu
