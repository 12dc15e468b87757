"""Optimizers that find their own step size (D-Adaptation, Prodigy) or need no schedule."""

import math
from dataclasses import replace
from functools import partial

from optlab.catalog.host import package
from optlab.catalog.optimizers.options import adam, eps, lr, momentum, weight_decay
from optlab.catalog.option import Option
from optlab.catalog.technique import OptimizerTechnique, TensorShape, copies
from optlab.catalog.traits import Trait

LEARNING_RATE_FREE = (Trait.LEARNING_RATE_FREE, Trait.ALL_GRADIENTS_FIRST)

_D = {
    "d0": Option("float", help="the first estimate of the distance d", above=0),
    "growth_rate": Option("float", help="the most that d may grow by in a step", minimum=1),
}
# Its d grows so slowly that, from the library's 1e-6, a run of hundreds of steps learns nothing.
_ADAGRAD_D0 = {"d0": replace(_D["d0"], default=1e-4)}
_AVERAGING = {
    "r": Option("float", help="power of the step count in the averaging weights"),
    "weight_lr_power": Option("float", help="power of lr in the averaging weights"),
    "foreach": Option("bool"),
}
_WARMUP = {"warmup_steps": Option("int", help="in a suite, the schedule's warm-up unless set")}

DADAPT_ADAM_OPTIONS = adam(1.0, 0.0) | _D | {"use_bias_correction": Option("bool")}
DADAPT_ADAMW_OPTIONS = DADAPT_ADAM_OPTIONS | weight_decay(0.01)
PRODIGY_OPTIONS = DADAPT_ADAMW_OPTIONS | {
    "beta3": Option("float", below=1),
    "decouple": Option("bool"),
    "safeguard_warmup": Option("bool"),
    "d_coef": Option("float", help="multiplies the estimate of d", above=0),
    "slice_p": Option("int", help="estimate d from every nth value", minimum=1),
}
ESTIMATE_OPTIONS = (*(PRODIGY_OPTIONS.keys() - {"lr", "eps", "weight_decay"}), "momentum")
"""These go into the one step size of all parameters, and are read from the first group."""
SCHEDULE_FREE_ADAMW_OPTIONS = adam(2.5e-3) | _WARMUP | _AVERAGING


def _prodigy_bytes(tensor: TensorShape) -> int:
    """Two moments, and the sliced sum and starting point (which all-zero tensors do without)."""
    sliced = math.ceil(tensor.numel / tensor.group.get("slice_p", 1))
    moments = 2 if tensor.group["betas"][0] else 1
    return (moments * tensor.numel + (2 - tensor.starts_at_zero) * sliced) * tensor.element_size


_dadapt = partial(
    OptimizerTechnique,
    traits=LEARNING_RATE_FREE,
    needs=(package("dadaptation"),),
    state_bytes=copies(3),
)
_schedule_free = partial(
    OptimizerTechnique, traits=(Trait.SCHEDULE_FREE,), needs=(package("schedulefree"),)
)

ENTRIES = (
    _dadapt(
        name="dadapt-adam",
        summary="D-Adaptation's Adam; lr multiplies the step size that it finds",
        factory="dadaptation:DAdaptAdam",
        options=DADAPT_ADAM_OPTIONS,
        shared_options=ESTIMATE_OPTIONS,
        lr_scale_key="layer_scale",
    ),
    _dadapt(
        name="dadapt-adamw",
        summary="D-Adaptation's Adam with decoupled decay",
        factory="dadaptation:DAdaptAdam",
        options=DADAPT_ADAMW_OPTIONS,
        shared_options=ESTIMATE_OPTIONS,
        lr_scale_key="layer_scale",
        fixed={"decouple": True},
    ),
    _dadapt(
        name="dadapt-sgd",
        summary="D-Adaptation's SGD with momentum",
        factory="dadaptation:DAdaptSGD",
        options=lr(1.0) | momentum() | weight_decay(0.0) | _D,
        shared_options=(*ESTIMATE_OPTIONS, "weight_decay"),
    ),
    _dadapt(
        name="dadapt-adagrad",
        summary="D-Adaptation's Adagrad",
        factory="dadaptation:DAdaptAdaGrad",
        options=lr(1.0) | momentum(0.0) | eps(1e-6) | weight_decay(0.0) | _D | _ADAGRAD_D0,
        shared_options=(*ESTIMATE_OPTIONS, "lr"),
    ),
    OptimizerTechnique(
        name="prodigy",
        summary="Prodigy; lr multiplies the step size that it finds",
        factory="prodigyopt:Prodigy",
        options=PRODIGY_OPTIONS,
        shared_options=ESTIMATE_OPTIONS,
        traits=LEARNING_RATE_FREE,
        needs=(package("prodigyopt"),),
        state_bytes=_prodigy_bytes,
    ),
    _schedule_free(
        name="schedulefree-adamw",
        summary="Schedule-free AdamW, evaluated at its averaged weights",
        factory="schedulefree:AdamWScheduleFree",
        options=SCHEDULE_FREE_ADAMW_OPTIONS,
        state_bytes=copies(2),
    ),
    _schedule_free(
        name="schedulefree-sgd",
        summary="Schedule-free SGD, evaluated at its averaged weights",
        factory="schedulefree:SGDScheduleFree",
        options=lr(0.5)
        | {"momentum": Option("float", 0.9, above=0, below=1)}
        | weight_decay(0.0)
        | _WARMUP
        | _AVERAGING,
        state_bytes=copies(1),
    ),
    _schedule_free(
        name="schedulefree-radam",
        summary="Schedule-free RAdam, which needs no warm-up either and first moves at step 5",
        factory="schedulefree:RAdamScheduleFree",
        options=adam(2.5e-3) | _AVERAGING | {"silent_sgd_phase": Option("bool")},
        state_bytes=copies(2),
    ),
)
