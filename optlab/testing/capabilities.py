"""What an optimizer declares to the conformance suite."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch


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

    def __post_init__(self) -> None:
        if self.steps < 1:
            raise ValueError(f"steps must be at least 1, not {self.steps}")
        if not self.dtype.is_floating_point:
            raise ValueError(f"dtype must be a floating-point type, not {self.dtype}")
