/* The 8-bit and 4-bit codes of the moments. ../codes.py explains the format. */

#define RMS_FLOOR 0x26800000u   /* 2^-50 */
#define RMS_CEILING 0x5f000000u /* 2^63 */
#define SCALE_FLOOR 0x21800000u /* 2^-60 */
#define SCALE_CEILING 0x7f7f0000u
#define BITS_OF_128 0x43000000u /* Its last bit is worth 2^-16. */

enum { VECTORS = BLOCK / LANES };

INLINE int signed_top(int bits) { return (1 << (bits - 1)) - 1; }

/* Code c stands for the bits base + (c << shift). */
typedef struct {
    vu shift, base;
} Grid;

INLINE Grid open_grid(vu grid) {
    const vu shift = grid & 31;
    return (Grid){shift, (grid & ~31u) - (splat(1) << shift)};
}

INLINE vf decode_rms(vu code, Grid grid) {
    return (vf)if_positive(code, (code << grid.shift) + grid.base);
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

/* Each lane is a block, with its largest and smallest rms. */
INLINE vu fit_grids(vu high, vu low, int bits) {
    /* The least shift at which the range is under `codes` steps. The exponent of a whole number
     * gives its length in bits, and so the shift for 2^bits steps. */
    const int32_t codes = (1 << bits) - 3;
    const vu range = high - low, steps = least(range >> bits, splat(1 << 22)) | 64;
    vu shift = ((vu)to_float((vi)steps) >> 23) - 126;
    shift = least(shift - (vu)((vi)(range >> shift) >= codes), splat(23));
    const vi first = (vi)(low >> shift), reach = (vi)((high - 1) >> shift) - codes;
    return choose(first > reach, (vu)first, (vu)reach) << shift | shift;
}

/* What the encoder adds to an rms. */
INLINE vu rms_offset(Grid grid, vu dither) { return (dither >> (32 - grid.shift)) - grid.base; }

/* Values under the floor come out at or below zero. Only at 4 bits can others lie under the grid.
 */
INLINE vi encode_rms(vu rms, Grid grid, vu offset, int bits) {
    if (bits == 4)
        rms = if_at_least(rms, splat(RMS_FLOOR), most(rms, grid.base + (splat(1) << grid.shift)));
    return (vi)(rms + offset) >> (vi)grid.shift;
}

/* Each lane is a block whose largest magnitude has the bits `peak`. Returns the scales to store,
 * and gives the encoder's factors. */
INLINE vf fit_linear_scales(vu peak, int bits, vf *factor) {
    const float top = (float)signed_top(bits);
    const vf size = (vf)most(peak, splat(SCALE_FLOOR));
    *factor = (vf)if_at_least(peak, splat(SCALE_FLOOR), (vu)((top - 0x1p-15f) / size));
    return (vf)if_at_least(peak, splat(SCALE_FLOOR), (vu)(size / top));
}

/* Returns the code plus 128. `dither` is a short one with BITS_OF_128 above it. */
INLINE vi encode_linear(vf x, vf factor, vu dither) {
    return to_int(multiply_add(x, factor, (vf)dither));
}

/* As `fit_linear_scales`, for one block of squared codes. */
INLINE float fit_squared_scale(uint32_t peak, int bits, float *factor) {
    const float top = (float)(signed_top(bits) * signed_top(bits));
    const float size = from_bits(peak > SCALE_CEILING ? SCALE_CEILING : peak);
    *factor = peak < SCALE_FLOOR ? 0 : top / size;
    return peak < SCALE_FLOOR ? 0 : size / top;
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
