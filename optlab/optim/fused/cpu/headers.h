/* What AdamW's loop needs once for each block: its scale, its grid and its random draws. They are
 * computed for many blocks at once, one in each lane. */

/* Scales and grids are chosen for a STRIP of blocks together. */
enum { STRIP = LANES < 8 ? LANES : 8, MOST_BLOCKS = CHUNK / BLOCK };
/* The moments of this many blocks wait to be encoded. */
enum { RING = STRIP + 2 };
enum { KEEP = FIRST_OWN, LR, TO_UNIT, FROM_UNIT, BETA2, EPS, LIMIT, LAST_EPS };

/* A word for each block, and room for a whole vector after the last. */
typedef uint32_t PerBlock[MOST_BLOCKS + LANES] __attribute__((aligned(4 * LANES)));

typedef struct {
    PerBlock scale, grid, shift, base;
} Side;

/* A word for each block of a strip: its largest quotient, and its largest and smallest rms. */
typedef struct {
    uint32_t peak[LANES], high[LANES], low[LANES];
} Tops;

typedef struct {
    Side old, new;
    PerBlock scaled_eps, factor, weight_draw, momentum_draw, rms_draw;
    /* Of alternate strips. `high` and `low` are still squares, and `low` is complemented. */
    Tops tops[2];
} Headers;

typedef struct {
    vu peak, high, low;
} Extremes;

typedef struct {
    /* Before the division and the square root, these hold m and v. */
    vf quotient[VECTORS];
    vu rms[VECTORS];
} Moments;

INLINE void open_grids(Side *side, int i) {
    const Grid grid = open_grid(load32(side->grid + i));
    store32(side->shift + i, grid.shift), store32(side->base + i, grid.base);
}

INLINE Grid grid_of(const Side *side, int64_t i) {
    Grid grid = {splat(side->shift[i]), splat(side->base[i])};
    /* A count for each lane is one operation; a shared count, which compilers prefer, is two. */
    PIN_VECTOR(grid.shift);
    return grid;
}

static void read_headers(Headers *h, Block first, int blocks, uint32_t key, const float *c) {
    memcpy(h->old.scale, first.state[1], 4 * (size_t)blocks);
    memcpy(h->old.grid, first.state[3], 4 * (size_t)blocks);
    store32(h->old.scale + blocks, splat(0)), store32(h->old.grid + blocks, splat(0));
    for (int i = 0; i < blocks; i += LANES) {
        const vu draws = mix_lanes(lanes() + (key + (uint32_t)i));
        store32(h->weight_draw + i, draws >> 16);
        store32(h->momentum_draw + i, draws * MOMENTUM_STREAM >> 16);
        store32(h->rms_draw + i, draws * RMS_STREAM);
        const vf scale = (vf)load32(h->old.scale + i) * c[TO_UNIT];
        store32(h->old.scale + i, (vu)scale);
        store32(h->scaled_eps + i, (vu)(scale * c[LAST_EPS]));
        open_grids(&h->old, i);
    }
    /* Lanes without a block are within all bounds. */
    for (Tops *t = h->tops; t < h->tops + 2; t++) {
        store32(t->peak, splat(0)), store32(t->high, splat(to_bits(1)));
        store32(t->low, ~splat(to_bits(1)));
    }
}

INLINE void write_headers(const Headers *h, Block first, int blocks) {
    memcpy(first.state[1], h->new.scale, 4 * (size_t)blocks);
    memcpy(first.state[3], h->new.grid, 4 * (size_t)blocks);
}

/* The peak is of the block before. */
INLINE void note_extremes(Headers *h, uint64_t block, Extremes e, int has_peak, int has_range) {
    uint32_t tops[4];
    largest3(e.peak, e.high, ~e.low, tops);
    if (has_peak) h->tops[(block - 1) / STRIP % 2].peak[(block - 1) % STRIP] = tops[0];
    Tops *t = &h->tops[block / STRIP % 2];
    if (has_range) t->high[block % STRIP] = tops[1], t->low[block % STRIP] = tops[2];
}

/* Cuts a block's quotients to the limit and its rms to the ceiling, and passes over any rms that
 * is under the floor. */
static __attribute__((noinline)) void bound_moments(Tops *t, int lane, Moments *p, float limit) {
    if (t->peak[lane] > to_bits(limit) || t->high[lane] > RMS_CEILING) {
        vu peak = {0};
        for (int v = 0; v < VECTORS; v++) {
            const vu size = least(magnitude(p->quotient[v]), splat(to_bits(limit)));
            p->quotient[v] = (vf)(size | ((vu)p->quotient[v] & 0x80000000u));
            peak = most(peak, size);
        }
        t->peak[lane] = largest(peak);
    }
    const int overflows = t->high[lane] > RMS_CEILING;
    if (overflows) t->high[lane] = replace_overflows(p->rms);
    if (t->high[lane] < RMS_FLOOR) t->high[lane] = t->low[lane] = RMS_FLOOR;
    else if (overflows || t->low[lane] < RMS_FLOOR) t->low[lane] = smallest_live(p->rms);
}

/* Chooses the scales and grids of the strip that ends with block `last`. */
INLINE void fit_strip(Headers *h, Moments *ring, uint64_t last, int bits, const float *c) {
    const uint64_t first = last - last % STRIP;
    const Tops *noted = &h->tops[first / STRIP % 2];
    vu peak = load32(noted->peak), high = (vu)root((vf)load32(noted->high)),
       low = (vu)root((vf)~load32(noted->low));
    /* A difference is negative where a bound is passed. A NaN may have its own sign. */
    if (RARELY(largest((to_bits(c[LIMIT]) - peak) | (RMS_CEILING - high) | high |
                       (low - RMS_FLOOR)) >> 31)) {
        Tops t;
        store32(t.peak, peak), store32(t.high, high), store32(t.low, low);
        for (uint64_t i = first; i <= last; i++)
            bound_moments(&t, (int)(i - first), &ring[i % RING], c[LIMIT]);
        peak = load32(t.peak), high = load32(t.high), low = load32(t.low);
    }
    vf factor;
    store32(h->new.scale + first, (vu)(fit_linear_scales(peak, bits, &factor) * c[FROM_UNIT]));
    store32(h->factor + first, (vu)factor);
    store32(h->new.grid + first, fit_grids(high, low, bits));
    open_grids(&h->new, (int)first);
}
