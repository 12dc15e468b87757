/* The library's entry points: choose the instruction set, and share a job's chunks among threads.
 *
 * Threads live for one call, so a forked child inherits no pool and no lock. Chunks are fixed by
 * the tensors alone and their sums are added in order, so the thread count changes no result.
 */
#include <pthread.h>
#include <stdatomic.h>
#include "job.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#define EXPORT __attribute__((visibility("default")))

enum { PORTABLE, AVX2, AVX512 };
enum { MAX_THREADS = 256 };

/* Identifies the sources and flags, so that a stale build is never used. */
EXPORT uint64_t optlab_fingerprint(void) { return OPTLAB_FINGERPRINT; }

EXPORT int optlab_best_instructions(void) {
#if defined(__x86_64__)
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        return AVX512;
    unsigned a, b, c, d;
    if (__builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C)) return AVX2;
#endif
    return PORTABLE;
}

typedef struct {
    const Job *job;
    Kernel *kernel;
    int64_t grain;
    _Atomic int64_t next;
} Queue;

static void *work(void *argument) {
    Queue *queue = argument;
    const int64_t count = queue->job->chunk_count;
    for (int64_t first; (first = atomic_fetch_add(&queue->next, queue->grain)) < count;)
        for (int64_t chunk = first; chunk < first + queue->grain && chunk < count; chunk++)
            queue->kernel(queue->job, chunk);
    return 0;
}

EXPORT void optlab_run(const Job *job, int instructions, int threads, double *totals) {
    if (threads > MAX_THREADS) threads = MAX_THREADS;
    Queue queue = {job, optlab_chunk_portable, job->chunk_count / (32 * threads) + 1, 0};
#if defined(__x86_64__)
    if (instructions == AVX2) queue.kernel = optlab_chunk_avx2;
    if (instructions == AVX512) queue.kernel = optlab_chunk_avx512;
#else
    (void)instructions;
#endif
    pthread_t helpers[MAX_THREADS];
    int started = 0;
    /* If a thread cannot start, the others take its share. */
    while (started < threads - 1 && pthread_create(&helpers[started], 0, work, &queue) == 0) started++;
    work(&queue);
    while (started) pthread_join(helpers[--started], 0);

    if (job->moves)
        for (int64_t i = 0; i < job->row_count; i++) ++*AT(int64_t, job->rows[i].step);
    totals[0] = totals[1] = 0;
    if (job->sums)
        for (int64_t i = 0; i < 2 * job->chunk_count; i++) totals[i % 2] += job->sums[i];
}
