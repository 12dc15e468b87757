/* Batched bf16 matrix products for Muon, which compute one triangle of a symmetric result.
 *
 *     out = alpha * left @ right^T + beta * addend
 *
 * Both operands are first packed into panels of SIDE rows, in the order that the dot-product
 * instruction reads. One task multiplies a left panel by the right ones. Every element is added up
 * in fp32 in one fixed order and rounded once, whatever the batch and the number of threads.
 * products.py mirrors the layouts.
 */
#include "job.h"

#if defined(__x86_64__) && (defined(__clang__) ? __clang_major__ >= 13 : __GNUC__ >= 11)
#include <immintrin.h>

EXPORT int optlab_has_products(void) {
    __builtin_cpu_init();
    return __builtin_cpu_supports("avx512bf16");
}

#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")))
#define INLINE static inline __attribute__((always_inline)) TARGET
#define UNROLLED _Pragma("GCC unroll 16")

/* STRIP rows by SIDE columns of sums stay in registers, and DEPTH pairs of two panels in L1. */
enum { SIDE = 32, STRIP = 8, DEPTH = 64 };

/* Strides count elements. Either `row_stride` or `depth_stride` is 1. */
typedef struct {
    const uint16_t *values;
    uint32_t *packed;
    int64_t rows, matrix_stride, row_stride, depth_stride;
} Operand;

typedef struct {
    Operand left, right;
    const uint16_t *addend; /* contiguous like `out`, or null */
    uint16_t *out;
    int64_t count, depth, symmetric;
    float alpha, beta;
} Product;

static int64_t panels(int64_t length) { return (length + SIDE - 1) / SIDE; }

/* A panel holds, for each pair of depths, that pair of each of its rows. Padding is zero. */
static uint32_t *panel(const Operand *x, int64_t depth, int64_t matrix, int64_t index) {
    return x->packed + (matrix * panels(x->rows) + index) * panels(depth) * (SIDE / 2) * SIDE;
}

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

/* Packs an operand whose depth is contiguous. A task is one panel. */
TARGET static void pack_rows(const Operand *x, int64_t depth, int64_t task) {
    const int64_t matrix = task / panels(x->rows), index = task % panels(x->rows);
    for (int half = 0; half < 2; half++) {
        const int64_t row = index * SIDE + 16 * half;
        const uint16_t *from = x->values + matrix * x->matrix_stride + row * x->row_stride;
        uint32_t *to = panel(x, depth, matrix, index) + 16 * half;
        for (int64_t at = 0; at < depth; at += SIDE) {
            __m512i pairs[16];
            UNROLLED for (int i = 0; i < 16; i++) pairs[i] = _mm512_maskz_loadu_epi16(
                row + i < x->rows ? first(depth - at) : 0, from + i * x->row_stride + at);
            transpose(pairs);
            UNROLLED for (int i = 0; i < 16; i++)
                _mm512_storeu_si512(to + (at / 2 + i) * SIDE, pairs[i]);
        }
    }
}

/* Packs an operand whose rows are contiguous. A task is SIDE depths of every panel. */
TARGET static void pack_columns(const Operand *x, int64_t depth, int64_t task) {
    const int64_t matrix = task / panels(depth), start = task % panels(depth) * SIDE;
    for (int64_t index = 0; index < panels(x->rows); index++) {
        const __mmask32 mask = first(x->rows - index * SIDE);
        const uint16_t *from = x->values + matrix * x->matrix_stride + index * SIDE;
        uint32_t *to = panel(x, depth, matrix, index);
        for (int64_t at = start; at < start + SIDE; at += 2) {
            __m512i even =
                _mm512_maskz_loadu_epi16(at < depth ? mask : 0, from + at * x->depth_stride);
            __m512i odd = _mm512_maskz_loadu_epi16(at + 1 < depth ? mask : 0,
                                                   from + (at + 1) * x->depth_stride);
            _mm512_storeu_si512(to + at / 2 * SIDE, interleave(even, odd, 0));
            _mm512_storeu_si512(to + at / 2 * SIDE + 16, interleave(even, odd, 1));
        }
    }
}

static int64_t pack_tasks(const Product *p, const Operand *x) {
    return p->count * panels(x->depth_stride == 1 ? x->rows : p->depth);
}

static void pack(const void *context, int64_t task) {
    const Product *p = context;
    const int64_t of_left = pack_tasks(p, &p->left);
    const Operand *x = task < of_left ? &p->left : &p->right;
    (x->depth_stride == 1 ? pack_rows : pack_columns)(x, p->depth,
                                                      task < of_left ? task : task - of_left);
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

INLINE __m512 widen(__m256i x) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(x), 16));
}

INLINE void transpose_block(const __m512i *block, __m512i *transposed) {
    for (int half = 0; half < 2; half++) {
        __m512i pairs[16];
        UNROLLED for (int i = 0; i < 16; i++)
            pairs[i] = interleave(block[2 * i], block[2 * i + 1], half);
        transpose(pairs);
        UNROLLED for (int i = 0; i < 16; i++) transposed[16 * half + i] = pairs[i];
    }
}

/* Scales, rounds and stores one block, and its mirror image if the result is symmetric. */
INLINE void finish(const Product *p, __m512 (*sums)[2], int64_t matrix, int64_t row,
                   int64_t column) {
    const int64_t width = p->right.rows, start = matrix * p->left.rows * width;
    const int rows = p->left.rows - row < SIDE ? (int)(p->left.rows - row) : SIDE;
    const __mmask32 mask = first(width - column);
    const __m512 alpha = _mm512_set1_ps(p->alpha), beta = _mm512_set1_ps(p->beta);
    const int64_t corner = start + row * width + column;
    const uint16_t *addend = p->addend;
    uint16_t *out = p->out;
    __m512i block[SIDE], mirror[SIDE];
    for (int i = 0; i < rows; i++) {
        __m512 low = sums[i][0] * alpha, high = sums[i][1] * alpha;
        if (addend) {
            const __m512i x = _mm512_maskz_loadu_epi16(mask, addend + corner + i * width);
            low = _mm512_fmadd_ps(widen(_mm512_castsi512_si256(x)), beta, low);
            high = _mm512_fmadd_ps(widen(_mm512_extracti64x4_epi64(x, 1)), beta, high);
        }
        block[i] = (__m512i)_mm512_cvtne2ps_pbh(high, low);
    }
    if (p->symmetric) {
        for (int i = rows; i < SIDE; i++) block[i] = _mm512_setzero_si512();
        transpose_block(block, mirror);
        if (row == column)
            for (int i = 0; i < rows; i++)
                block[i] = _mm512_mask_blend_epi16(first(i), mirror[i], block[i]);
        else
            for (int i = 0; i < SIDE; i++)
                _mm512_mask_storeu_epi16(out + start + (column + i) * width + row, first(rows),
                                         mirror[i]);
    }
    for (int i = 0; i < rows; i++)
        _mm512_mask_storeu_epi16(out + corner + i * width, mask, block[i]);
}

/* A task is one row of blocks. The last rows of a triangle are the longest, and go first. */
TARGET static void multiply(const void *context, int64_t task) {
    const Product *p = context;
    const int64_t down = panels(p->left.rows), matrix = task / down, i = down - 1 - task % down;
    const int64_t across = p->symmetric ? i + 1 : panels(p->right.rows), pairs = (p->depth + 1) / 2;
    const uint32_t *left = panel(&p->left, p->depth, matrix, i);
    for (int64_t j = 0; j < across; j++) {
        const uint32_t *right = panel(&p->right, p->depth, matrix, j);
        __m512 sums[SIDE][2];
        for (int64_t at = 0; at < pairs; at += DEPTH) {
            const int count = pairs - at < DEPTH ? (int)(pairs - at) : DEPTH;
            const uint32_t *a = left + at * SIDE, *b = right + at * SIDE;
            for (int s = 0; s < SIDE && i * SIDE + s < p->left.rows; s += STRIP) {
                /* Two strips fetch the next part of the right panel, and two that of the left. */
                const uint32_t *next = s < 16 ? b + count * SIDE
                                              : left + (at + DEPTH < pairs ? at + DEPTH : 0) * SIDE;
                next += s % 16 ? 16 * count : 0;
                /* A block on the diagonal needs nothing of its upper right quarter. */
                if (p->symmetric && i == j && s < 16)
                    accumulate(sums + s, a + s, b, count, !at, 1, next);
                else accumulate(sums + s, a + s, b, count, !at, 2, next);
            }
        }
        finish(p, sums, matrix, i * SIDE, j * SIDE);
    }
}

EXPORT void optlab_product(const Product *p, int threads, Pool *pool) {
    const int64_t of_right = p->right.packed == p->left.packed ? 0 : pack_tasks(p, &p->right);
    optlab_share(pack, p, pack_tasks(p, &p->left) + of_right, threads, pool);
    optlab_share(multiply, p, p->count * panels(p->left.rows), threads, pool);
}

#else

EXPORT int optlab_has_products(void) { return 0; }

#endif
