/* Random numbers, and reading and writing weights. ../rounding.py explains both. */

#define GOLDEN 0x9e3779b9u
#define RMS_STREAM 0x2c1b3c6du
#define MOMENTUM_STREAM 0x297a2d39u
#define RMS_PERIOD 16
#define FP16_NORMAL 0x38800000u /* 2^-14 */

#define DEFINE_MIX(name, type) \
    INLINE type name(type x) { \
        x = (x ^ (x >> 16)) * 0x85ebca6bu; \
        x = (x ^ (x >> 13)) * 0xc2b2ae35u; \
        return x ^ (x >> 16); \
    }
DEFINE_MIX(mix, uint32_t)
DEFINE_MIX(mix_lanes, vu)

/* The dithers of a block's vector `v`: 32 bits wide, or short with 16. */
INLINE vu lanes(void) {
    vu x = {0};
    UNROLLED for (int i = 0; i < LANES; i++) x[i] = (uint32_t)i;
    return x;
}
INLINE vu long_dither(uint32_t draw, int v) {
    return (lanes() + (uint32_t)v * LANES) * GOLDEN + draw;
}
/* `start` is the top half of a draw. The lanes' high halves are those of `high`, and stay so. */
INLINE vu first_short_dither(uint32_t start, uint32_t high) {
    return (vu)((vh)((lanes() * (GOLDEN >> 16) & 0xffffu) | high) + (vh)splat(start));
}
INLINE vu short_dither(uint32_t draw, int v) {
    return first_short_dither(((draw >> 16) + (uint32_t)v * LANES * (GOLDEN >> 16)) & 0xffffu, 0);
}
INLINE vu next_short_dither(vu dither) {
    return (vu)((vh)dither + (vh)splat(LANES * (GOLDEN >> 16) & 0xffff));
}

INLINE int element_bytes(int type) { return type == FP32 ? 4 : 2; }
INLINE int dropped_bits(int type) { return type == BF16 ? 16 : 13; }

INLINE vu to_fixed(vf x, int type) {
    vu size = magnitude(x);
    if (type == BF16) return size;
    vu small = (vu)((vf)size + 0x1p-14f) - FP16_NORMAL;
    vu fixed = least(choose((vi)size < (int32_t)FP16_NORMAL, small, size - (112u << 23)),
                     splat(0x7c00u << 13));
    return choose((vi)size > 0x7f800000, splat(0x7e00u << 13), fixed);
}

INLINE vu from_fixed(vu fixed, int type) {
    if (type == BF16) return fixed;
    vu small = (vu)((vf)(fixed + FP16_NORMAL) - 0x1p-14f);
    vu size = choose((vi)fixed < 1 << 23, small, fixed + (112u << 23));
    return choose((vi)fixed >= 0x7c00 << 13, fixed | 0x7f800000u, size);
}

INLINE vf load_values(const char *values, const int8_t *correction, int i, int type, int rounding) {
    if (type == FP32) return (vf)load32(values + 4 * i);
    if (type == BF16 && rounding != CORRECTION) return load_bf16(values + 2 * i);
#if LANES > 4
    if (rounding != CORRECTION) return load_fp16(values + 2 * i);
#endif
    vu half = load_u16(values + 2 * i);
    vu fixed = (half & 0x7fffu) << dropped_bits(type);
    if (rounding == CORRECTION) {
        fixed += (vu)load_i8(correction + i) << (dropped_bits(type) - 8);
        fixed = if_at_least(fixed, splat(0), fixed);
    }
    return (vf)(from_fixed(fixed, type) | (half & 0x8000u) << 16);
}

INLINE void store_weights(char *values, int8_t *correction, int i, vf x, vu dither, int type,
                          int rounding) {
    if (type == FP32) {
        store32(values + 4 * i, (vu)x);
        return;
    }
#if LANES > 4
    if (type == FP16 && rounding == STOCHASTIC) {
        /* Rounded in fp32, so that the conversion is exact. A subnormal value is moved by 2^-14
         * meanwhile. The subtraction keeps the sign bit, and sets the next bit only for such a
         * value, so `two` is 2 or 0 with the sign of x. */
        const vf two = (vf)((FP16_NORMAL - 1 + (1u << 30) - (vu)x) & 0xc0000000u);
        const vf half_normal = (vf){0} + 0x1p-15f;
        const vu moved = ((vu)multiply_add(two, half_normal, x) + (dither >> 3)) & ~0x1fffu;
        store_fp16(values + 2 * i, multiply_add(two, -half_normal, (vf)moved));
        return;
    }
#endif
    const int dropped = dropped_bits(type);
    vu fixed = least(to_fixed(x, type), splat(0x7fc00000u)), half;
    if (rounding == STOCHASTIC) {
        half = (fixed + (dither >> (16 - dropped))) >> dropped;
        if (type == FP16) x = (vf)if_positive(half, (vu)x); /* zero is positive, as above */
    } else if (rounding == NEAREST) {
        half = (fixed + ((1u << (dropped - 1)) - 1) + (fixed >> dropped & 1)) >> dropped;
    } else {
        vu fine = (fixed + (dither >> (24 - dropped))) >> (dropped - 8);
        half = (fine + 128) >> 8;
        store8(correction + i, fine);
    }
    store16(values + 2 * i, half | ((vu)x >> 16 & 0x8000u));
}

/* The usual formats are a few instructions. The others share one copy of their code. */
static __attribute__((noinline)) void load_rare(vf *x, const char *values, const int8_t *correction,
                                                int at, int type, int rounding) {
    if (rounding != CORRECTION)
        EACH x[j] = load_values(values, 0, at + j * LANES, FP16, NEAREST);
    else if (type == BF16)
        EACH x[j] = load_values(values, correction, at + j * LANES, BF16, CORRECTION);
    else
        EACH x[j] = load_values(values, correction, at + j * LANES, FP16, CORRECTION);
}

INLINE void load_group(vf *x, const char *values, const int8_t *correction, int at, int type,
                       int rounding) {
    vf rare[GROUP];
    if (type == FP32)
        EACH x[j] = load_values(values, 0, at + j * LANES, FP32, NEAREST);
    else if (type == BF16 && rounding != CORRECTION)
        EACH x[j] = load_values(values, 0, at + j * LANES, BF16, NEAREST);
    else if (LANES > 4 && rounding != CORRECTION)
        EACH x[j] = load_values(values, 0, at + j * LANES, FP16, NEAREST);
    else {
        load_rare(rare, values, correction, at, type, rounding);
        EACH x[j] = rare[j];
    }
}

#define STORE_GROUP(type, rounding) \
    EACH \
    store_weights(values, correction, at + j * LANES, x[j], *dither, type, rounding), \
        *dither = next_short_dither(*dither)

static __attribute__((noinline)) void store_rare(char *values, int8_t *correction, int at,
                                                 const vf *x, vu *dither, int type, int rounding) {
    if (type == BF16) STORE_GROUP(BF16, rounding);
    else STORE_GROUP(FP16, rounding);
}

INLINE void store_group(char *values, int8_t *correction, int at, const vf *x, vu *dither, int type,
                        int rounding) {
    if (type == FP32) STORE_GROUP(FP32, NEAREST);
    else if (type == BF16 && rounding == STOCHASTIC) {
        /* A NaN made from bf16 values has no low bits, so the sum never carries into the sign. */
        vu sum[GROUP];
        EACH sum[j] = (vu)x[j] + *dither, *dither = next_short_dither(*dither);
        store32(values + 2 * at, high_halves(sum[0], sum[1]));
        store32(values + 2 * (at + 2 * LANES), high_halves(sum[2], sum[3]));
    } else if (LANES > 4 && rounding == STOCHASTIC) STORE_GROUP(FP16, STOCHASTIC);
    else {
        vf rare[GROUP];
        vu moved = *dither;
        EACH rare[j] = x[j];
        store_rare(values, correction, at, rare, &moved, type, rounding);
        *dither = moved;
    }
}
