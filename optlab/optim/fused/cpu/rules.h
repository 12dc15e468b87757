/* The update rules, operation for operation as in ../rules.py, which names the coefficients. */

#define LEAST_EPS 0x1p-60f

enum { STATELESS, MOMENTUM_CODES, ADAM_CODES, FLOATS };

INLINE int storage_of(int rule) {
    return rule <= SGD || rule == MUON_APPLY       ? STATELESS
           : rule <= LION || rule == MUON_MOMENTUM ? MOMENTUM_CODES
           : rule == ADAMW                         ? ADAM_CODES
                                                   : FLOATS;
}
INLINE int floats_read(int rule) {
    return storage_of(rule) != FLOATS ? 0 : rule == PRODIGY_RMS ? 1 : rule == DADAPT_ADAM ? 3 : 2;
}
INLINE int floats_written(int rule) { return rule == PRODIGY_ESTIMATE ? 1 : floats_read(rule); }
INLINE int moves_weights(int rule) { return rule != SQUARES && rule != PRODIGY_ESTIMATE; }
INLINE int has_sums(int rule) { return !moves_weights(rule) || rule == DADAPT_ADAM; }

/* Fold what depends on a tensor's own step count into the coefficients. */
INLINE void at_step(int rule, float *c, const Job *job, int64_t step) {
    if (rule == SGD_MOMENTUM && step == 1) c[4] = 1;
    if (rule == ADAMW) {
        double second = __builtin_sqrt(1 - __builtin_pow(job->beta2, (double)step));
        c[3] *= (float)(second / (1 - __builtin_pow(job->beta1, (double)step)));
        c[10] = __builtin_fmaxf(
            c[8] * (float)__builtin_sqrt(1 - __builtin_pow(job->beta2, (double)(step - 1))),
            LEAST_EPS);
        c[8] = __builtin_fmaxf(c[8] * (float)second, LEAST_EPS);
    }
}

INLINE vf sign(vf x) { return to_float((x < 0) - (x > 0)) + x * 0; }

/* Updates the weights `w` and the state `s` of a group, and leaves any terms to add up in `sums`.
 */
INLINE void apply(int rule, const float *c, vf *w, vf *g, vf (*s)[GROUP], vf (*sums)[GROUP]) {
    vf *a = s[0], *b = s[1], *third = s[2], rms[GROUP];
    /* The branch also makes compilers load the gradients first, which is measurably faster. */
    if (c[0] != 1)
        EACH g[j] = g[j] * c[0];
    if (rule != SQUARES && rule != LION && rule != ADAMW && rule < SCHEDULE_FREE)
        EACH g[j] = g[j] + w[j] * c[1];
    switch (rule) {
    case SQUARES:
        EACH sums[0][j] = g[j] * g[j];
        break;
    case SGD:
        EACH w[j] = w[j] - g[j] * c[2];
        break;
    case SGD_MOMENTUM:
        EACH a[j] = a[j] * c[3] + g[j] * c[4];
        EACH w[j] = w[j] - (g[j] * c[5] + a[j] * c[6]) * c[2];
        break;
    case LION:
        EACH w[j] = w[j] * c[2] - sign(a[j] * c[4] + g[j] * c[5]) * c[3];
        EACH a[j] = a[j] * c[6] + g[j] * c[7];
        break;
    case ADAMW:
        EACH rms[j] = root(b[j] * b[j] * c[6] + g[j] * c[7] * g[j]);
        COMPUTE_NOW(rms);
        EACH a[j] = a[j] * (b[j] + c[10]) * c[4] + g[j] * c[5];
        EACH b[j] = rms[j], a[j] = a[j] / (rms[j] + c[8]);
        COMPUTE_NOW(a);
        EACH w[j] = w[j] * c[2] - a[j] * c[3], a[j] = limit(a[j], c[9]);
        break;
    case PRODIGY_ESTIMATE:
        EACH sums[0][j] = g[j] * (b[j] - w[j]);
        EACH a[j] = a[j] * c[2] + g[j] * c[3], sums[1][j] = (vf)magnitude(a[j]);
        break;
    case DADAPT_ADAM:
        EACH sums[0][j] = g[j] * (third[j] / (root(a[j]) + c[6]));
        EACH third[j] = third[j] * c[9] + g[j] * c[10], sums[1][j] = (vf)magnitude(third[j]);
        __attribute__((fallthrough));
    case PRODIGY_ADAM:
    case PRODIGY_RMS:
        EACH a[j] = a[j] * c[4] + g[j] * c[5] * g[j], rms[j] = root(a[j]);
        EACH b[j] = rule == PRODIGY_RMS ? g[j] * c[8] : b[j] * c[7] + g[j] * c[8];
        EACH w[j] = w[j] - w[j] * c[2] - b[j] / (rms[j] + c[6]) * c[3];
        break;
    case SCHEDULE_FREE:
        EACH a[j] = a[j] * c[4] + g[j] * c[5] * g[j], rms[j] = root(a[j] * c[7]);
        EACH g[j] = g[j] / (rms[j] + c[6]) + w[j] * c[2];
        EACH w[j] = w[j] + (b[j] - w[j]) * c[8] + g[j] * c[9], b[j] = b[j] - g[j] * c[3];
        break;
    case MUON_MOMENTUM:
        EACH a[j] = a[j] * c[2] + g[j] * c[3], w[j] = g[j] * c[4] + a[j] * c[5];
        break;
    case MUON_APPLY:
        EACH w[j] = (vf)choose(g[j] * w[j] < 0, (vu)(w[j] * c[4]), (vu)(w[j] * c[2])) - g[j] * c[3];
        break;
    }
}
