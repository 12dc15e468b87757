/* Tiles of SIDE x SIDE bf16 values, in the layouts that AVX-512's dot products read.
 *
 * A Tile is row-major. A Block holds, for each pair of depths, that pair of each of SIDE rows. A
 * packed matrix is panel after panel of SIDE rows, each a run of blocks along the depth.
 */
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")))
#define INLINE static inline __attribute__((always_inline)) TARGET
#define UNROLLED _Pragma("GCC unroll 16")

/* STRIP rows by SIDE columns of sums stay in registers. */
enum { SIDE = 32, PAIRS = SIDE / 2, STRIP = 8 };

typedef __m512i Tile[SIDE];
typedef __m512i Block[PAIRS][2];

INLINE __mmask32 first(int64_t count) {
    return count >= 32 ? ~0u : count > 0 ? (1u << count) - 1 : 0;
}

INLINE void transpose(__m512i *x) {
    __m512i t[16];
    UNROLLED for (int i = 0; i < 16; i += 2) {
        t[i] = _mm512_unpacklo_epi32(x[i], x[i + 1]);
        t[i + 1] = _mm512_unpackhi_epi32(x[i], x[i + 1]);
    }
    UNROLLED for (int i = 0; i < 16; i += 4) UNROLLED for (int j = 0; j < 2; j++) {
        x[i + 2 * j] = _mm512_unpacklo_epi64(t[i + j], t[i + j + 2]);
        x[i + 2 * j + 1] = _mm512_unpackhi_epi64(t[i + j], t[i + j + 2]);
    }
    UNROLLED for (int i = 0; i < 16; i += 8) UNROLLED for (int j = i; j < i + 4; j++) {
        t[j] = _mm512_shuffle_i32x4(x[j], x[j + 4], 0x88);
        t[j + 4] = _mm512_shuffle_i32x4(x[j], x[j + 4], 0xdd);
    }
    UNROLLED for (int j = 0; j < 8; j++) {
        x[j] = _mm512_shuffle_i32x4(t[j], t[j + 8], 0x88);
        x[j + 8] = _mm512_shuffle_i32x4(t[j], t[j + 8], 0xdd);
    }
}

/* Sixteen pairs of one element of `even` and one of `odd`, from their first or second half. */
INLINE __m512i interleave(__m512i even, __m512i odd, int half) {
    const __m512i lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    const __m512i from = _mm512_add_epi32(_mm512_or_si512(lanes, _mm512_slli_epi32(lanes, 16)),
                                          _mm512_set1_epi32(0x200000 + half * 0x100010));
    return _mm512_permutex2var_epi16(even, from, odd);
}

INLINE __m512 widen(__m256i x) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(x), 16));
}

/* The tile's columns become the depth. */
INLINE void pack_rows(const Tile tile, Block block) {
    for (int half = 0; half < 2; half++) {
        __m512i x[16];
        UNROLLED for (int i = 0; i < 16; i++) x[i] = tile[16 * half + i];
        transpose(x);
        UNROLLED for (int i = 0; i < PAIRS; i++) block[i][half] = x[i];
    }
}

/* The tile's rows become the depth. */
INLINE void pack_columns(const Tile tile, Block block) {
    UNROLLED for (int i = 0; i < PAIRS; i++) UNROLLED for (int half = 0; half < 2; half++)
        block[i][half] = interleave(tile[2 * i], tile[2 * i + 1], half);
}

/* Copies the lower triangle over the upper one. */
INLINE void mirror(Tile tile) {
    Block block;
    pack_columns(tile, block);
    for (int half = 0; half < 2; half++) {
        __m512i x[16];
        UNROLLED for (int i = 0; i < PAIRS; i++) x[i] = block[i][half];
        transpose(x);
        UNROLLED for (int i = 0; i < 16; i++) tile[16 * half + i] =
            _mm512_mask_blend_epi16(first(16 * half + i), x[i], tile[16 * half + i]);
    }
}

/* Adds `pairs` terms to a strip of sums, which start at zero if `fresh`. */
INLINE void accumulate(__m512 (*sums)[2], const uint32_t *left, const uint32_t *right, int pairs,
                       int fresh, int halves, const uint32_t *ahead) {
    __m512 s[STRIP][2];
    UNROLLED for (int i = 0; i < STRIP; i++) UNROLLED for (int h = 0; h < 2; h++)
        s[i][h] = fresh ? _mm512_setzero_ps() : sums[i][h];
    for (int k = 0; k < pairs; k++, left += SIDE, right += SIDE) {
        const __m512i columns[2] = {_mm512_loadu_si512(right), _mm512_loadu_si512(right + 16)};
        __builtin_prefetch(ahead + 16 * k);
        UNROLLED for (int i = 0; i < STRIP; i++) {
            const __m512i row = _mm512_set1_epi32((int)left[i]);
            UNROLLED for (int h = 0; h < halves; h++)
                s[i][h] = _mm512_dpbf16_ps(s[i][h], (__m512bh)columns[h], (__m512bh)row);
        }
    }
    UNROLLED for (int i = 0; i < STRIP; i++) UNROLLED for (int h = 0; h < 2; h++)
        sums[i][h] = s[i][h];
}
