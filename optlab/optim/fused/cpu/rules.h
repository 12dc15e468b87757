/* The update rules, operation for operation as in ../rules.py. AdamW's is in adamw.h. */

#define LEAST_EPS 0x1p-60f

/* Every rule's coefficients start with these two. Each rule names the rest itself. */
enum { GRAD_FACTOR, L2_PENALTY, FIRST_OWN };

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
    enum { SGD_GAIN = 4, LR = 3, EPS = 7, LAST_EPS = 9 };
    if (rule == SGD_MOMENTUM && step == 1) c[SGD_GAIN] = 1;
    if (rule == ADAMW) {
        double second = __builtin_sqrt(1 - __builtin_pow(job->beta2, (double)step));
        c[LR] *= (float)(second / (1 - __builtin_pow(job->beta1, (double)step)));
        c[LAST_EPS] = __builtin_fmaxf(
            c[EPS] * (float)__builtin_sqrt(1 - __builtin_pow(job->beta2, (double)(step - 1))),
            LEAST_EPS);
        c[EPS] = __builtin_fmaxf(c[EPS] * (float)second, LEAST_EPS);
    }
}

INLINE vf sign(vf x) { return to_float((x < 0) - (x > 0)) + x * 0; }

/* Updates the weights `w` and the state `s` of a group, and leaves any terms to add up in `sums`.
 */
INLINE void apply(int rule, const float *c, vf *w, vf *g, vf (*s)[GROUP], vf (*sums)[GROUP]) {
    vf *a = s[0], *b = s[1], *third = s[2], rms[GROUP];
    /* The branch also makes compilers load the gradients first, which is measurably faster. */
    if (c[GRAD_FACTOR] != 1)
        EACH g[j] = g[j] * c[GRAD_FACTOR];
    if (rule != SQUARES && rule != LION && rule < SCHEDULE_FREE)
        EACH g[j] = g[j] + w[j] * c[L2_PENALTY];
    switch (rule) {
    case SQUARES:
        EACH sums[0][j] = g[j] * g[j];
        break;
    case SGD: {
        enum { LR = FIRST_OWN };
        EACH w[j] = w[j] - g[j] * c[LR];
        break;
    }
    case SGD_MOMENTUM: {
        enum { LR = FIRST_OWN, BETA, GAIN, OF_G, OF_M };
        EACH a[j] = a[j] * c[BETA] + g[j] * c[GAIN];
        EACH w[j] = w[j] - (g[j] * c[OF_G] + a[j] * c[OF_M]) * c[LR];
        break;
    }
    case LION: {
        enum { KEEP = FIRST_OWN, LR, BETA1, GAIN1, BETA2, GAIN2 };
        EACH w[j] = w[j] * c[KEEP] - sign(a[j] * c[BETA1] + g[j] * c[GAIN1]) * c[LR];
        EACH a[j] = a[j] * c[BETA2] + g[j] * c[GAIN2];
        break;
    }
    case PRODIGY_ESTIMATE: {
        enum { BETA3 = FIRST_OWN, GAIN3 };
        EACH sums[0][j] = g[j] * (b[j] - w[j]);
        EACH a[j] = a[j] * c[BETA3] + g[j] * c[GAIN3], sums[1][j] = (vf)magnitude(a[j]);
        break;
    }
    case PRODIGY_ADAM:
    case PRODIGY_RMS:
    case DADAPT_ADAM: {
        enum { DECAY = FIRST_OWN, LR, BETA2, GAIN2, EPS, BETA1, GAIN1, BETA3, GAIN3 };
        if (rule == DADAPT_ADAM) {
            EACH sums[0][j] = g[j] * (third[j] / (root(a[j]) + c[EPS]));
            EACH third[j] = third[j] * c[BETA3] + g[j] * c[GAIN3],
                 sums[1][j] = (vf)magnitude(third[j]);
        }
        EACH a[j] = a[j] * c[BETA2] + g[j] * c[GAIN2] * g[j], rms[j] = root(a[j]);
        EACH b[j] = rule == PRODIGY_RMS ? g[j] * c[GAIN1] : b[j] * c[BETA1] + g[j] * c[GAIN1];
        EACH w[j] = w[j] - w[j] * c[DECAY] - b[j] / (rms[j] + c[EPS]) * c[LR];
        break;
    }
    case SCHEDULE_FREE: {
        enum { DECAY = FIRST_OWN, LR, BETA2, GAIN2, EPS, UNBIAS, TOWARDS_Z, ALONG_G };
        EACH a[j] = a[j] * c[BETA2] + g[j] * c[GAIN2] * g[j], rms[j] = root(a[j] * c[UNBIAS]);
        EACH g[j] = g[j] / (rms[j] + c[EPS]) + w[j] * c[DECAY];
        EACH w[j] = w[j] + (b[j] - w[j]) * c[TOWARDS_Z] + g[j] * c[ALONG_G],
             b[j] = b[j] - g[j] * c[LR];
        break;
    }
    case MUON_MOMENTUM: {
        enum { BETA = FIRST_OWN, GAIN, OF_G, OF_M };
        EACH a[j] = a[j] * c[BETA] + g[j] * c[GAIN], w[j] = g[j] * c[OF_G] + a[j] * c[OF_M];
        break;
    }
    case MUON_APPLY: {
        enum { KEEP = FIRST_OWN, LR, KEEP_GROWING };
        EACH w[j] = (vf)choose(g[j] * w[j] < 0, (vu)(w[j] * c[KEEP_GROWING]),
                               (vu)(w[j] * c[KEEP])) - g[j] * c[LR];
        break;
    }
    }
}
