"""The optimizers of the `zoo` extra, from pytorch-optimizer and prodigy-plus-schedule-free."""

import math
from dataclasses import replace
from typing import Any

from optlab.catalog.host import package
from optlab.catalog.optimizers.options import betas, eps, lr, momentum, weight_decay
from optlab.catalog.optimizers.tuning_free import LEARNING_RATE_FREE, PRODIGY_OPTIONS
from optlab.catalog.option import Option, Options
from optlab.catalog.recipe import Recipe, seeded_optimizer
from optlab.catalog.technique import OptimizerTechnique, TensorShape, copies
from optlab.catalog.traits import Trait

_INSTALL = 'pip install "torch-optlab[zoo]"'
_MODULE = "optlab.optim.zoo.pytorch_optimizers"
_SEED = {"seed": Option("int", help="of its random draws; in a suite, the trial's seed unless set")}
_LONGEST_SIDE = "longer sides, and a vocabulary, get no dense factor"


def _entry(name: str, class_name: str, *packages: str, **fields: Any) -> OptimizerTechnique:
    return OptimizerTechnique(
        name=name,
        factory=f"{_MODULE}:{class_name}",
        target=f"optlab.worker.treatments.zoo:{class_name}Treatment",
        needs=tuple(package(each, _INSTALL) for each in ("pytorch-optimizer", *packages)),
        **fields,
    )


def _soap_bytes(tensor: TensorShape) -> int:
    """Two moments, and a factor and its eigenvectors for each side."""
    sides = tensor.shape if len(tensor.shape) > 1 else ()
    factors = sum(side**2 for side in sides if side <= tensor.group["max_precondition_dim"])
    return 2 * (tensor.numel + factors) * tensor.element_size


def _kron_bytes(tensor: TensorShape) -> int:
    """A momentum, and an fp32 factor for each side, which is triangular or diagonal."""
    longest = tensor.group["max_size_triangular"] if len(tensor.shape) > 1 else 0
    factors = sum(side**2 if side <= longest else side for side in tensor.shape or (1,))
    return copies(1)(tensor) + 4 * factors


def _normuon_bytes(tensor: TensorShape) -> int:
    if tensor.group.get("use_muon"):
        return (tensor.numel + tensor.shape[0]) * tensor.element_size
    return copies(2)(tensor)


def _prodigy_bytes(tensor: TensorShape) -> int:
    """The fast iterate, a second moment, and every 11th value of a sum and of the start."""
    sides = sorted(tensor.shape)[-2:]
    if tensor.group["factored"] and len(sides) == 2 and sides[1] >= 32:
        moment = 4 * sum(tensor.numel // max(side, 1) for side in sides)
    else:
        moment = copies(1)(tensor)
    sliced = 2 * math.ceil(tensor.numel / 11) * (2 - tensor.starts_at_zero)
    return copies(1)(tensor) + moment + sliced


def _slow_momentum_fault(options: Options) -> str | None:
    first, _, third = options["betas"]
    return None if third > first else "the third of betas must be above the first"


def _warm_up_over_the_run(recipe: Recipe, options: dict[str, Any]) -> None:
    recipe.optimizer_options.setdefault("t_alpha_beta3", recipe.steps)


_D = {name: PRODIGY_OPTIONS[name] for name in ("d0", "d_coef", "beta3", "use_bias_correction")}

ENTRIES = (
    _entry(
        "soap",
        "SOAP",
        summary="SOAP: AdamW in the eigenbasis of Shampoo's factors",
        grouping=f"{_MODULE}:soap_groups",
        options=lr(3e-3)
        | betas(0.95, 0.95)
        | eps()
        | weight_decay(0.01)
        | {
            "precondition_frequency": Option("int", 10, "steps between new bases", minimum=1),
            "max_precondition_dim": Option("int", 10000, _LONGEST_SIDE, minimum=1),
            "shampoo_beta": Option("float", help="of the factors; betas' second if unset", below=1),
        },
        traits=(Trait.NEEDS_MATRICES, Trait.NEEDS_FP32_STATE),
        state_bytes=_soap_bytes,
    ),
    _entry(
        "kron",
        "Kron",
        "opt-einsum",
        summary="PSGD with Kronecker factors, which whitens the momentum",
        grouping=f"{_MODULE}:kron_groups",
        options=lr(3e-3)
        | momentum()
        | weight_decay(0.1)
        | {
            "precondition_frequency": Option(
                "int", help="steps between new factors; if unset, 1 and later up to 34", minimum=1
            ),
            "max_size_triangular": Option("int", 8192, _LONGEST_SIDE, minimum=1),
        }
        | _SEED,
        shared_options=("precondition_frequency", "seed"),
        traits=(Trait.NEEDS_MATRICES,),
        aliases=("psgd-kron",),
        recipe=seeded_optimizer,
        state_bytes=_kron_bytes,
    ),
    _entry(
        "normuon",
        "NorMuon",
        summary="Muon with normalised rows on hidden matrices and filters, and AdamW on the rest",
        grouping="optlab.optim.muon:muon_groups",
        options=lr(2e-3)
        | momentum(0.95)
        | weight_decay(0.1)
        | betas()
        | eps()
        | {
            "beta2": Option("float", 0.95, "decay rate of the rows' sizes", below=1),
            "nesterov": Option("bool", True),
            "ns_steps": Option("int", 5, "Newton-Schulz iterations", minimum=1, below=100),
        },
        traits=(Trait.NEEDS_MATRICES,),
        state_bytes=_normuon_bytes,
    ),
    _entry(
        "ademamix",
        "AdEMAMix",
        summary="AdEMAMix: AdamW with a second, slow momentum",
        options=lr(1e-3)
        | {"betas": replace(betas()["betas"], default=[0.9, 0.999, 0.999], length=3, above=0)}
        | eps()
        | weight_decay(0.01)
        | {
            "alpha": Option("float", 5.0, "weight of the slow momentum"),
            "t_alpha_beta3": Option(
                "int", help="steps of its warm-up; in a suite, all of them unless set", minimum=1
            ),
        },
        fixed={"weight_decouple": True},
        validate=_slow_momentum_fault,
        traits=(Trait.NEEDS_FP32_STATE,),
        recipe=_warm_up_over_the_run,
        state_bytes=copies(3),
    ),
    _entry(
        "mars",
        "MARS",
        summary="MARS: AdamW on matrices' gradients that are corrected by their last change",
        options=lr(3e-3)
        | betas(0.95, 0.99)
        | eps()
        | weight_decay(0.01)
        | {
            "gamma": Option("float", 0.025, "strength of the correction"),
            "cautious": Option("bool", help="drop the updates that oppose the gradient"),
        },
        traits=(Trait.NEEDS_MATRICES,),
        state_bytes=copies(3),
    ),
    _entry(
        "lion",
        "Lion",
        summary="Lion with full-precision state",
        options=lr(2e-4) | betas(0.9, 0.99) | weight_decay(0.1),
        state_bytes=copies(1),
    ),
    OptimizerTechnique(
        name="prodigy-schedulefree",
        summary="Prodigy with schedule-free averaging, which needs neither an lr nor a schedule",
        factory="optlab.optim.zoo.prodigy_plus:ProdigyScheduleFree",
        options=lr(1.0)
        | {"betas": replace(betas(0.9, 0.99)["betas"], above=0)}
        | {"eps": replace(eps()["eps"], above=0)}
        | weight_decay(0.01)
        | _D
        | {"factored": Option("bool", True, "a second moment by rows and columns")}
        | _SEED,
        shared_options=(*_D, "betas", "seed"),
        traits=(*LEARNING_RATE_FREE, Trait.SCHEDULE_FREE, Trait.NEEDS_MATRICES),
        needs=(package("prodigy-plus-schedule-free", _INSTALL),),
        aliases=("prodigy-plus-schedule-free",),
        recipe=seeded_optimizer,
        state_bytes=_prodigy_bytes,
    ),
)
