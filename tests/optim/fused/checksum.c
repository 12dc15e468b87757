/* Prints, for each instruction set, a checksum of three steps of every rule in every format. */
#include <stdio.h>
#include <stdlib.h>
#include "job.h"

int optlab_best_instructions(void);
void optlab_run(const Job *job, int instructions, int threads, Pool *pool, double *totals);

enum { SIZE = CHUNK + 301, BLOCKS = (SIZE + BLOCK - 1) / BLOCK };
static uint64_t sum;

static void add(const void *data, size_t bytes) {
    for (size_t i = 0; i < bytes; i++) sum = (sum ^ ((const uint8_t *)data)[i]) * 1099511628211u;
}

/* Finite values of both signs and many sizes, and some zeros. */
static void fill(void *values, int type, uint32_t seed) {
    for (int i = 0; i < SIZE; i++) {
        seed = seed * 1664525u + 1013904223u;
        uint32_t bits = i % 7 == 3     ? 0
                        : type == FP16 ? seed & 0xbfff0000u
                                       : (seed & 0x87ffffffu) | 0x38000000u;
        if (type == FP32) ((uint32_t *)values)[i] = bits;
        else ((uint16_t *)values)[i] = (uint16_t)(bits >> 16);
    }
}

static void run(int instructions, int rule, int type, int rounding, int bits) {
    size_t weights = SIZE * (type == FP32 ? 4 : 2), floats = 4 * SIZE,
           codes = (SIZE * bits + 7) / 8;
    int coded = rule <= ADAMW || rule >= MUON_MOMENTUM;
    size_t each = coded ? codes : floats, other = coded ? 4 * BLOCKS : floats;
    size_t sizes[7] = {weights, weights, SIZE, each, other, each, other};
    uint64_t at[7];
    for (int i = 0; i < 7; i++) at[i] = (uintptr_t)calloc(sizes[i], 1);
    int64_t step = 0;
    int32_t owners[2] = {0, 0};
    double sums[4] = {0}, totals[2];
    Row row = {at[0], at[1], SIZE, 0, 5, (uintptr_t)&step, at[2], {at[3], at[4], at[5], at[6]}};
    if (rounding == NEAREST) /* also as channels-last filters */
        row.positions = 9, row.channels[0] = row.channels[1] = 37, row.size = 50 * 37 * 9;
    Job job = {
        &row,     owners, sums,
        1,        2,      1,
        rule,     type,   type,
        rounding, bits,   1,
        0.5,      0.75,   {0.5f, 0.01f, 0.9f, 0.01f, 0.9f, 0.1f, 0.99f, 0.01f, 0.001f, 0.7f, 0.1f}};
    fill(AT(void, at[0]), type, 1);
    for (uint32_t seed = 2; seed < 5; seed++) {
        fill(AT(void, at[1]), type, seed);
        optlab_run(&job, instructions, 2, 0, totals);
        add(totals, sizeof totals);
    }
    for (int i = 0; i < 7; i++) add(AT(void, at[i]), sizes[i]), free(AT(void, at[i]));
}

int main(void) {
    for (int instructions = 0; instructions <= optlab_best_instructions(); instructions++) {
        sum = 1;
        for (int rule = SQUARES; rule <= MUON_APPLY; rule++)
            for (int type = FP32; type <= FP16; type++)
                for (int rounding = STOCHASTIC; rounding <= NEAREST; rounding++)
                    for (int bits = 4; bits <= 8; bits += 4)
                        run(instructions, rule, type, rounding, bits);
        printf("%llx\n", (unsigned long long)sum);
    }
}
