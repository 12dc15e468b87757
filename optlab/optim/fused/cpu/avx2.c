/* The loop for AVX2. launch.c calls it only where the processor has these instructions. */
#include <string.h>
#include "job.h"

#if defined(__x86_64__)
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,f16c,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,f16c,fma")
#endif

#define LANES 8
#define KERNEL optlab_chunk_avx2
#include "loop.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
