/* The one loop: decode a block, apply a rule, encode. Compiled once for each instruction set. */
#include "simd.h"
#include "rounding.h"
#include "codes.h"
#include "rules.h"

enum { VECTORS = BLOCK / LANES, SUM_LANES = 16, AHEAD = 6 * BLOCK };

typedef struct {
    int rule, weight_type, grad_type, rounding, bits;
} Kind;

/* Where one block lies. Coded rules use state[0] and state[2] for their codes. */
typedef struct {
    char *weights, *grad, *state[SLOTS];
    int8_t *correction;
} Block;

/* A block between its update and its encoding. */
typedef struct {
    vf momentum[VECTORS];
    vu rms[VECTORS];
    uint8_t codes[2][BLOCK];
    uint8_t *targets[2];
    uint32_t draw, grid;
    float factor;
} Pending;

/* Bytes that `count` elements take in a slot that has a value for each element. */
INLINE int64_t slot_bytes(Kind k, int slot, int64_t count) {
    int storage = storage_of(k.rule);
    if (storage == FLOATS) return slot < floats_read(k.rule) ? 4 * count : 0;
    int coded = slot == 0 ? storage != STATELESS : slot == 2 && storage == ADAM_CODES;
    return !coded ? 0 : k.bits == 8 ? count : (count + 1) / 2;
}

INLINE int corrected(Kind k) { return k.weight_type != FP32 && k.rounding == CORRECTION; }

INLINE Block locate(Kind k, const Row *row, int64_t at, int64_t stride) {
    Block b = {
        .weights = AT(char, row->weights + at * stride * element_bytes(k.weight_type)),
        .grad = AT(char, row->grad + at * stride * element_bytes(k.grad_type)),
        .correction = AT(int8_t, row->correction + at * stride),
    };
    UNROLLED for (int s = 0; s < SLOTS; s++) {
        int64_t offset =
            slot_bytes(k, s, 1) ? slot_bytes(k, s, at) : (int64_t)((uint64_t)at / BLOCK * 4);
        b.state[s] = AT(char, row->state[s] + offset);
    }
    return b;
}

INLINE void fetch(const void *at, int64_t ahead, int64_t bytes) {
    UNROLLED for (int i = 0; i < bytes; i += 64)
        __builtin_prefetch(AT(char, (uintptr_t)at + ahead + i));
}

/* Hardware prefetchers stop at page ends, and one core cannot fill the memory bus without help. */
INLINE void prefetch(Kind k, Block b, int ahead) {
    int w = element_bytes(k.weight_type), g = element_bytes(k.grad_type);
    if (k.rule != SQUARES) fetch(b.weights, ahead * w, BLOCK * w);
    fetch(b.grad, ahead * g, BLOCK * g);
    UNROLLED for (int s = 0; s < SLOTS; s++)
        fetch(b.state[s], slot_bytes(k, s, ahead), slot_bytes(k, s, BLOCK));
}

/* Encodes the GROUP of vectors that starts at `v`. */
INLINE void encode(Kind k, Pending *p, int v) {
    const int adam = storage_of(k.rule) == ADAM_CODES;
    if (!adam && storage_of(k.rule) != MOMENTUM_CODES) return;
    const float factor = p->factor;
    const uint32_t grid = adam ? p->grid : 0;
    vu dither = short_dither(p->draw * MOMENTUM_STREAM, v),
       rms_dither = long_dither(p->draw * RMS_STREAM, v);
    vi momentum[GROUP], rms[GROUP];
    EACH {
        if (adam) {
            momentum[j] = encode_linear(p->momentum[v + j], factor, dither);
            rms[j] = encode_rms(p->rms[v + j], grid, rms_dither, k.bits);
        } else {
            momentum[j] = encode_squared(p->momentum[v + j], factor, dither, k.bits);
        }
        dither = next_short_dither(dither), rms_dither = next_long_dither(rms_dither);
    }
    store_codes((k.bits == 4 ? p->codes[0] : p->targets[0]) + v * LANES, momentum, 1);
    if (adam) store_codes((k.bits == 4 ? p->codes[1] : p->targets[1]) + v * LANES, rms, 0);
    if (k.bits == 4 && v + GROUP == VECTORS) {
        pack(p->targets[0], p->codes[0]);
        if (adam) pack(p->targets[1], p->codes[1]);
    }
}

/* Updates one block, and encodes the one before it meanwhile. That work needs no divider, and does
 * not have to wait for this block's scale. */
INLINE void update(Kind k, const float *c, Block b, Pending *p, Pending *before,
                   vf (*totals)[SUM_LANES / LANES]) {
    const int storage = storage_of(k.rule),
              coded = storage == MOMENTUM_CODES || storage == ADAM_CODES;
    const uint8_t *momentum_codes = (uint8_t *)b.state[0], *rms_codes = (uint8_t *)b.state[2];
    if (coded && k.bits == 4) {
        unpack(p->codes[0], momentum_codes, 1);
        if (storage == ADAM_CODES) unpack(p->codes[1], rms_codes, 0);
        momentum_codes = p->codes[0], rms_codes = p->codes[1];
    }
    const float scale = coded ? *(float *)b.state[1] : 0;
    const uint32_t grid = storage == ADAM_CODES ? *(uint32_t *)b.state[3] : 0;
    vu dither = short_dither(p->draw, 0), peak = {0}, high = {0}, low = ~splat(0);

#if LANES == 16
    UNROLLED
#endif
    for (int v = 0; v < VECTORS; v += GROUP) {
        const int at = v * LANES;
        vf w[GROUP], g[GROUP], s[3][GROUP], sums[2][GROUP];
        load_group(g, b.grad, 0, at, k.grad_type, NEAREST);
        if (storage == ADAM_CODES)
            EACH s[1][j] = decode_rms(load_u8(rms_codes + at + j * LANES), grid);
        if (storage == ADAM_CODES)
            EACH s[0][j] = to_float(load_i8(momentum_codes + at + j * LANES)) * scale;
        if (storage == MOMENTUM_CODES)
            EACH s[0][j] = decode_squared(load_i8(momentum_codes + at + j * LANES), scale);
        UNROLLED for (int n = 0; n < floats_read(k.rule); n++)
            EACH s[n][j] = (vf)load32(b.state[n] + 4 * (at + j * LANES));
        load_group(w, b.weights, b.correction, at, k.weight_type, k.rounding);

        apply(k.rule, c, w, g, s, sums);
        if (before) encode(k, before, v);

        if (storage == ADAM_CODES)
            EACH {
                vu rms = p->rms[v + j] = (vu)s[1][j];
                high = most(high, rms), low = least(low, rms);
                p->momentum[v + j] = s[0][j], peak = raise_peak(peak, s[0][j]);
            }
        if (storage == MOMENTUM_CODES)
            EACH p->momentum[v + j] = s[0][j], peak = most(peak, magnitude(s[0][j]));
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
    if (storage == MOMENTUM_CODES)
        *(float *)b.state[1] = fit_scale(largest(peak), k.bits, 1, &p->factor);
    if (storage == ADAM_CODES) {
        uint32_t tops[4];
        largest3(peak, high, ~low, tops);
        const uint32_t smallest = ~tops[2] >= RMS_FLOOR ? ~tops[2] : smallest_live(p->rms);
        *(float *)b.state[1] = fit_scale(tops[0], k.bits, 0, &p->factor);
        *(uint32_t *)b.state[3] = p->grid = fit_grid(tops[1], smallest, k.bits);
    }
    p->targets[0] = (uint8_t *)b.state[0], p->targets[1] = (uint8_t *)b.state[2];
}

/* A block that is short or strided is copied here and padded with zeros, which change no result. */
typedef struct {
    float weights[BLOCK], grad[BLOCK], state[SLOTS][BLOCK];
    int8_t correction[BLOCK];
} Padded;

static void gather(void *to, const void *from, int64_t count, int bytes, int64_t stride) {
    memset(to, 0, (size_t)(BLOCK * bytes));
    if (stride == 1) memcpy(to, from, (size_t)(count * bytes));
    else
        for (int64_t i = 0; i < count; i++) {
            if (bytes == 4) memcpy((char *)to + 4 * i, (const char *)from + 4 * i * stride, 4);
            else if (bytes == 2) memcpy((char *)to + 2 * i, (const char *)from + 2 * i * stride, 2);
            else ((char *)to)[i] = ((const char *)from)[i * stride];
        }
}

static __attribute__((noinline)) void pad(Kind k, const Row *row, int64_t at, int64_t count,
                                          int64_t stride, Padded *room) {
    Block b = locate(k, row, at, stride);
    gather(room->weights, b.weights, count, element_bytes(k.weight_type), stride);
    gather(room->grad, b.grad, count, element_bytes(k.grad_type), stride);
    if (corrected(k)) gather(room->correction, b.correction, count, 1, stride);
    for (int s = 0; s < SLOTS; s++) {
        if (!slot_bytes(k, s, 1)) continue;
        memset(room->state[s], 0, (size_t)slot_bytes(k, s, BLOCK));
        memcpy(room->state[s], b.state[s], (size_t)slot_bytes(k, s, count));
    }
}

INLINE Block padded(Kind k, Block b, Padded *room) {
    b.weights = (char *)room->weights, b.grad = (char *)room->grad, b.correction = room->correction;
    UNROLLED for (int s = 0; s < SLOTS; s++)
        if (slot_bytes(k, s, 1)) b.state[s] = (char *)room->state[s];
    return b;
}

/* Only rules that leave the weights alone are ever strided. */
static __attribute__((noinline)) void unpad(Kind k, const Row *row, int64_t at, int64_t count,
                                            const Padded *room) {
    Block b = locate(k, row, at, 1);
    if (moves_weights(k.rule)) {
        memcpy(b.weights, room->weights, (size_t)(count * element_bytes(k.weight_type)));
        if (corrected(k)) memcpy(b.correction, room->correction, (size_t)count);
    }
    for (int s = 0; s < SLOTS; s++)
        if (slot_bytes(k, s, 1))
            memcpy(b.state[s], room->state[s], (size_t)slot_bytes(k, s, count));
}

/* Small tensors lie apart, and each would start with a wait for memory. */
static __attribute__((noinline)) void prefetch_start(Kind k, const Row *row) {
    Block first = locate(k, row, 0, 1);
    for (int ahead = 0; ahead < AHEAD && ahead < (int64_t)row->size; ahead += BLOCK)
        prefetch(k, first, ahead);
    for (int s = 0; s < SLOTS; s++) __builtin_prefetch(first.state[s]);
    __builtin_prefetch(AT(char, row->step));
    __asm__ volatile(""); /* Or the call is dropped for having no effect. */
}

INLINE void run(Kind k, const Job *job, int64_t chunk) {
    const Row row = job->rows[job->owners[chunk]];
    const int64_t stride = k.rule == PRODIGY_ESTIMATE ? job->stride : 1;
    const int64_t start = (chunk - (int64_t)row.first_chunk) * CHUNK;
    const int64_t end = start + CHUNK < (int64_t)row.size ? start + CHUNK : (int64_t)row.size;
    const int64_t step = *AT(int64_t, row.step) + 1;
    const uint32_t key = mix((uint32_t)row.key + (uint32_t)step * GOLDEN);
    float c[COEFFICIENTS];
    memcpy(c, job->c, sizeof c);
    at_step(k.rule, c, job, step);

    if (end == (int64_t)row.size && chunk + 1 < job->chunk_count)
        prefetch_start(k, &job->rows[job->owners[chunk + 1]]);

    vf totals[2][SUM_LANES / LANES] = {{{0}}};
    Pending pending[2], *before = 0;
    Padded room;
    for (int64_t at = start; at < end; at += BLOCK) {
        const uint32_t block = (uint32_t)((uint64_t)at / BLOCK);
        const int64_t count = end - at < BLOCK ? end - at : BLOCK;
        Pending *now = &pending[block & 1];
        Block b = locate(k, &row, at, stride);
        if (at + AHEAD < (int64_t)row.size) prefetch(k, b, AHEAD);
        if (count < BLOCK || stride > 1)
            pad(k, &row, at, count, stride, &room), b = padded(k, b, &room);
        now->draw = mix(key + block);
        update(k, c, b, now, before, totals);
        if (stride > 1) unpad(k, &row, at, count, &room);
        before = now;
    }
    for (int v = 0; v < VECTORS; v += GROUP) encode(k, before, v);
    if (end % BLOCK && stride == 1) unpad(k, &row, end - end % BLOCK, end % BLOCK, &room);

    for (int j = 0; j < 2 * has_sums(k.rule); j++) {
        double total = 0;
        for (int i = 0; i < SUM_LANES; i++) total += totals[j][i / LANES][i % LANES];
        job->sums[2 * chunk + j] = total;
    }
}

/* Each call of run() is a copy with its constants folded. The usual cases get their own. */
INLINE void run_rule(int rule, const Job *job, int64_t chunk) {
    Kind k = {rule, job->weight_type, job->grad_type, job->rounding, job->bits};
    int usual = rule >= SGD_MOMENTUM && rule <= ADAMW && k.weight_type == k.grad_type;
    if (usual && k.bits == 8 && k.weight_type == FP32)
        run((Kind){rule, FP32, FP32, NEAREST, 8}, job, chunk);
    else if (usual && k.bits == 8 && k.weight_type == BF16 && k.rounding == STOCHASTIC)
        run((Kind){rule, BF16, BF16, STOCHASTIC, 8}, job, chunk);
    else run(k, job, chunk);
}

void KERNEL(const void *context, int64_t chunk) {
    const Job *job = context;
#define CASE(rule) \
    case rule: \
        run_rule(rule, job, chunk); \
        break;
    switch (job->rule) {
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
