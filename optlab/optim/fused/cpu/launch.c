/* The library's entry points: choose the instruction set, and share a job's chunks among threads.
 *
 * torch's OpenMP threads spin for milliseconds after each operation, and would take the cores from
 * any threads of ours. So we borrow them where we can. They do not survive a fork: a forked child,
 * like a torch without OpenMP, gets threads that live for one call.
 *
 * Chunks are fixed by the tensors alone and their sums are added in order, so neither the number of
 * threads nor their kind changes a result.
 */
#include <pthread.h>
#include <stdatomic.h>
#include "job.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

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
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
        __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C))
        return AVX2;
#endif
    return PORTABLE;
}

typedef struct {
    const void *context;
    Task *task;
    int64_t count, grain;
    _Atomic int64_t next;
} Queue;

static void work(void *argument) {
    Queue *queue = argument;
    const int64_t count = queue->count;
    for (int64_t first; (first = atomic_fetch_add(&queue->next, queue->grain)) < count;)
        for (int64_t chunk = first; chunk < first + queue->grain && chunk < count; chunk++)
            queue->task(queue->context, chunk);
}

static void *help(void *queue) {
    work(queue);
    return 0;
}

static void work_in_new_threads(Queue *queue, int threads) {
    pthread_t helpers[MAX_THREADS];
    int started = 0;
    /* If a thread cannot start, the others take its share. */
    while (started < threads - 1 && started < MAX_THREADS &&
           !pthread_create(&helpers[started], 0, help, queue))
        started++;
    work(queue);
    while (started) pthread_join(helpers[--started], 0);
}

static int forked;
static void note_fork(void) { forked = 1; }
__attribute__((constructor)) static void watch_for_forks(void) { pthread_atfork(0, 0, note_fork); }

void optlab_share(Task *task, const void *context, int64_t count, int threads, Pool *pool) {
    Queue queue = {context, task, count, count / (32 * threads) + 1, 0};
    if (threads > 1 && pool && !forked) pool(work, &queue, (unsigned)threads, 0);
    else work_in_new_threads(&queue, threads);
}

EXPORT void optlab_run(const Job *job, int instructions, int threads, Pool *pool, double *totals) {
    Task *kernel = optlab_chunk_portable;
#if defined(__x86_64__)
    if (instructions == AVX2) kernel = optlab_chunk_avx2;
    if (instructions == AVX512) kernel = optlab_chunk_avx512;
#else
    (void)instructions;
#endif
    optlab_share(kernel, job, job->chunk_count, threads, pool);

    if (job->counts_step)
        for (int64_t i = 0; i < job->row_count; i++) ++*AT(int64_t, job->rows[i].step);
    totals[0] = totals[1] = 0;
    if (job->sums)
        for (int64_t i = 0; i < 2 * job->chunk_count; i++) totals[i % 2] += job->sums[i];
}
