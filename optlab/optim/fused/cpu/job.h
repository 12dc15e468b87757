/* What Python hands to the kernels. backend.py and ../table.py mirror these layouts. */
#pragma once
#include <stdint.h>

enum { BLOCK = 128, CHUNK = 128 * BLOCK, SLOTS = 4, COEFFICIENTS = 12 };
enum { FP32, BF16, FP16 };
enum { STOCHASTIC, CORRECTION, NEAREST };
enum {
    SQUARES,
    SGD,
    SGD_MOMENTUM,
    LION,
    ADAMW,
    PRODIGY_ESTIMATE,
    PRODIGY_RMS,
    PRODIGY_ADAM,
    DADAPT_ADAM,
    SCHEDULE_FREE,
    MUON_MOMENTUM,
    MUON_APPLY
};

/* One tensor. Every field is 64 bits wide, on any machine. */
typedef struct {
    uint64_t weights, grad, size, first_chunk, key, step, correction, state[SLOTS];
    /* Of channels-last filters. `channels` is for the weights and the gradient: 1 if contiguous. */
    uint64_t positions, channels[2];
} Row;

typedef struct {
    const Row *rows;
    const int32_t *owners; /* the row of each chunk */
    double *sums;          /* two for each chunk */
    int64_t row_count, chunk_count, stride;
    int32_t rule, weight_type, grad_type, rounding, bits, counts_step;
    double beta1, beta2;
    float c[COEFFICIENTS];
} Job;

#define AT(type, address) ((type *)(uintptr_t)(address))

/* GOMP_parallel, which the OpenMP runtimes of GCC, LLVM and Intel all export. */
typedef void Pool(void (*work)(void *), void *argument, unsigned threads, unsigned flags);

/* Calls `task(context, i)` for every i below `count`, on that many threads. */
typedef void Task(const void *context, int64_t index);
void optlab_share(Task *task, const void *context, int64_t count, int threads, Pool *pool);

#define EXPORT __attribute__((visibility("default")))

/* Each takes a Job, and one of its chunks. */
Task optlab_chunk_portable, optlab_chunk_avx2, optlab_chunk_avx512;
