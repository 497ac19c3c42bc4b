// All that differs between instruction sets. The kernels are written over these few functions and the
// compiler's own vector types.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__x86_64__)
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

namespace qjax {

#if defined(__AVX512BW__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#else
constexpr int kLanes = 4, kRegisters = 32;
#endif

// `dot` adds kDepth products to each lane. Its first operand is a signed byte plus kShift.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
constexpr int kDepth = 4, kShift = 128;
#elif defined(__x86_64__)
constexpr int kDepth = 2, kShift = 0;  // in 16 bits, since the instruction for bytes saturates
#else
constexpr int kDepth = 4, kShift = 0;
#endif

using Element = std::conditional_t<kDepth == 4, int8_t, int16_t>;
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Floats = float __attribute__((vector_size(4 * kLanes)));

template <typename T>
inline T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <typename T>
inline void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

inline Ints splat(int32_t value) { return Ints{} + value; }

template <typename T>
inline T clamp(T x, T lowest, T highest) {
  x = x > lowest ? x : lowest;
  return x < highest ? x : highest;
}

// widen: kLanes unsigned bytes. store_bytes, store_shorts: the low bits of each lane.
// high_words: those of the 64-bit products. nearest: ties to even.
#if defined(__AVX512BW__)

inline Ints widen(const void* bytes) { return (Ints)_mm512_cvtepu8_epi32(load<__m128i>(bytes)); }
inline void store_bytes(void* to, Ints x) { store(to, _mm512_cvtepi32_epi8((__m512i)x)); }
inline Ints pair_sums(Ints x, Ints w) { return (Ints)_mm512_madd_epi16((__m512i)x, (__m512i)w); }
inline Ints nearest(Floats x) { return (Ints)_mm512_cvtps_epi32((__m512)x); }
inline bool any_zero(Ints x) { return _mm512_testn_epi32_mask((__m512i)x, (__m512i)x); }
inline Ints high_words(Ints a, Ints b) {
  auto odd_lanes = [](Ints x) { return _mm512_srli_epi64((__m512i)x, 32); };
  __m512i even = _mm512_mul_epi32((__m512i)a, (__m512i)b), odd = _mm512_mul_epi32(odd_lanes(a), odd_lanes(b));
  return (Ints)_mm512_mask_shuffle_epi32(odd, 0x5555, even, _MM_PERM_DDBB);
}

#elif defined(__AVX2__)

inline Ints widen(const void* bytes) { return (Ints)_mm256_cvtepu8_epi32(_mm_loadu_si64(bytes)); }
inline void store_bytes(void* to, Ints x) {
  __m256i low = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
  _mm_storeu_si64(to, _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}
inline Ints pair_sums(Ints x, Ints w) { return (Ints)_mm256_madd_epi16((__m256i)x, (__m256i)w); }
inline Ints nearest(Floats x) { return (Ints)_mm256_cvtps_epi32((__m256)x); }
inline bool any_zero(Ints x) { return _mm256_movemask_epi8((__m256i)(x == 0)); }
inline Ints high_words(Ints a, Ints b) {
  auto odd_lanes = [](Ints x) { return _mm256_srli_epi64((__m256i)x, 32); };
  __m256i even = _mm256_mul_epi32((__m256i)a, (__m256i)b), odd = _mm256_mul_epi32(odd_lanes(a), odd_lanes(b));
  return (Ints)_mm256_blend_epi32(odd, odd_lanes((Ints)even), 0x55);
}

#else

inline Ints widen(const void* bytes) {
  return (Ints)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(bytes)))));
}
inline void store_bytes(void* to, Ints x) {
  store(to, __builtin_convertvector(x, int8_t __attribute__((vector_size(kLanes)))));
}
inline Ints nearest(Floats x) { return vcvtnq_s32_f32(x); }
inline bool any_zero(Ints x) { return vminvq_u32((Words)x) == 0; }
inline Ints high_words(Ints a, Ints b) {
  return vuzp2q_s32((Ints)vmull_s32(vget_low_s32(a), vget_low_s32(b)), (Ints)vmull_high_s32(a, b));
}

#endif

inline void store_shorts(void* to, Ints x) {
  store(to, __builtin_convertvector(x, int16_t __attribute__((vector_size(2 * kLanes)))));
}

// Sums wrap, and never saturate. The x86 forms pin the sum to its register: GCC would copy it in each step.
inline Ints dot(Ints sum, Ints x, Ints w) {
#if defined(__AVX512VNNI__)
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(w));
#elif defined(__AVXVNNI__)
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(x), "xm"(w));
#elif defined(__x86_64__)
  asm("vpaddd %1, %0, %0" : "+v"(sum) : "v"(pair_sums(x, w)));
#else
  sum = vdotq_s32(sum, (int8x16_t)x, (int8x16_t)w);
#endif
  return sum;
}

// An operand of `dot` has kDepth elements in each lane. This is kLanes signed bytes as element `place`.
inline Ints as_element(const void* bytes, int place) {
  Ints x = widen(bytes);
  if (kDepth == 2) x = ((x ^ 128) - 128) & 0xffff;
  return (Ints)((Words)x << (32 / kDepth * place));
}

constexpr int kPanelVectors = kRegisters / 8;

// kDepth rows of signed bytes as kPanelVectors operands of `dot`, with a column in each lane.
inline void interleave(const int8_t* const* rows, Ints* operands) {
#if defined(__AVX512VNNI__)  // a third of the general form's instructions, which shows at a batch of one
  const Ints order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  auto row = [&](int j) { return _mm512_permutexvar_epi32((__m512i)order, load<__m512i>(rows[j])); };
  const __m512i a = row(0), b = row(1), c = row(2), d = row(3);
  const __m512i pairs[] = {_mm512_unpacklo_epi8(a, b), _mm512_unpacklo_epi8(c, d), _mm512_unpackhi_epi8(a, b),
                           _mm512_unpackhi_epi8(c, d)};
  for (int v = 0; v < 4; v += 2) {
    operands[v] = (Ints)_mm512_unpacklo_epi16(pairs[v], pairs[v + 1]);
    operands[v + 1] = (Ints)_mm512_unpackhi_epi16(pairs[v], pairs[v + 1]);
  }
#elif defined(__AVX2__) && !defined(__AVX512BW__) && !defined(__AVXVNNI__)
  const __m128i a = load<__m128i>(rows[0]), b = load<__m128i>(rows[1]);
  operands[0] = (Ints)_mm256_cvtepi8_epi16(_mm_unpacklo_epi8(a, b));
  operands[1] = (Ints)_mm256_cvtepi8_epi16(_mm_unpackhi_epi8(a, b));
#else
  for (int v = 0; v < kPanelVectors; ++v) {
    operands[v] = Ints{};
    for (int j = 0; j < kDepth; ++j) operands[v] |= as_element(rows[j] + v * kLanes, j);
  }
#endif
}

// What a sum must start from to be that of the signed bytes.
inline Ints without_shift(Ints sum, Ints w) {
  return kShift ? sum - dot(Ints{}, splat(int32_t(0x80808080)), w) : sum;
}

}  // namespace qjax
