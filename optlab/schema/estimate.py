"""What a trace on fake tensors says of one cell's memory."""

from typing import Literal

from optlab.schema.settings import Record

LARGEST_BATCH = 2**16
"""The search for the largest batch that fits ends here."""


class Estimate(Record):
    """Bytes on one device. A key that a run's row also has means the same there."""

    parameters: int | None = None
    trainable_parameters: int | None = None
    weight_bytes: int | None = None
    grad_bytes: int | None = None
    state_bytes: int | None = None
    memory_reason: str | None = None
    """Why there is no estimate."""
    activation_bytes: int | None = None
    """What a forward pass leaves for the backward pass."""
    peak_bytes: int | None = None
    """Of the tensors in a training step."""
    build_peak_bytes: int | None = None
    eval_peak_bytes: int | None = None
    peak_phase: Literal["build", "forward", "backward", "update", "evaluation"] | None = None
    """Where the highest of those three peaks falls. The next five keys add up to it."""
    peak_weight_bytes: int | None = None
    peak_grad_bytes: int | None = None
    peak_state_bytes: int | None = None
    peak_activation_bytes: int | None = None
    peak_temporary_bytes: int | None = None
    paged_bytes: int | None = None
    """State that can page out to the host. It counts in the peaks, and not in `needed_bytes`."""
    needed_bytes: int | None = None
    """What the device must have: on CUDA, with the allocator's slack and the context."""
    fits: bool | None = None
    max_batch_size: int | None = None
    """0 if not even one sample fits."""
    basis: Literal["traced", "upper bound", "extrapolated"] | None = None
    notes: list[str] = []  # noqa: RUF012
