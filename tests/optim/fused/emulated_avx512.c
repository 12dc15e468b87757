/* Stands in for avx512.c: the same loop, with SIMDe's AVX2 code for the AVX-512 instructions. */
#include <immintrin.h>
#include <string.h>
#include "job.h"

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_INLINE /* Or compiling takes many minutes. */
#include <simde/x86/avx512.h>

/* SIMDe 0.7 lacks these. */
#define VECTOR(type) type __attribute__((vector_size(16 * sizeof(type))))
#define CONVERT(x, from, to) __builtin_convertvector((VECTOR(from))(x), VECTOR(to))
#define _mm512_cvtepi32_epi16(x) (__m256i) CONVERT(x, int32_t, int16_t)
#define _mm512_cvtepi32_epi8(x) (__m128i) CONVERT(x, int32_t, int8_t)
#define _mm512_cvtepi8_epi32(x) (__m512i) CONVERT(x, int8_t, int32_t)
#define _mm512_cvtepu16_epi32(x) (__m512i) CONVERT(x, uint16_t, uint32_t)
#define _mm512_cvtepu8_epi32(x) (__m512i) CONVERT(x, uint8_t, uint32_t)
#define _mm512_cvtph_ps(x) (__m512) CONVERT(x, _Float16, float)
#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(x, rounding) (__m256i) CONVERT(x, float, _Float16)
#define _mm512_reduce_max_epu32(x) largest_lane((VECTOR(uint32_t))(x))

static uint32_t largest_lane(VECTOR(uint32_t) x) {
    for (int i = 1; i < 16; i++) x[0] = x[i] > x[0] ? x[i] : x[0];
    return x[0];
}

#define __asm__(pinning) /* No register holds such a vector. */
#define LANES 16
#define KERNEL optlab_chunk_avx512
#include "loop.h"
