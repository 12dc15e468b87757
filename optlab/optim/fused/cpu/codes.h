/* The 8-bit and 4-bit codes of the moments. ../codes.py explains the format. */

#define RMS_FLOOR 0x26800000u   /* 2^-50 */
#define RMS_CEILING 0x5f000000u /* 2^63 */
#define SCALE_FLOOR 0x21800000u /* 2^-60 */
#define SCALE_CEILING 0x7f7f0000u

enum { VECTORS = BLOCK / LANES };

INLINE int signed_top(int bits) { return (1 << (bits - 1)) - 1; }

/* Code c stands for the bits base + (c << shift). */
typedef struct {
    uint32_t shift, base, dither_shift;
} Grid;

INLINE Grid open_grid(uint32_t grid) {
    const uint32_t shift = grid & 31;
    return (Grid){shift, (grid & ~31u) - (1u << shift), 32 - shift};
}

INLINE vf decode_rms(vu code, Grid grid) {
    return (vf)if_positive(code, (code << shift_count(grid.shift)) + grid.base);
}

/* Replaces each rms over the ceiling by the largest that is not, and returns that. */
static __attribute__((noinline)) uint32_t replace_overflows(vu *rms) {
    vu best = {0};
    for (int v = 0; v < VECTORS; v++) best = most(best, rms[v] & (vu)(rms[v] <= RMS_CEILING));
    const uint32_t high = largest(best) < RMS_FLOOR ? RMS_CEILING : largest(best);
    for (int v = 0; v < VECTORS; v++) rms[v] = least(rms[v], splat(high));
    return high;
}

/* A block's smallest rms at or above the floor. Those below it wrap around, and lose. */
INLINE uint32_t smallest_live(const vu *rms) {
    vu best = {0};
    for (int v = 0; v < VECTORS; v++) best = most(best, (RMS_FLOOR - 1) - rms[v]);
    return (RMS_FLOOR - 1) - largest(best);
}

INLINE uint32_t fit_grid(uint32_t high, uint32_t low, int bits) {
    if (high < RMS_FLOOR) return RMS_FLOOR | 7;
    uint32_t ratio = bits == 8 ? (high - low) / 253 : (high - low) / 13;
    uint32_t shift = 32 - (uint32_t)__builtin_clz(ratio | 64);
    if (shift > 23) shift = 23;
    int32_t first = (int32_t)(low >> shift);
    int32_t reach = (int32_t)((high + (1u << shift) - 1) >> shift) - ((1 << bits) - 2);
    return (uint32_t)(first > reach ? first : reach) << shift | shift;
}

/* Values under the floor come out at or below zero. Only at 4 bits can others lie under the grid.
 */
INLINE vi encode_rms(vu rms, Grid grid, vu dither, int bits) {
    if (bits == 4)
        rms = if_at_least(rms, splat(RMS_FLOOR), most(rms, splat(grid.base + (1u << grid.shift))));
    return (vi)(rms - grid.base + (dither >> shift_count(grid.dither_shift))) >>
           (vi)shift_count(grid.shift);
}

/* For a block whose largest magnitude has the bits `peak`: the scale to store, and the encoder's
 * factor. */
INLINE float fit_scale(uint32_t peak, int bits, int squared, float *factor) {
    const float top = (float)signed_top(bits);
    const float size = from_bits(squared && peak > SCALE_CEILING ? SCALE_CEILING : peak);
    *factor = peak < SCALE_FLOOR ? 0 : (squared ? top * top : top * 65536 - 2) / size;
    return peak < SCALE_FLOOR ? 0 : size / (squared ? top * top : top);
}

/* The code is in the high half. */
INLINE vi encode_linear(vf x, float factor, vu dither) {
    return (vi)((vu)to_int(x * factor) + dither);
}

INLINE vf decode_squared(vi code, float scale) {
    vf x = to_float(code);
    return x * (vf)magnitude(x) * scale;
}

/* `lowest` is 1 where the sign must be kept, and otherwise 0. */
INLINE vi encode_squared(vf x, float factor, vu dither, vu lowest, int bits) {
    vf size = (vf)magnitude(x) * factor;
    vi below = to_int(root(size));
    vf low = to_float(below), chance = to_float((vi)dither + 1) * 0x1p-16f;
    vu code = (vu)below - (vu)(size - low * low >= chance * (low + low + 1));
    code = most(code, lowest);
    vu negative = (vu)((vi)x >> 31);
    return (vi)((least(code, splat((uint32_t)signed_top(bits))) ^ negative) - negative);
}

/* Two codes share a byte, the earlier one in the low half. */
INLINE void unpack(uint8_t *restrict codes, const uint8_t *restrict packed, int is_signed) {
    const uint8_t sign = is_signed ? 8 : 0;
    for (int i = 0; i < BLOCK / 2; i++) {
        codes[2 * i] = (uint8_t)(((packed[i] & 15) ^ sign) - sign);
        codes[2 * i + 1] = (uint8_t)(((packed[i] >> 4) ^ sign) - sign);
    }
}

INLINE void pack(uint8_t *restrict packed, const uint8_t *restrict codes) {
    for (int i = 0; i < BLOCK / 2; i++)
        packed[i] = (uint8_t)((codes[2 * i] & 15) | codes[2 * i + 1] << 4);
}
