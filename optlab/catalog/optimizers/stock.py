"""The optimizers of torch."""

import math

from optlab.catalog.optimizers.options import (
    SGD,
    adam,
    betas,
    eps,
    lr,
    momentum,
    nesterov_fault,
    weight_decay,
)
from optlab.catalog.option import Option
from optlab.catalog.technique import OptimizerTechnique, TensorShape, copies
from optlab.catalog.traits import Trait

_FOREACH = {"foreach": Option("bool", help="torch's multi-tensor path; its default on CUDA")}
_AMSGRAD = {"amsgrad": Option("bool")}


def _adam_bytes(tensor: TensorShape) -> int:
    return copies(3 if tensor.group.get("amsgrad") else 2)(tensor)


def _adafactor_bytes(tensor: TensorShape) -> int:
    if len(tensor.shape) < 2:
        return copies(1)(tensor)
    *batch, rows, columns = tensor.shape
    return math.prod(batch) * (rows + columns) * tensor.element_size


ENTRIES = (
    OptimizerTechnique(
        name="adamw",
        summary="torch's AdamW",
        factory="torch.optim:AdamW",
        options=adam() | _AMSGRAD | _FOREACH,
        aliases=("adamw-torch",),
        state_bytes=_adam_bytes,
    ),
    OptimizerTechnique(
        name="adamw-fused",
        variant_of="adamw",
        summary="torch's AdamW in one fused kernel",
        factory="torch.optim:AdamW",
        options=adam() | _AMSGRAD,
        fixed={"fused": True},
        aliases=("adamw-torch-fused",),
        state_bytes=_adam_bytes,
    ),
    OptimizerTechnique(
        name="adam",
        summary="torch's Adam, whose decay is an L2 penalty",
        factory="torch.optim:Adam",
        options=adam(decay=0.0) | _AMSGRAD | _FOREACH,
        state_bytes=_adam_bytes,
    ),
    OptimizerTechnique(
        name="sgd",
        summary="torch's SGD with momentum",
        factory="torch.optim:SGD",
        options=SGD | _FOREACH,
        validate=nesterov_fault,
        state_bytes=lambda tensor: copies(1 if tensor.group["momentum"] else 0)(tensor),
    ),
    OptimizerTechnique(
        name="adagrad",
        summary="torch's Adagrad",
        factory="torch.optim:Adagrad",
        options=lr(0.01)
        | eps(1e-10)
        | weight_decay(0.0)
        | {"lr_decay": Option("float"), "initial_accumulator_value": Option("float")}
        | _FOREACH,
        shared_options=("initial_accumulator_value",),
        state_bytes=copies(1),
    ),
    OptimizerTechnique(
        name="adafactor",
        summary="torch's Adafactor; its lr is relative to the size of each tensor",
        factory="torch.optim:Adafactor",
        options=lr(0.01)
        | weight_decay(0.0)
        | {
            "beta2_decay": Option("float", minimum=None, maximum=0),
            "eps": Option("floats", length=2),
            "d": Option("float", help="clipping threshold of the update", minimum=1),
        }
        | _FOREACH,
        traits=(Trait.NEEDS_MATRICES,),
        state_bytes=_adafactor_bytes,
    ),
    OptimizerTechnique(
        name="muon",
        summary="torch's Muon on hidden matrices and filters, and AdamW on the other parameters",
        target="optlab.worker.treatments.optimizer:MuonTreatment",
        factory="optlab.optim.muon:MuonWithAdamW",
        grouping="optlab.optim.muon:muon_groups",
        shared_options=("adamw_lr",),
        options=lr(2e-3)
        | momentum(0.95)
        | weight_decay(0.1)
        | betas()
        | eps()
        | {
            "nesterov": Option("bool"),
            "ns_steps": Option("int", help="Newton-Schulz iterations", minimum=1, below=100),
            "adjust_lr_fn": Option(
                "str",
                "match_rms_adamw",
                "how lr scales with a matrix's shape",
                choices=("match_rms_adamw", "original"),
            ),
            "adamw_lr": Option("float", help="lr of the other parameters, if not lr", above=0),
        },
        traits=(Trait.NEEDS_MATRICES,),
        state_bytes=lambda tensor: copies(1 if tensor.group.get("use_muon") else 2)(tensor),
    ),
)
