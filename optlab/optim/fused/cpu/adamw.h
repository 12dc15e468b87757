/* AdamW on coded state, operation for operation as in ../rules.py.
 *
 * A block's way through a square root, a division, its maxima and its codes is far longer than a
 * processor can look past. So it is cut into stages, and each turn of the loop takes several blocks
 * through one stage each. Those do not wait for each other. Each stage prefetches its own memory,
 * since a burst of prefetches stalls too.
 */

/* How many turns after `average` each stage takes a block. */
enum { MOVE_LAG = 1, FIT_LAG = 2, ENCODE_LAG = 3, RING = 4 };
enum { KEEP = FIRST_OWN, LR, BETA1, GAIN1, BETA2, GAIN2, EPS, LIMIT, LAST_EPS };

typedef struct {
    /* The momentum, and after `move` its quotient. */
    vf momentum[VECTORS];
    vu rms[VECTORS];
    /* The largest quotient, the largest rms and the complement of the smallest. */
    uint32_t tops[4];
    Block block;
    int64_t ahead;
    Grid grid;
    uint32_t draw;
    float factor;
} Moments;

#define EACH_GROUP \
    UNROLLED \
    for (int v = 0; v < VECTORS; v += GROUP)

INLINE void average(Kind k, const float *c, Block b, Moments *p, int64_t lead, int scaled) {
    const int bytes = element_bytes(k.grad_type);
    lead += p->ahead * bytes;
    uint8_t codes[2][BLOCK];
    const uint8_t *momentum_codes = (uint8_t *)b.state[0], *rms_codes = (uint8_t *)b.state[2];
    if (k.bits == 4) {
        unpack(codes[0], momentum_codes, 1), unpack(codes[1], rms_codes, 0);
        momentum_codes = codes[0], rms_codes = codes[1];
    }
    const float scale = *(float *)b.state[1];
    const Grid grid = open_grid(*(uint32_t *)b.state[3]);
    EACH_GROUP {
        vf g[GROUP];
        fetch(b.grad + v * LANES * bytes, lead, GROUP * LANES * bytes);
        load_group(g, b.grad, 0, v * LANES, k.grad_type, NEAREST);
        if (scaled)
            EACH g[j] = g[j] * c[GRAD_FACTOR];
        EACH {
            const vf rms = decode_rms(load_u8(rms_codes + (v + j) * LANES), grid);
            const vf quotient = to_float(load_i8(momentum_codes + (v + j) * LANES)) * scale;
            p->rms[v + j] = (vu)root(rms * rms * c[BETA2] + g[j] * c[GAIN2] * g[j]);
            p->momentum[v + j] = quotient * (rms + c[LAST_EPS]) * c[BETA1] + g[j] * c[GAIN1];
        }
    }
}

INLINE void move(Kind k, const float *c, Moments *p, int64_t lead) {
    const Block b = p->block;
    const int bytes = element_bytes(k.weight_type);
    lead += p->ahead * bytes;
    vu dither = short_dither(p->draw, 0), peak = {0}, high = {0}, low = ~splat(0);
    EACH_GROUP {
        vf w[GROUP], quotient[GROUP];
        fetch(b.weights + v * LANES * bytes, lead, GROUP * LANES * bytes);
        EACH {
            vu rms = p->rms[v + j];
            PIN_VECTOR(rms);
            p->momentum[v + j] = quotient[j] = p->momentum[v + j] / ((vf)rms + c[EPS]);
            high = most(high, rms), low = least(low, rms);
        }
        load_group(w, b.weights, b.correction, v * LANES, k.weight_type, k.rounding);
        EACH peak = raise_peak(peak, quotient[j]), w[j] = w[j] * c[KEEP] - quotient[j] * c[LR];
        store_group(b.weights, b.correction, v * LANES, w, &dither, k.weight_type, k.rounding);
    }
    largest3(peak, high, ~low, p->tops);
}

/* Cuts the quotients to the limit and the rms to its ceiling, which few blocks reach. */
static __attribute__((noinline, cold)) void clamp_moments(Moments *p, float limit) {
    vu peak = {0};
    for (int v = 0; v < VECTORS; v++) {
        const vu size = least(magnitude(p->momentum[v]), (vu)((vf){0} + limit));
        p->momentum[v] = (vf)(size | ((vu)p->momentum[v] & 0x80000000u));
        peak = most(peak, size);
    }
    p->tops[0] = largest(peak);
    if (p->tops[1] > RMS_CEILING) p->tops[1] = replace_overflows(p->rms);
    p->tops[2] = ~smallest_live(p->rms);
}

INLINE void fit(Kind k, const float *c, Moments *p) {
    if (from_bits(p->tops[0]) > c[LIMIT] || p->tops[1] > RMS_CEILING) clamp_moments(p, c[LIMIT]);
    const uint32_t low = ~p->tops[2] >= RMS_FLOOR ? ~p->tops[2] : smallest_live(p->rms);
    const uint32_t grid = fit_grid(p->tops[1], low, k.bits);
    *(float *)p->block.state[1] = fit_scale(p->tops[0], k.bits, 0, &p->factor);
    *(uint32_t *)p->block.state[3] = grid;
    p->grid = open_grid(grid);
    fetch(p->block.state[1], 2 * LINE, 1), fetch(p->block.state[3], 2 * LINE, 1);
}

INLINE void encode_moments(Kind k, const Moments *p) {
    uint8_t codes[2][BLOCK];
    uint8_t *momentum_codes = (uint8_t *)p->block.state[0];
    uint8_t *rms_codes = (uint8_t *)p->block.state[2];
    const int64_t lead = p->ahead * k.bits / 8;
    const Grid grid = p->grid;
    const float factor = p->factor;
    vu dither = short_dither(p->draw * MOMENTUM_STREAM, 0),
       rms_dither = long_dither(p->draw * RMS_STREAM, 0);
    EACH_GROUP {
        vi momentum[GROUP], rms[GROUP];
        const int offset = v * LANES * k.bits / 8;
        if (offset % LINE == 0)
            fetch(momentum_codes + offset, lead, 1), fetch(rms_codes + offset, lead, 1);
        EACH {
            momentum[j] = encode_linear(p->momentum[v + j], factor, dither);
            rms[j] = encode_rms(p->rms[v + j], grid, rms_dither, k.bits);
            dither = next_short_dither(dither), rms_dither = next_long_dither(rms_dither);
        }
        store_high_codes((k.bits == 4 ? codes[0] : momentum_codes) + v * LANES, momentum);
        store_codes((k.bits == 4 ? codes[1] : rms_codes) + v * LANES, rms, 0);
    }
    if (k.bits == 4) pack(momentum_codes, codes[0]), pack(rms_codes, codes[1]);
}

INLINE Moments *slot(Moments *ring, uint64_t turn) {
    Moments *p = &ring[turn % RING];
    PIN_POINTER(p);
    return p;
}

INLINE void run_adamw(Kind k, const Chunk *chunk) {
    const uint64_t blocks = (uint64_t)(chunk->end - chunk->start + BLOCK - 1) / BLOCK;
    float c[COEFFICIENTS];
    memcpy(c, chunk->c, sizeof c);
    Moments ring[RING];
    Padded room;
    uint32_t draws[CHUNK / BLOCK];
    for (int i = 0; i < CHUNK / BLOCK; i++) draws[i] = block_draw(chunk, (uint32_t)i);
    /* Before a stage's first block, `turn - lag` wraps around. */
    for (uint64_t turn = 0; turn < blocks + ENCODE_LAG; turn++) {
        if (turn < blocks) {
            const int64_t at = chunk->start + (int64_t)turn * BLOCK;
            const Block b = open_block(k, chunk, at, 1, &room);
            Moments *p = slot(ring, turn);
            p->block = b, p->ahead = lookahead(chunk, at), p->draw = draws[turn];
            if (c[GRAD_FACTOR] == 1) average(k, c, b, p, chunk->grad_lead, 0);
            else average(k, c, b, p, chunk->grad_lead, 1);
        }
        if (turn - FIT_LAG < blocks) fit(k, c, slot(ring, turn - FIT_LAG));
        if (turn - ENCODE_LAG < blocks) encode_moments(k, slot(ring, turn - ENCODE_LAG));
        if (turn - MOVE_LAG < blocks) move(k, c, slot(ring, turn - MOVE_LAG), chunk->weights_lead);
    }
    close_short_block(k, chunk, &room);
}
