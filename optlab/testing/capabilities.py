"""What an optimizer declares to the conformance suite."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch

_LIKE_ADAMW = (
    "distributed_checkpoint",
    "compiled_step",
    "grad_scaler",
    "zero_gradients",
    "huge_gradient",
    "replaced_data",
    "cast_or_moved",
    "freezing",
    "replaced_parameters",
)


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What an optimizer claims. Switch a claim off, and the suite leaves out its check.

    Attributes:
        dtype: Of the parameters under test.
        device: Of the parameters under test.
        steps: The most steps that the optimizer may need to lower a quadratic loss by 5%.
        vectors: It takes one-dimensional parameters as well as matrices.
        parameter_groups: Each group has its own lr, and keeps keys of its own.
        add_param_group: A group that is added after some steps trains.
        scheduler: It follows a torch scheduler.
        closure: `step(closure)` computes the gradients and returns the loss.
        missing_gradients: A parameter without a gradient stays as it is.
        no_gradients: A step without any gradient changes nothing, and does no harm.
        empty_tensors: It takes parameters without elements.
        non_contiguous: Transposed and strided parameters train like contiguous ones.
        resume: Saved, and loaded with `weights_only=True`, it goes on bit for bit.
        bytes_per_parameter: State for a 256 x 256 matrix, master copies included, to within 0.1.
        invalid_options: Bad values by option name. The factory is called with each as a keyword,
            and must raise a ValueError that names the option.

    In the situations below it may also refuse: raise an error that names its class, before any
    weight changes. These are off unless you claim them; `like_adamw` claims the first nine.

    Attributes:
        distributed_checkpoint: It resumes bit for bit through `torch.distributed.checkpoint`.
        compiled_step: `step()` works inside `torch.compile`. The check clears torch's caches.
        grad_scaler: It follows a `torch.amp.GradScaler`, and skips an overflow.
        zero_gradients: It trains as usual after a first gradient of zeros.
        huge_gradient: One finite gradient whose square overflows leaves the weights finite.
        replaced_data: It goes on from weights that were written or assigned to `.data`.
        cast_or_moved: The model may be cast, or moved to the CPU, before the first step.
        freezing: Parameters may be frozen and unfrozen at any time.
        replaced_parameters: A parameter that is put into `group["params"]` trains.
        rare_gradients: How far a weight moves does not depend on its neighbours' gradients.
        stale_state: It follows or refuses a resized parameter, and one cast or moved after steps.
        freed_storage: It refuses tensors whose storage was freed. Otherwise the process may crash.
    """

    dtype: torch.dtype = torch.float32
    device: torch.device | str = "cpu"
    steps: int = 200
    vectors: bool = True
    parameter_groups: bool = True
    add_param_group: bool = True
    scheduler: bool = True
    closure: bool = True
    missing_gradients: bool = True
    no_gradients: bool = True
    empty_tensors: bool = True
    non_contiguous: bool = True
    resume: bool = True
    bytes_per_parameter: float | None = None
    invalid_options: Mapping[str, Any] = field(default_factory=dict)
    distributed_checkpoint: bool = False
    compiled_step: bool = False
    grad_scaler: bool = False
    zero_gradients: bool = False
    huge_gradient: bool = False
    replaced_data: bool = False
    cast_or_moved: bool = False
    freezing: bool = False
    replaced_parameters: bool = False
    rare_gradients: bool = False
    stale_state: bool = False
    freed_storage: bool = False

    @classmethod
    def like_adamw(cls, **claims: Any) -> Self:
        """These claims, and every situation in which torch's AdamW works."""
        situations: dict[str, Any] = dict.fromkeys(_LIKE_ADAMW, True)
        return cls(**situations | claims)

    def __post_init__(self) -> None:
        if self.steps < 1:
            raise ValueError(f"steps must be at least 1, not {self.steps}")
        if not self.dtype.is_floating_point:
            raise ValueError(f"dtype must be a floating-point type, not {self.dtype}")
