/* AdamW on coded state, operation for operation as in ../rules.py.
 *
 * A value's way from memory through a square root, a division and its block's maxima to its codes
 * is far longer than a processor can look ahead. So it is cut into five short stages, which hand
 * their results on in memory. Each runs some way behind the one before, and so never waits for it.
 */

/* How many vectors behind `average` the root and the division are. `move` is one block behind,
 * and the encoder RING blocks, since it needs the block's whole strip. */
enum { ROOT_LAG = VECTORS / 4, DIVIDE_LAG = VECTORS / 2 };

/* Which stages have a block in a turn. */
typedef struct {
    int prefetch, average, move, encode;
} Stages;

typedef struct {
    vf scale, scaled_eps;
    Grid grid;
} Decoder;

typedef struct {
    vu momentum_dither, rms_offsets[GROUP];
    vf factor;
    Grid grid;
    uint32_t rms_draw;
} Encoder;

/* Where the loop is: block number `turn`, its place in the ring, and the place before. */
typedef struct {
    int64_t turn, weights_lead, grad_lead;
    Block block;
    Moments *now, *before;
} Cursor;

INLINE Decoder start_decoder(const Headers *h, int64_t i) {
    return (Decoder){(vf)splat(h->old.scale[i]), (vf)splat(h->scaled_eps[i]), grid_of(&h->old, i)};
}

INLINE void average(const vf *c, Block b, vf g, Decoder d, Extremes *e, Moments *p, int v) {
    const vf rms = decode_rms(load_u8(b.state[2] + v * LANES), d.grid);
    const vf code = to_float(load_i8(b.state[0] + v * LANES));
    g = g * c[GRAD_FACTOR];
    p->rms[v] = (vu)multiply_add(g, g, rms * c[BETA2] * rms);
    e->high = most(e->high, p->rms[v]), e->low = least(e->low, p->rms[v]);
    p->quotient[v] = multiply_add(code, multiply_add(rms, d.scale, d.scaled_eps), g);
    /* Or the compiler puts off the maxima, and spills their terms. */
    PIN_VECTOR(e->high);
    PIN_VECTOR(e->low);
}

/* The root and the division take vector `v` of this block or, if it is negative, of the last. */
INLINE void take_root(Stages has, const Cursor *at, int v) {
    vu *rms = v < 0 ? &at->before->rms[v + VECTORS] : &at->now->rms[v];
    if (v < 0 ? has.move : has.average) *rms = (vu)root((vf)*rms);
}

INLINE void divide(const vf *c, Stages has, const Cursor *at, int v) {
    Moments *p = v < 0 ? at->before : at->now;
    const int i = v < 0 ? v + VECTORS : v;
    if (v < 0 ? has.move : has.average) p->quotient[i] /= (vf)p->rms[i] + c[EPS];
}

INLINE void move(Kind k, const vf *c, Block b, vu *dither, Extremes *e, const Moments *p, int v) {
    vf w[GROUP];
    load_group(w, b.weights, b.correction, v * LANES, k.weight_type, k.rounding);
    EACH {
        vf quotient = p->quotient[v + j];
        PIN_VECTOR(quotient);
        w[j] = multiply_add(quotient, c[LR], w[j] * c[KEEP]);
        e->peak = raise_peak(e->peak, quotient);
        PIN_VECTOR(e->peak);
    }
    store_group(b.weights, b.correction, v * LANES, w, dither, k.weight_type, k.rounding);
}

INLINE Encoder start_encoder(const Headers *h, int64_t i) {
    Encoder e = {
        .momentum_dither = first_short_dither(h->momentum_draw[i], BITS_OF_128),
        .factor = (vf)splat(h->factor[i]),
        .grid = grid_of(&h->new, i),
        .rms_draw = h->rms_draw[i],
    };
    UNROLLED for (int j = 0; j < RMS_PERIOD / LANES; j++) {
        e.rms_offsets[j] = rms_offset(e.grid, long_dither(e.rms_draw, j));
        PIN_VECTOR(e.rms_offsets[j]);
    }
    return e;
}

INLINE void encode_moments(Kind k, Block b, Encoder *e, const Moments *p, int v) {
    vi momentum[GROUP], rms[GROUP];
    EACH {
        momentum[j] = encode_linear(p->quotient[v + j], e->factor, e->momentum_dither);
        e->momentum_dither = next_short_dither(e->momentum_dither);
    }
    store32(b.state[0] + v * LANES, to_bytes(momentum, 0) ^ 0x80808080u);
    EACH {
        const vu offset = k.bits == 8 ? e->rms_offsets[j % (RMS_PERIOD / LANES)]
                                      : rms_offset(e->grid, long_dither(e->rms_draw, v + j));
        rms[j] = encode_rms(p->rms[v + j], e->grid, offset, k.bits);
    }
    store32(b.state[2] + v * LANES, to_bytes(rms, 0));
}

/* A part of a block at a time, since a burst of prefetches stalls too. */
INLINE void prefetch_group(Kind k, const Cursor *now, int v) {
    const Block b = now->block;
    const int at = AHEAD + v * LANES, count = GROUP * LANES;
    const int w = element_bytes(k.weight_type), g = element_bytes(k.grad_type);
    if (v * LANES * g % LINE == 0) fetch(b.grad, at * g + now->grad_lead, count * g);
    if (v * LANES * w % LINE == 0) fetch(b.weights, at * w + now->weights_lead, count * w);
    if (v * LANES * k.bits / 8 % LINE == 0)
        fetch(b.state[0], at * k.bits / 8, 1), fetch(b.state[2], at * k.bits / 8, 1);
}

INLINE Block block_after(Kind k, Block b, int64_t count) {
    b.weights += count * BLOCK * element_bytes(k.weight_type);
    b.grad += count * BLOCK * element_bytes(k.grad_type);
    b.correction += count * BLOCK;
    b.state[0] += count * BLOCK * k.bits / 8, b.state[2] += count * BLOCK * k.bits / 8;
    return b;
}

/* The stages take 4-bit codes one to a byte, in `bytes`. */
INLINE Block with_codes(Kind k, Block b, uint8_t (*bytes)[BLOCK]) {
    if (k.bits == 4) b.state[0] = (char *)bytes[0], b.state[2] = (char *)bytes[1];
    return b;
}

INLINE void take_turn(Kind k, const vf *c, const Chunk *chunk, Stages has, Cursor *at, Headers *h,
                      Moments *ring) {
    const int64_t turn = at->turn;
    const Block b = at->block, moved = block_after(k, b, -1), encoded = block_after(k, b, -RING);
    uint8_t read[2][BLOCK], written[2][BLOCK];
    if (k.bits == 4 && has.average)
        unpack(read[0], (uint8_t *)b.state[0], 1), unpack(read[1], (uint8_t *)b.state[2], 0);
    const Decoder decoder = has.average ? start_decoder(h, turn) : (Decoder){0};
    Encoder encoder = has.encode ? start_encoder(h, turn - RING) : (Encoder){0};
    vu dither = first_short_dither(has.move ? h->weight_draw[turn - 1] : 0, 0);
    Extremes extremes = {.low = ~splat(0)};

#if LANES > 4
    UNROLLED
#endif
    for (int v = 0; v < VECTORS; v += GROUP) {
        if (has.prefetch) prefetch_group(k, at, v);
        /* The encoder frees the part of the ring that `average` then fills. */
        if (has.encode) encode_moments(k, with_codes(k, encoded, written), &encoder, at->now, v);
        EACH {
            take_root(has, at, v + j - ROOT_LAG);
            if (has.average) {
                const vf g = load_values(b.grad, 0, (v + j) * LANES, k.grad_type, NEAREST);
                average(c, with_codes(k, b, read), g, decoder, &extremes, at->now, v + j);
            }
            divide(c, has, at, v + j - DIVIDE_LAG);
            FORGET_MEMORY;
        }
        if (has.move) move(k, c, moved, &dither, &extremes, at->before, v);
    }
    if (k.bits == 4 && has.encode) {
        pack((uint8_t *)encoded.state[0], written[0]);
        pack((uint8_t *)encoded.state[2], written[1]);
    }
    if (has.average || has.move)
        note_extremes(h, (uint64_t)turn, extremes, has.move, has.average);
    /* This may cut the quotients, so it comes after they have moved the weights. */
    if (has.move && (turn % STRIP == 0 || !has.average))
        fit_strip(h, ring, (uint64_t)turn - 1, k.bits, chunk->c);
    at->turn++, at->block = block_after(k, b, 1);
    at->before = at->now, at->now = at->now == &ring[RING - 1] ? ring : at->now + 1;
}

/* Updates whole blocks, from `first` at element `start`. */
INLINE void run_blocks(Kind k, const vf *c, const Chunk *chunk, int64_t start, Block first,
                       int blocks) {
    Moments ring[RING];
    Headers h;
    const uint32_t key = chunk->key + (uint32_t)(start - chunk->start) / BLOCK;
    read_headers(&h, first, blocks, key, chunk->c);
    int64_t prefetched = ((int64_t)chunk->row.size - start - AHEAD) / BLOCK;
    if (prefetched > blocks) {
        prefetched = blocks;
        fetch(first.state[1], 4 * blocks, 4 * MOST_BLOCKS);
        fetch(first.state[3], 4 * blocks, 4 * MOST_BLOCKS);
    }

    Cursor at = {0, chunk->weights_lead, chunk->grad_lead, first, ring, ring};
    while (at.turn < blocks + RING) {
        /* The usual formats get a copy without branches for the turns that do everything. */
        if (LANES > 4 && __builtin_constant_p(k.bits) && at.turn == RING)
            while (at.turn < prefetched)
                take_turn(k, c, chunk, (Stages){1, 1, 1, 1}, &at, &h, ring);
        const Stages has = {at.turn < prefetched, at.turn < blocks,
                            at.turn > 0 && at.turn <= blocks, at.turn >= RING};
        take_turn(k, c, chunk, has, &at, &h, ring);
    }
    write_headers(&h, first, blocks);
}

INLINE void run_adamw(Kind k, const Chunk *chunk) {
    vf c[COEFFICIENTS];
    UNROLLED for (int i = 0; i < COEFFICIENTS; i++) c[i] = (vf)splat(to_bits(chunk->c[i]));
    c[LR] = -c[LR]; /* `move` adds */
    Padded room;
    /* The whole blocks, and then any short one. */
    for (int64_t at = chunk->start, blocks; at < chunk->end; at += blocks * BLOCK) {
        blocks = chunk->end - at < BLOCK ? 1 : (chunk->end - at) / BLOCK;
        run_blocks(k, c, chunk, at, open_block(k, chunk, at, 1, &room), (int)blocks);
    }
    close_short_block(k, chunk, &room);
}
