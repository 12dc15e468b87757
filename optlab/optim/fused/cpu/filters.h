/* Channels-last filters. State is in row-major order, so a chunk of such weights or gradients
 * is transposed into that order in the cache, and the weights are transposed back. */

typedef uint16_t Eight __attribute__((vector_size(16)));
typedef uint32_t Four __attribute__((vector_size(16)));

/* Transposes a square whose rows are 16 bytes long. Strides are in bytes. */
INLINE void transpose_tile(char *to, int64_t to_stride, const char *from, int64_t from_stride,
                           int bytes) {
    const int side = 16 / bytes, rounds = bytes == 2 ? 3 : 2;
    Eight x[8], y[8];
    UNROLLED for (int i = 0; i < side; i++) memcpy(&x[i], from + i * from_stride, 16);
    UNROLLED for (int round = 0; round < rounds; round++) {
        UNROLLED for (int i = 0; i < side / 2; i++) {
            const Eight a = x[i], b = x[i + side / 2];
            y[2 * i] = bytes == 2 ? SHUFFLE(a, b, 0, 8, 1, 9, 2, 10, 3, 11)
                                  : (Eight)SHUFFLE((Four)a, (Four)b, 0, 4, 1, 5);
            y[2 * i + 1] = bytes == 2 ? SHUFFLE(a, b, 4, 12, 5, 13, 6, 14, 7, 15)
                                      : (Eight)SHUFFLE((Four)a, (Four)b, 2, 6, 3, 7);
        }
        UNROLLED for (int i = 0; i < side; i++) x[i] = y[i];
    }
    UNROLLED for (int i = 0; i < side; i++) memcpy(to + i * to_stride, &x[i], 16);
}

#if LANES == 16
/* Which 16-bit words of three vectors make up each of three others, when their elements are
 * interleaved or, going `back`, separated. */
INLINE void three_way_order(vh *order, int bytes, int back) {
    const int words = bytes / 2, side = 64 / bytes;
    UNROLLED for (int out = 0; out < 3; out++)
        _Pragma("GCC unroll 32") for (int word = 0; word < 32; word++) {
            const int i = word / words, j = out * side + i;
            const int from = back ? 3 * i + out : j % 3 * side + j / 3;
            order[out][word] = (uint16_t)(from * words + word % words);
        }
}

INLINE void three_way(vu *to, int to_step, const vu *from, int from_step, const vh *order) {
    UNROLLED for (int out = 0; out < 3; out++) {
        const __m512i index = (__m512i)order[out];
        to[out * to_step] = (vu)_mm512_mask_permutexvar_epi16(
            _mm512_permutex2var_epi16((__m512i)from[0], index, (__m512i)from[from_step]),
            _mm512_test_epi16_mask(index, _mm512_set1_epi16(64)), index,
            (__m512i)from[2 * from_step]);
    }
}

/* One vector of channels at each of a 3x3 filter's positions: two rounds of three-way shuffles. */
INLINE void transpose_nine(char *flat, char *stored, int64_t per_position, const vh *order,
                           int back) {
    vu x[9], y[9];
    UNROLLED for (int i = 0; i < 9; i++)
        x[i] = load32(back ? flat + 64 * i : stored + i * per_position);
    if (back) {
        UNROLLED for (int i = 0; i < 3; i++) three_way(y + i, 3, x + 3 * i, 1, order);
        UNROLLED for (int i = 0; i < 3; i++) three_way(x + i, 3, y + 3 * i, 1, order);
    } else {
        UNROLLED for (int i = 0; i < 3; i++) three_way(y + 3 * i, 1, x + i, 3, order);
        UNROLLED for (int i = 0; i < 3; i++) three_way(x + 3 * i, 1, y + i, 3, order);
    }
    UNROLLED for (int i = 0; i < 9; i++)
        store32(back ? stored + i * per_position : flat + 64 * i, x[i]);
}
#endif

INLINE void copy_element(char *flat, char *stored, int bytes, int back) {
    memcpy(back ? stored : flat, back ? flat : stored, (size_t)bytes);
}

/* Copies the chunk's elements from `tensor` to `flat`, or `back`. */
INLINE void reorder_as(char *flat, char *tensor, int64_t channels, int64_t positions, int64_t start,
                       int64_t end, int bytes, int back) {
    const int64_t side = 16 / bytes, filter = channels * positions;
    const int64_t per_position = channels * bytes, per_channel = positions * bytes;
    int64_t channel = start % filter / positions, position = start % positions;
    tensor += (start - start % filter) * bytes;
#if LANES == 16
    const int64_t wide = 64 / bytes;
    vh order[3] = {{0}};
    three_way_order(order, bytes, back);
#endif
    for (int64_t left = end - start; left > 0; position = 0) {
        char *stored = tensor + channel * bytes;
        int64_t done;
#if LANES == 16
        /* Starting at a multiple of `wide` keeps the accesses within cache lines. */
        if (positions == 9 && !position && channel % wide == 0 && channel + wide <= channels &&
            wide * 9 <= left) {
            transpose_nine(flat, stored, per_position, order, back);
            done = wide * 9, channel += wide;
        } else
#endif
        if (!position && channel % side == 0 && channel + side <= channels &&
            side * positions <= left) {
            for (; position + side <= positions; position += side) {
                char *a = flat + position * bytes, *b = stored + position * per_position;
                if (back) transpose_tile(b, per_position, a, per_channel, bytes);
                else transpose_tile(a, per_channel, b, per_position, bytes);
            }
            for (; position < positions; position++)
                UNROLLED for (int i = 0; i < side; i++)
                    copy_element(flat + i * per_channel + position * bytes,
                                 stored + position * per_position + i * bytes, bytes, back);
            done = side * positions, channel += side;
        } else {
            done = positions - position < left ? positions - position : left, channel++;
            for (int64_t i = 0; i < done; i++)
                copy_element(flat + i * bytes, stored + (position + i) * per_position, bytes, back);
        }
        flat += done * bytes, left -= done;
        if (channel == channels) channel = 0, tensor += filter * bytes;
    }
}

/* `which` is 0 for the weights and 1 for the gradient. */
static __attribute__((noinline)) void reorder(void *flat, const Row *row, int which, int type,
                                              const Chunk *chunk, int back) {
#define REORDER(bytes, back) \
    reorder_as(flat, AT(char, which ? row->grad : row->weights), (int64_t)row->channels[which], \
               (int64_t)row->positions, chunk->start, chunk->end, bytes, back)
    if (type == FP32) back ? REORDER(4, 1) : REORDER(4, 0);
    else back ? REORDER(2, 1) : REORDER(2, 0);
}
