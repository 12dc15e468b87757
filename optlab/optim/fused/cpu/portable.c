/* The loop for any processor: 128-bit vectors, which become SSE2 on x86-64 and NEON on Arm. */
#include <string.h>
#include "job.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#elif defined(__x86_64__)
#include <emmintrin.h>
#endif

#define LANES 4
#define KERNEL optlab_chunk_portable
#include "loop.h"
