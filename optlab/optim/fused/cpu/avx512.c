/* The loop for AVX-512. launch.c calls it only where the processor has these instructions. */
#include <string.h>
#include "job.h"

#if defined(__x86_64__)
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl")
#endif

#define LANES 16
#define KERNEL optlab_chunk_avx512
#include "loop.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
