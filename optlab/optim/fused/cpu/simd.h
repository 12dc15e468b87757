/* Vectors of LANES 32-bit values, and the few operations that C's operators do not give.
 *
 * Every operation is exact or correctly rounded, and only multiply_add() is fused, so all
 * instruction sets give the same bits.
 */
#define INLINE static inline __attribute__((always_inline))

#define RARELY(condition) __builtin_expect(!!(condition), 0)
#define UNROLLED _Pragma("GCC unroll 16")

/* One vector's way from memory through a square root and a division takes about a hundred cycles,
 * more than the processor can look past. So each stage is done for a GROUP before the next. */
#define GROUP 4
#define EACH \
    UNROLLED \
    for (int j = 0; j < GROUP; j++)

/* Makes the compiler keep a value in a register, and not load or compute it again at each use. */
#if LANES > 4
#define PIN_VECTOR(x) __asm__("" : "+v"(x))
#else
#define PIN_VECTOR(x)
#endif

/* Makes it load again what it has stored, where holding that in registers would spill others. */
#define FORGET_MEMORY __asm__ volatile("" ::: "memory")

/* Elements of `a` and then `b`, by index. */
#if defined(__clang__)
#define SHUFFLE __builtin_shufflevector
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (__typeof__(a)){__VA_ARGS__})
#endif

typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));

typedef uint16_t vh __attribute__((vector_size(4 * LANES))); /* the halves of each lane */

INLINE vu splat(uint32_t x) { return (vu){0} + x; }
INLINE vu load32(const void *at) {
    vu x;
    __builtin_memcpy(&x, at, sizeof x);
    return x;
}
INLINE void store32(void *at, vu x) { __builtin_memcpy(at, &x, sizeof x); }
INLINE vu choose(vi mask, vu yes, vu no) { return (yes & (vu)mask) | (no & ~(vu)mask); }
INLINE vf to_float(vi x) { return __builtin_convertvector(x, vf); }
INLINE vi to_int(vf x) { return __builtin_convertvector(x, vi); }
INLINE vu magnitude(vf x) { return (vu)x & 0x7fffffffu; }
INLINE float from_bits(uint32_t x) {
    float f;
    __builtin_memcpy(&f, &x, 4);
    return f;
}
INLINE uint32_t to_bits(float f) {
    uint32_t x;
    __builtin_memcpy(&x, &f, 4);
    return x;
}

#if LANES == 16

INLINE vf root(vf x) { return (vf)_mm512_sqrt_ps((__m512)x); }
INLINE vf multiply_add(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vu most(vu a, vu b) { return (vu)_mm512_max_epu32((__m512i)a, (__m512i)b); }
INLINE vu least(vu a, vu b) { return (vu)_mm512_min_epu32((__m512i)a, (__m512i)b); }
INLINE uint32_t largest(vu x) { return _mm512_reduce_max_epu32((__m512i)x); }
INLINE vu load_u8(const void *at) { return (vu)_mm512_cvtepu8_epi32(_mm_loadu_si128(at)); }
INLINE vi load_i8(const void *at) { return (vi)_mm512_cvtepi8_epi32(_mm_loadu_si128(at)); }
INLINE vu load_u16(const void *at) { return (vu)_mm512_cvtepu16_epi32(_mm256_loadu_si256(at)); }
INLINE void store8(void *at, vu x) { _mm_storeu_si128(at, _mm512_cvtepi32_epi8((__m512i)x)); }
INLINE void store16(void *at, vu x) { _mm256_storeu_si256(at, _mm512_cvtepi32_epi16((__m512i)x)); }
INLINE vf load_fp16(const void *at) { return (vf)_mm512_cvtph_ps(_mm256_loadu_si256(at)); }
INLINE void store_fp16(void *at, vf x) {
    _mm256_storeu_si256(at, _mm512_cvtps_ph((__m512)x, _MM_FROUND_TO_NEAREST_INT));
}
INLINE vf load_bf16(const void *at) {
    const vu from = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (vf)_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, (__m512i)(from << 16),
                                              _mm512_castsi256_si512(_mm256_loadu_si256(at)));
}
/* The high half of each lane of two vectors: bf16, without rounding. */
INLINE vu high_halves(vu a, vu b) {
    const vh from = {1,  3,  5,  7,  9,  11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31,
                     33, 35, 37, 39, 41, 43, 45, 47, 49, 51, 53, 55, 57, 59, 61, 63};
    return (vu)_mm512_permutex2var_epi16((__m512i)a, (__m512i)from, (__m512i)b);
}
/* Four vectors as bytes. Signed values must fit; unsigned ones below zero become zero. */
INLINE vu to_bytes(const vi *x, int is_signed) {
    const vi order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    __m512i a = _mm512_packs_epi32((__m512i)x[0], (__m512i)x[1]),
            b = _mm512_packs_epi32((__m512i)x[2], (__m512i)x[3]);
    a = is_signed ? _mm512_packs_epi16(a, b) : _mm512_packus_epi16(a, b);
    return (vu)_mm512_permutexvar_epi32((__m512i)order, a);
}
/* The larger of `peak` and a finite magnitude. */
INLINE vu raise_peak(vu peak, vf x) { return (vu)_mm512_range_ps((__m512)peak, (__m512)x, 11); }
/* Three reductions for little more than the price of one. */
INLINE void largest3(vu a, vu b, vu c, uint32_t *out) {
    __m512i x = (__m512i)a, y = (__m512i)b, z = (__m512i)c;
    x = _mm512_max_epu32(_mm512_unpacklo_epi32(x, y), _mm512_unpackhi_epi32(x, y));
    z = _mm512_max_epu32(z, _mm512_srli_epi64(z, 32));
    x = _mm512_max_epu32(_mm512_unpacklo_epi64(x, z), _mm512_unpackhi_epi64(x, z));
    __m256i half = _mm256_max_epu32(_mm512_castsi512_si256(x), _mm512_extracti64x4_epi64(x, 1));
    _mm_storeu_si128((void *)out, _mm_max_epu32(_mm256_castsi256_si128(half),
                                                _mm256_extracti128_si256(half, 1)));
}
/* x where a >= b, and zero elsewhere. All three are below 2^31. */
INLINE vu if_at_least(vu a, vu b, vu x) {
    return (vu)_mm512_maskz_mov_epi32(_mm512_cmpge_epi32_mask((__m512i)a, (__m512i)b), (__m512i)x);
}
INLINE vu if_positive(vu a, vu x) { return if_at_least(a, splat(1), x); }

#else

INLINE vu if_at_least(vu a, vu b, vu x) { return x & ~(vu)((vi)b > (vi)a); }

#if LANES == 8

INLINE __m128i low_half(vu x) { return _mm256_castsi256_si128((__m256i)x); }
INLINE __m128i high_half(vu x) { return _mm256_extracti128_si256((__m256i)x, 1); }
INLINE vf root(vf x) { return (vf)_mm256_sqrt_ps((__m256)x); }
INLINE vf multiply_add(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vu most(vu a, vu b) { return (vu)_mm256_max_epu32((__m256i)a, (__m256i)b); }
INLINE vu least(vu a, vu b) { return (vu)_mm256_min_epu32((__m256i)a, (__m256i)b); }
INLINE uint32_t largest(vu x) {
    __m128i y = _mm_max_epu32(low_half(x), high_half(x));
    y = _mm_max_epu32(y, _mm_shuffle_epi32(y, 0x4e));
    return (uint32_t)_mm_cvtsi128_si32(_mm_max_epu32(y, _mm_shuffle_epi32(y, 0xb1)));
}
INLINE vu load_u8(const void *at) { return (vu)_mm256_cvtepu8_epi32(_mm_loadl_epi64(at)); }
INLINE vi load_i8(const void *at) { return (vi)_mm256_cvtepi8_epi32(_mm_loadl_epi64(at)); }
INLINE vu load_u16(const void *at) { return (vu)_mm256_cvtepu16_epi32(_mm_loadu_si128(at)); }
INLINE vf load_fp16(const void *at) { return (vf)_mm256_cvtph_ps(_mm_loadu_si128(at)); }
INLINE void store_fp16(void *at, vf x) {
    _mm_storeu_si128(at, _mm256_cvtps_ph((__m256)x, _MM_FROUND_TO_NEAREST_INT));
}
INLINE vf load_bf16(const void *at) {
    const vu from = (vu){0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080;
    return (vf)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(at)), (__m256i)from);
}
INLINE vu high_halves(vu a, vu b) {
    return (vu)_mm256_permute4x64_epi64(
        _mm256_packus_epi32((__m256i)(a >> 16), (__m256i)(b >> 16)), 0xd8);
}
INLINE vu if_positive(vu a, vu x) { return (vu)_mm256_sign_epi32((__m256i)x, (__m256i)a); }
INLINE void largest3(vu a, vu b, vu c, uint32_t *out) {
    __m256i x = (__m256i)a, y = (__m256i)b, z = (__m256i)c;
    x = _mm256_max_epu32(_mm256_unpacklo_epi32(x, y), _mm256_unpackhi_epi32(x, y));
    z = _mm256_max_epu32(z, _mm256_srli_epi64(z, 32));
    x = _mm256_max_epu32(_mm256_unpacklo_epi64(x, z), _mm256_unpackhi_epi64(x, z));
    _mm_storeu_si128((void *)out, _mm_max_epu32(low_half((vu)x), high_half((vu)x)));
}
INLINE void store8(void *at, vu x) {
    x = (vu)_mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
    _mm_storel_epi64(at, _mm_unpacklo_epi32(low_half(x), high_half(x)));
}
INLINE void store16(void *at, vu x) {
    _mm_storeu_si128(at, _mm_packus_epi32(low_half(x), high_half(x)));
}
INLINE vu to_bytes(const vi *x, int is_signed) {
    __m256i a = _mm256_packs_epi32((__m256i)x[0], (__m256i)x[1]),
            b = _mm256_packs_epi32((__m256i)x[2], (__m256i)x[3]);
    a = is_signed ? _mm256_packs_epi16(a, b) : _mm256_packus_epi16(a, b);
    return (vu)_mm256_permutevar8x32_epi32(a, (__m256i)(vi){0, 4, 1, 5, 2, 6, 3, 7});
}

#else

typedef uint8_t vu8 __attribute__((vector_size(LANES), aligned(1), may_alias));
typedef uint16_t vu16 __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

#if defined(__aarch64__)
INLINE vf root(vf x) { return (vf)vsqrtq_f32((float32x4_t)x); }
INLINE vu most(vu a, vu b) { return (vu)vmaxq_u32((uint32x4_t)a, (uint32x4_t)b); }
INLINE vu least(vu a, vu b) { return (vu)vminq_u32((uint32x4_t)a, (uint32x4_t)b); }
#else
INLINE vf root(vf x) {
#if defined(__x86_64__)
    return (vf)_mm_sqrt_ps((__m128)x);
#else
    for (int i = 0; i < LANES; i++) x[i] = __builtin_sqrtf(x[i]);
    return x;
#endif
}
INLINE vu most(vu a, vu b) { return choose(a > b, a, b); }
INLINE vu least(vu a, vu b) { return choose(a > b, b, a); }
#endif

#if defined(__x86_64__)
/* SSE2 has no such instruction. In float64 the product is exact, but a sum that was rounded to a
 * tie of fp32 would be rounded twice. Such a sum takes its odd neighbour instead. */
static __attribute__((noinline)) __m128d sum_to_odd(__m128d a, __m128d b) {
    const __m128d sum = a + b, part = sum - a, side = ((a - (sum - part)) + (b - part)) * sum;
    const __m128i below = (__m128i)(side < 0), above = (__m128i)(side > 0);
    return (__m128d)(((__m128i)sum + below) | ((below | above) & 1));
}
INLINE __m128 multiply_add_low(__m128 a, __m128 b, __m128 c) {
    const __m128d product = _mm_cvtps_pd(a) * _mm_cvtps_pd(b), term = _mm_cvtps_pd(c);
    const __m128d sum = product + term;
    const int may_tie = _mm_movemask_ps((__m128)((vu)sum << 4 == 0)) & 5;
    return _mm_cvtpd_ps(RARELY(may_tie) ? sum_to_odd(product, term) : sum);
}
INLINE vf multiply_add(vf a, vf b, vf c) {
    return _mm_movelh_ps(
        multiply_add_low(a, b, c),
        multiply_add_low(_mm_movehl_ps(a, a), _mm_movehl_ps(b, b), _mm_movehl_ps(c, c)));
}
#else
INLINE vf multiply_add(vf a, vf b, vf c) {
    UNROLLED for (int i = 0; i < LANES; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
    return c;
}
#endif

INLINE uint32_t largest(vu x) {
    x = most(x, (vu){x[2], x[3], x[0], x[1]});
    return x[0] > x[1] ? x[0] : x[1];
}

#if defined(__x86_64__) /* GCC converts such short vectors one element at a time. */
INLINE vu load_u16(const void *at) {
    return (vu)_mm_unpacklo_epi16(_mm_loadl_epi64(at), _mm_setzero_si128());
}
INLINE vu load_u8(const void *at) {
    int32_t bytes;
    __builtin_memcpy(&bytes, at, 4);
    __m128i zero = _mm_setzero_si128();
    return (vu)_mm_unpacklo_epi16(_mm_unpacklo_epi8(_mm_cvtsi32_si128(bytes), zero), zero);
}
#else
INLINE vu load_u16(const void *at) { return __builtin_convertvector(*(const vu16 *)at, vu); }
INLINE vu load_u8(const void *at) {
    return __builtin_convertvector(__builtin_convertvector(*(const vu8 *)at, vu16), vu);
}
#endif
INLINE vi load_i8(const void *at) { return (vi)(load_u8(at) << 24) >> 24; }
INLINE void store8(void *at, vu x) {
    *(vu8 *)at = __builtin_convertvector(__builtin_convertvector(x, vu16), vu8);
}
INLINE void store16(void *at, vu x) { *(vu16 *)at = __builtin_convertvector(x, vu16); }
INLINE vu to_bytes(const vi *x, int is_signed) {
    vu bytes;
    UNROLLED for (int j = 0; j < 4; j++)
        store8((char *)&bytes + j * LANES, (vu)(is_signed ? x[j] : x[j] & (x[j] > 0)));
    return bytes;
}
INLINE vf load_bf16(const void *at) { return (vf)(load_u16(at) << 16); }
INLINE vu high_halves(vu a, vu b) { return (vu)SHUFFLE((vh)a, (vh)b, 1, 3, 5, 7, 9, 11, 13, 15); }
INLINE vu if_positive(vu a, vu x) { return if_at_least(a, splat(1), x); }
INLINE void largest3(vu a, vu b, vu c, uint32_t *out) {
    out[0] = largest(a), out[1] = largest(b), out[2] = largest(c);
}

#endif

INLINE vu raise_peak(vu peak, vf x) { return most(peak, magnitude(x)); }

#endif
