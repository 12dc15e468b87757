/* Finding a block's memory, prefetching it, and padding a short block. */

enum { AHEAD = 6 * BLOCK, LINE = 64 };

typedef struct {
    int rule, weight_type, grad_type, rounding, bits;
} Kind;

/* Where one block lies. Coded rules use state[0] and state[2] for their codes. */
typedef struct {
    char *weights, *grad, *state[SLOTS];
    int8_t *correction;
} Block;

/* Elements `start` to `end` of one tensor. */
typedef struct {
    Row row;
    /* Bytes to add when prefetching the weights and the gradient, if `row` points at copies. */
    int64_t weights_lead, grad_lead;
    int64_t start, end;
    uint32_t key; /* of the first block's random numbers */
    float c[COEFFICIENTS];
} Chunk;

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

/* Into the second-level cache. The first has too few slots for four fp32 streams. */
INLINE void fetch(const void *at, int64_t ahead, int64_t bytes) {
    UNROLLED for (int i = 0; i < bytes; i += LINE)
        __builtin_prefetch(AT(char, (uintptr_t)at + ahead + i), 0, 2);
}

/* Hardware prefetchers stop at page ends, and one core cannot fill the memory bus without help. */
INLINE void prefetch(Kind k, Block b, int64_t ahead, int64_t weights_lead, int64_t grad_lead) {
    int w = element_bytes(k.weight_type), g = element_bytes(k.grad_type);
    if (k.rule != SQUARES) fetch(b.weights, ahead * w + weights_lead, BLOCK * w);
    fetch(b.grad, ahead * g + grad_lead, BLOCK * g);
    UNROLLED for (int s = 0; s < SLOTS; s++)
        fetch(b.state[s], slot_bytes(k, s, ahead), slot_bytes(k, s, BLOCK));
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
        prefetch(k, first, ahead, 0, 0);
    for (int s = 0; s < SLOTS; s++) __builtin_prefetch(first.state[s]);
    __builtin_prefetch(AT(char, row->step));
    __asm__ volatile(""); /* Or the call is dropped for having no effect. */
}

/* How many elements ahead of `at` to prefetch. */
INLINE int64_t lookahead(const Chunk *chunk, int64_t at) {
    return at + AHEAD < (int64_t)chunk->row.size ? AHEAD : 0;
}

/* The block at `at`, in `room` if it is short or strided. */
INLINE Block open_block(Kind k, const Chunk *chunk, int64_t at, int64_t stride, Padded *room) {
    const int64_t count = chunk->end - at < BLOCK ? chunk->end - at : BLOCK;
    Block b = locate(k, &chunk->row, at, stride);
    if (count == BLOCK && stride == 1) return b;
    pad(k, &chunk->row, at, count, stride, room);
    return padded(k, b, room);
}

INLINE void close_short_block(Kind k, const Chunk *chunk, const Padded *room) {
    const int64_t count = chunk->end % BLOCK;
    if (count) unpad(k, &chunk->row, chunk->end - count, count, room);
}
