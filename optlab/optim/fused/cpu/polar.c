/* Newton-Schulz in bf16 with AVX-512, step for step as in ../muon/polar.py.
 *
 * It computes one triangle of each symmetric product, and takes one matrix through all its rounds
 * while that is in the cache. Products write their results packed, ready for the next. Every
 * element is added up in fp32 in one fixed order, whatever the stack and the number of threads.
 */
#include "job.h"

#if defined(__x86_64__) && (defined(__clang__) ? __clang_major__ >= 13 : __GNUC__ >= 11)
#include <immintrin.h>
#include "tiles.h"

/* DEPTH blocks of two panels stay in the first-level cache. */
enum { ROUNDS = 5, DEPTH = 4 };

/* polar.py mirrors this layout. */
typedef struct {
    uint16_t *stack;
    Block *room; /* for each worker: three padded matrices, and four squares of the shorter side */
    int64_t count, rows, columns, gram_form, workers, threads_each;
    Pool *pool;
    double least_norm;
    float rounds[ROUNDS][3];
} Polar;

/* alpha * left @ right^T + beta * addend. Sizes count tiles. */
typedef struct {
    const Polar *job;
    Block *left, *right, *addend; /* the addend is packed as `by_columns` is */
    Block *by_rows, *by_columns;  /* the result, packed; a symmetric one has both in one place */
    uint16_t *plain;              /* or else the result as the stack holds it */
    int64_t down, across, depth;
    float alpha, beta;
} Product;

static int64_t tiles(int64_t length) { return (length + SIDE - 1) / SIDE; }
static int is_symmetric(const Product *p) { return !p->plain && p->by_rows == p->by_columns; }

INLINE void store_packed(const Product *p, Tile tile, int64_t i, int64_t j) {
    if (is_symmetric(p) && i == j) mirror(tile);
    else pack_rows(tile, p->by_rows[i * p->across + j]);
    pack_columns(tile, p->by_columns[j * p->down + i]);
}

INLINE void finish(const Product *p, __m512 (*sums)[2], int64_t i, int64_t j) {
    const __m512 alpha = _mm512_set1_ps(p->alpha), beta = _mm512_set1_ps(p->beta);
    const __m512i *addend = p->addend ? p->addend[j * p->down + i][0] : 0;
    Tile tile;
    for (int row = 0; row < SIDE; row += 2) {
        __m512 even[2], odd[2];
        UNROLLED for (int half = 0; half < 2; half++) {
            even[half] = sums[row][half] * alpha, odd[half] = sums[row + 1][half] * alpha;
            if (!addend) continue;
            const __m512i both = addend[row + half], high = _mm512_set1_epi32(-65536);
            even[half] = _mm512_fmadd_ps((__m512)_mm512_slli_epi32(both, 16), beta, even[half]);
            odd[half] = _mm512_fmadd_ps((__m512)_mm512_and_si512(both, high), beta, odd[half]);
        }
        tile[row] = (__m512i)_mm512_cvtne2ps_pbh(even[1], even[0]);
        tile[row + 1] = (__m512i)_mm512_cvtne2ps_pbh(odd[1], odd[0]);
    }
    if (!p->plain) return store_packed(p, tile, i, j);
    const int64_t columns = p->job->columns;
    for (int row = 0; row < SIDE && i * SIDE + row < p->job->rows; row++)
        _mm512_mask_storeu_epi16(p->plain + (i * SIDE + row) * columns + j * SIDE,
                                 first(columns - j * SIDE), tile[row]);
}

INLINE void multiply_tile(const Product *p, int64_t i, int64_t j) {
    const int diagonal = is_symmetric(p) && i == j;
    Block *left = p->left + i * p->depth, *right = p->right + j * p->depth;
    __m512 sums[SIDE][2];
    for (int64_t at = 0; at < p->depth; at += DEPTH) {
        const int blocks = p->depth - at < DEPTH ? (int)(p->depth - at) : DEPTH;
        const uint32_t *a = (uint32_t *)left[at], *b = (uint32_t *)right[at];
        for (int s = 0, pairs = blocks * PAIRS; s < SIDE; s += STRIP) {
            /* Two strips fetch what follows in the right operand, and two in the left. */
            const uint32_t *ahead = (s < 16 ? b : a) + pairs * (s % 16 ? SIDE + 16 : SIDE);
            /* A tile on the diagonal needs nothing of its upper right quarter. */
            if (diagonal && s < 16) accumulate(sums + s, a + s, b, pairs, !at, 1, ahead);
            else accumulate(sums + s, a + s, b, pairs, !at, 2, ahead);
        }
    }
    finish(p, sums, i, j);
}

/* A task keeps one panel of the larger operand in the cache. A triangle's longest rows go first. */
TARGET static void multiply(const void *context, int64_t task) {
    const Product *p = context;
    const int wide = p->across > p->down;
    const int64_t line = wide ? task : p->down - 1 - task;
    const int64_t length = wide ? p->down : is_symmetric(p) ? line + 1 : p->across;
    for (int64_t k = 0; k < length; k++) multiply_tile(p, wide ? k : line, wide ? line : k);
}

static void run(Product p) {
    const int64_t tasks = p.across > p.down ? p.across : p.down;
    optlab_share(multiply, &p, tasks, (int)p.job->threads_each, p.job->pool);
}

/* In double precision, where no square of a finite value overflows. */
TARGET static double norm_of(const uint16_t *x, int64_t count) {
    __m512d sums[2] = {{0}};
    for (int64_t at = 0; at < count; at += 16) {
        const __m512 v = widen(_mm256_maskz_loadu_epi16((__mmask16)first(count - at), x + at));
        const __m512d low = _mm512_cvtps_pd(_mm512_castps512_ps256(v)),
                      high = _mm512_cvtps_pd(_mm512_extractf32x8_ps(v, 1));
        sums[0] += low * low, sums[1] += high * high;
    }
    return __builtin_sqrt(_mm512_reduce_add_pd(sums[0] + sums[1]));
}

/* Packs a row of tiles of `plain`, times alpha squared. That square alone could underflow. */
TARGET static void load(const void *context, int64_t i) {
    const Product *p = context;
    const int64_t rows = p->job->rows, columns = p->job->columns;
    const __m512 alpha = _mm512_set1_ps(p->alpha);
    for (int64_t j = 0; j < p->across; j++) {
        Tile tile;
        for (int row = 0; row < SIDE; row++) {
            const __mmask32 mask = i * SIDE + row < rows ? first(columns - j * SIDE) : 0;
            const __m512i x =
                _mm512_maskz_loadu_epi16(mask, p->plain + (i * SIDE + row) * columns + j * SIDE);
            const __m512 low = widen(_mm512_castsi512_si256(x)) * alpha * alpha,
                         high = widen(_mm512_extracti64x4_epi64(x, 1)) * alpha * alpha;
            tile[row] = (__m512i)_mm512_cvtne2ps_pbh(high, low);
        }
        store_packed(p, tile, i, j);
    }
}

/* Adds to the diagonal of a packed square matrix. */
TARGET static void add_identity(Block *x, int64_t side, float a) {
    for (int64_t i = 0; i < side * SIDE; i++) {
        char *at = (char *)x[i / SIDE * (side + 1)][i % SIDE / 2] + 4 * (i % SIDE) + 2 * (i % 2);
        const __m512 sum = widen(_mm256_maskz_loadu_epi16(1, at)) + _mm512_set1_ps(a);
        _mm256_mask_storeu_epi16(at, 1, (__m256i)_mm512_cvtneps_pbh(sum));
    }
}

static void orthogonalize(const Polar *job, uint16_t *plain, Block *room) {
    const int tall = job->rows > job->columns;
    const int64_t down = tiles(job->rows), across = tiles(job->columns), size = down * across;
    const int64_t side = tall ? across : down, square = side * side;
    /* X is packed twice: for its Gram matrix, and as the operand that Q or Z multiplies. */
    Block *for_gram = room, *x = for_gram + size, *next = x + size;
    Block *r = next + size, *z = r + square, *q = z + square, *t = q + square;

#define SYMMETRIC(out, left, right, addend, depth, alpha, beta) \
    run((Product){job, left, right, addend, out, out, 0, side, side, depth, alpha, beta})

    const double norm = __builtin_fmax(norm_of(plain, job->rows * job->columns), job->least_norm);
    Product p = {job, .plain = plain, .down = down, .across = across, .depth = side};
    p.by_rows = tall ? x : for_gram, p.by_columns = tall ? for_gram : x;
    p.alpha = (float)(1 / __builtin_sqrt(norm));
    optlab_share(load, &p, down, (int)job->threads_each, job->pool);

    for (int n = 0; n < ROUNDS; n++) {
        const float a = job->rounds[n][0], b = job->rounds[n][1], c = job->rounds[n][2];
        /* In Gram form, the rounds after the first go in pairs. */
        const int paired = job->gram_form && n > 0;
        const int starts = !paired || n % 2, ends = !paired || n % 2 == 0;
        if (starts) SYMMETRIC(r, for_gram, for_gram, 0, size / side, 1, 0);
        SYMMETRIC(z, r, r, r, side, c, b);
        if (!ends) {
            __builtin_memcpy(q, z, (size_t)square * sizeof *q);
            add_identity(q, side, a);
            SYMMETRIC(t, r, z, r, side, 1, a);
            SYMMETRIC(r, z, t, t, side, 1, a);
            continue;
        }
        if (paired) SYMMETRIC(t, q, z, q, side, 1, a);
        Block *factor = paired ? t : z, *spare = x;
        p.left = tall ? x : factor, p.right = tall ? factor : x;
        p.addend = paired ? 0 : tall ? for_gram : x, p.alpha = 1, p.beta = a;
        p.by_rows = tall ? next : for_gram, p.by_columns = tall ? for_gram : next;
        p.plain = n + 1 == ROUNDS ? plain : 0;
        run(p);
        x = next, next = spare;
    }
}

static void work(const void *context, int64_t worker) {
    const Polar *job = context;
    const int64_t down = tiles(job->rows), across = tiles(job->columns);
    const int64_t side = down < across ? down : across, room = 3 * down * across + 4 * side * side;
    for (int64_t i = worker; i < job->count; i += job->workers)
        orthogonalize(job, job->stack + i * job->rows * job->columns, job->room + worker * room);
}

EXPORT void optlab_polar(const Polar *job) {
    optlab_share(work, job, job->workers, (int)job->workers, job->pool);
}

EXPORT int optlab_has_polar(void) {
    __builtin_cpu_init();
    return __builtin_cpu_supports("avx512bf16");
}

#else

EXPORT int optlab_has_polar(void) { return 0; }

#endif
