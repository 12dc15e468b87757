/* The loop: decode a block, apply a rule, encode. Compiled once for each instruction set. */
#include "simd.h"
#include "rounding.h"
#include "codes.h"
#include "rules.h"
#include "blocks.h"
#include "filters.h"
#include "headers.h"
#include "adamw.h"

enum { SUM_LANES = 16 };

/* A block of momentum between its update and its encoding. */
typedef struct {
    vf momentum[VECTORS];
    vu lowest[VECTORS];
    uint8_t codes[BLOCK], *target;
    uint32_t draw;
    float factor;
} Pending;

/* Encodes the GROUP of vectors that starts at `v`. */
INLINE void encode(Kind k, Pending *p, int v) {
    if (storage_of(k.rule) != MOMENTUM_CODES) return;
    const float factor = p->factor;
    vu dither = short_dither(p->draw * MOMENTUM_STREAM, v);
    vi codes[GROUP];
    EACH {
        const vu lowest = k.rule == LION ? p->lowest[v + j] : splat(0);
        codes[j] = encode_squared(p->momentum[v + j], factor, dither, lowest, k.bits);
        dither = next_short_dither(dither);
    }
    store32((k.bits == 4 ? p->codes : p->target) + v * LANES, to_bytes(codes, 1));
    if (k.bits == 4 && v + GROUP == VECTORS) pack(p->target, p->codes);
}

/* Updates one block, and encodes the one before it meanwhile. That work does not have to wait for
 * this block's scale. */
INLINE void update(Kind k, const float *c, Block b, Pending *p, Pending *before,
                   vf (*totals)[SUM_LANES / LANES]) {
    const int coded = storage_of(k.rule) == MOMENTUM_CODES;
    const uint8_t *codes = (uint8_t *)b.state[0];
    if (coded && k.bits == 4) unpack(p->codes, codes, 1), codes = p->codes;
    const float scale = coded ? *(float *)b.state[1] : 0;
    vu dither = short_dither(p->draw, 0), peak = splat(k.rule == LION ? SCALE_FLOOR : 0);

#if LANES == 16
    UNROLLED
#endif
    for (int v = 0; v < VECTORS; v += GROUP) {
        const int at = v * LANES;
        vf w[GROUP], g[GROUP], s[3][GROUP], sums[2][GROUP];
        load_group(g, b.grad, 0, at, k.grad_type, NEAREST);
        if (coded)
            EACH s[0][j] = decode_squared(load_i8(codes + at + j * LANES), scale);
        UNROLLED for (int n = 0; n < floats_read(k.rule); n++)
            EACH s[n][j] = (vf)load32(b.state[n] + 4 * (at + j * LANES));
        load_group(w, b.weights, b.correction, at, k.weight_type, k.rounding);

        apply(k.rule, c, w, g, s, sums);
        if (before) encode(k, before, v);

        if (coded)
            EACH p->momentum[v + j] = s[0][j], peak = most(peak, magnitude(s[0][j]));
        if (k.rule == LION)
            EACH p->lowest[v + j] = (vu)((g[j] == 0) & (s[0][j] != 0)) & 1;
        UNROLLED for (int n = 0; n < floats_written(k.rule); n++)
            EACH store32(b.state[n] + 4 * (at + j * LANES), (vu)s[n][j]);
        /* Element i always joins total i % SUM_LANES, so sums do not depend on the vector width. */
        if (has_sums(k.rule))
            EACH totals[0][j % (SUM_LANES / LANES)] += sums[0][j];
        if (has_sums(k.rule) && k.rule != SQUARES)
            EACH totals[1][j % (SUM_LANES / LANES)] += sums[1][j];
        if (moves_weights(k.rule))
            store_group(b.weights, b.correction, at, w, &dither, k.weight_type, k.rounding);
    }
    if (coded) *(float *)b.state[1] = fit_squared_scale(largest(peak), k.bits, &p->factor);
    p->target = (uint8_t *)b.state[0];
}

INLINE void run(Kind k, const Chunk *chunk, int64_t stride, double *sums) {
    if (k.rule == ADAMW) {
        run_adamw(k, chunk);
        return;
    }
    float c[COEFFICIENTS];
    memcpy(c, chunk->c, sizeof c);
    vf totals[2][SUM_LANES / LANES] = {{{0}}};
    Pending pending[2], *before = 0;
    Padded room;
    for (int64_t at = chunk->start; at < chunk->end; at += BLOCK) {
        Pending *now = &pending[(uint64_t)at / BLOCK & 1];
        const Block b = open_block(k, chunk, at, stride, &room);
        if (lookahead(chunk, at)) prefetch(k, b, AHEAD, chunk->weights_lead, chunk->grad_lead);
        now->draw = mix(chunk->key + (uint32_t)(at - chunk->start) / BLOCK);
        update(k, c, b, now, before, totals);
        if (stride > 1)
            unpad(k, &chunk->row, at, chunk->end - at < BLOCK ? chunk->end - at : BLOCK, &room);
        before = now;
    }
    for (int v = 0; v < VECTORS; v += GROUP) encode(k, before, v);
    if (stride == 1) close_short_block(k, chunk, &room);

    for (int j = 0; j < 2 * has_sums(k.rule); j++) {
        sums[j] = 0;
        for (int i = 0; i < SUM_LANES; i++) sums[j] += totals[j][i / LANES][i % LANES];
    }
}

/* Each call of run() is a copy with its constants folded. The usual cases get their own. */
INLINE void run_rule(int rule, Kind k, const Job *job, const Chunk *chunk, double *sums) {
    const int64_t stride = rule == PRODIGY_ESTIMATE ? job->stride : 1;
    const int usual =
        rule >= SGD_MOMENTUM && rule <= ADAMW && k.weight_type == k.grad_type && k.bits == 8;
    k.rule = rule;
    if (usual && k.weight_type == FP32) run((Kind){rule, FP32, FP32, NEAREST, 8}, chunk, 1, sums);
    else if (usual && k.weight_type == BF16 && k.rounding == STOCHASTIC)
        run((Kind){rule, BF16, BF16, STOCHASTIC, 8}, chunk, 1, sums);
    else if (usual && rule == ADAMW && LANES > 4 && k.rounding == STOCHASTIC)
        run((Kind){rule, FP16, FP16, STOCHASTIC, 8}, chunk, 1, sums);
    else run(k, chunk, stride, sums);
}

static __attribute__((noinline)) void run_chunk(Kind k, const Job *job, const Chunk *chunk,
                                                double *sums) {
#define CASE(rule) \
    case rule: \
        run_rule(rule, k, job, chunk, sums); \
        break;
    switch (k.rule) {
        CASE(SQUARES)
        CASE(SGD)
        CASE(SGD_MOMENTUM)
        CASE(LION)
        CASE(ADAMW)
        CASE(PRODIGY_ESTIMATE)
        CASE(PRODIGY_RMS)
        CASE(PRODIGY_ADAM)
        CASE(DADAPT_ADAM)
        CASE(SCHEDULE_FREE)
        CASE(MUON_MOMENTUM)
        CASE(MUON_APPLY)
    }
}

/* Meanwhile the next chunk is prefetched, since a transposition would only wait for it. */
static __attribute__((noinline)) void run_filters(Kind k, const Job *job, Chunk *chunk,
                                                  double *sums) {
    _Alignas(64) float weights[CHUNK], grad[CHUNK];
    const Row row = chunk->row;
    const int w = element_bytes(k.weight_type), g = element_bytes(k.grad_type);
    const int reordered = row.channels[0] > 1 && k.rule != SQUARES;
    if (reordered) {
        reorder(weights, &row, 0, k.weight_type, chunk, 0);
        chunk->row.weights = (uintptr_t)weights - chunk->start * w;
        chunk->weights_lead = (int64_t)(row.weights - chunk->row.weights) + CHUNK * w;
    }
    if (row.channels[1] > 1) {
        reorder(grad, &row, 1, k.grad_type, chunk, 0);
        chunk->row.grad = (uintptr_t)grad - chunk->start * g;
        chunk->grad_lead = (int64_t)(row.grad - chunk->row.grad) + CHUNK * g;
    }
    run_chunk(k, job, chunk, sums);
    if (reordered && moves_weights(k.rule)) reorder(weights, &row, 0, k.weight_type, chunk, 1);
}

void KERNEL(const void *context, int64_t index) {
    const Job *job = context;
    const Kind k = {job->rule, job->weight_type, job->grad_type, job->rounding, job->bits};
    const Row *row = &job->rows[job->owners[index]];
    const int64_t start = (index - (int64_t)row->first_chunk) * CHUNK, size = (int64_t)row->size;
    const int64_t step = *AT(int64_t, row->step) + 1;
    Chunk chunk = {
        .row = *row,
        .start = start,
        .end = start + CHUNK < size ? start + CHUNK : size,
        .key = mix((uint32_t)row->key + (uint32_t)step * GOLDEN) + (uint32_t)(start / BLOCK),
    };
    memcpy(chunk.c, job->c, sizeof chunk.c);
    at_step(k.rule, chunk.c, job, step);
    if (chunk.end == size && index + 1 < job->chunk_count)
        prefetch_start(k, &job->rows[job->owners[index + 1]]);

    double *sums = job->sums ? job->sums + 2 * index : 0;
    if (row->channels[0] > 1 || row->channels[1] > 1) run_filters(k, job, &chunk, sums);
    else run_chunk(k, job, &chunk, sums);
}
