"""The stored formats: a trial's result, and the record of a run."""

import math
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AwareDatetime, BaseModel, ConfigDict, Field

from optlab.catalog.host import Host
from optlab.schema.search import SearchRecord
from optlab.schema.settings import MinEffect
from optlab.schema.trial import Cell, Trial

FORMAT = 2

Status = Literal[
    "ok", "diverged", "oom", "timeout", "crashed", "inactive", "invalid", "unavailable"
]
# JSON has no NaN or infinity, so such values are stored as null.
Figure = Annotated[
    float | None, AfterValidator(lambda x: x if x is not None and math.isfinite(x) else None)
]


def _measurable(value: float | None) -> float | None:
    if value and not 1e-100 < abs(value) < 1e100:
        raise ValueError(f"no trial measures {value:g}")
    return value


# Times, counts and fp32 losses lie far inside these bounds, past which the statistics overflow.
Measured = Annotated[Figure, AfterValidator(_measurable)]
Natural = Annotated[int, Field(ge=0, lt=2**63)]


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)


class Evidence(Stored):
    """A check that a technique took effect. If one fails, the trial is `inactive`."""

    technique: str
    claim: str
    observed: str
    holds: bool


class Timing(Stored):
    step_seconds: Measured = None
    """Timed seconds over timed steps: no warm-up, no evaluation, periodic costs included."""
    samples_per_step: Natural
    """Over all micro-batches and ranks."""
    tokens_per_step: Measured = None
    blocks: list[tuple[int, float]] = Field(default_factory=list)
    """The raw timings: steps and seconds between synchronisations."""
    untimed_steps: int = 0
    untimed_seconds: float = 0.0
    shares: dict[str, float] = Field(default_factory=dict)
    """Each phase's fraction of the step time: data, forward, backward and optimizer."""
    enqueue_seconds: Measured = None
    """The host's time to issue one step to an idle accelerator."""
    host_data_seconds: Measured = None
    """The part of that in which it fetched and sent batches."""
    host_bound_share: Measured = None
    """The share of the step time in which the accelerator waits for the host."""
    flops_per_step: Measured = None
    """Of the model's forward and backward passes, on one device."""
    matmul_flops_per_second: Measured = None
    """The device's best rate on a large product in the cell's dtype."""


class Memory(Stored):
    """Tensor bytes on one device; with several ranks, the largest."""

    parameters: int | None = None
    trainable_parameters: int | None = None
    weight_bytes: int | None = None
    grad_bytes: int | None = None
    state_bytes: int | None = None
    state_bytes_by_dtype: dict[str, int] = Field(default_factory=dict)
    activation_bytes: int | None = None
    """What a micro-batch's forward pass leaves allocated."""
    peak_bytes: int | None = None
    reserved_bytes: int | None = None
    """The most that an accelerator's caching allocator held for training."""
    eval_peak_bytes: int | None = None
    eval_reserved_bytes: int | None = None
    build_peak_bytes: int | None = None
    build_reserved_bytes: int | None = None
    context_bytes: int | None = None
    """Device memory outside that allocator: the CUDA context, and libraries' own."""
    rss_bytes: int | None = None
    """The process's resident size at the end; a side figure."""


class Series(Stored):
    steps: list[Natural]
    """Counted from 1; an evaluation at step 0 is of the untrained model."""
    values: list[Figure]


class Provenance(Stored):
    optlab: str
    git_commit: str | None = None
    """The commit of the repository that holds the suite, or the working folder."""
    git_dirty: bool | None = None
    source: str | None = None
    """A digest of the parts of optlab's code that can decide a result."""
    threads: int | None = None
    """torch's thread count before the suite or the workload set one."""


class Result(Stored):
    format: int = FORMAT
    trial: Trial
    status: Status
    reason: str | None = None
    stopped_from_outside: bool = False
    """Killed externally and not by its own fault, so the next run repeats it."""
    finished_at: AwareDatetime = Field(default_factory=lambda: datetime.now(UTC))
    wall_seconds: float | None = None
    host: Host | None = None
    provenance: Provenance | None = None
    inputs: dict[str, str] = Field(default_factory=dict)
    """Digests of the files that the user's own code read or imported, by path from its folder."""
    lr: Figure = None
    val_loss: Measured = None
    metrics: dict[str, Figure] = Field(default_factory=dict)
    """Beside the final validation loss: accuracy, perplexity or the workload's own."""
    emulated: bool = False
    """The hardware emulates the precision, so its speed is not ranked."""
    timing: Timing | None = None
    memory: Memory | None = None
    losses: list[Figure] = Field(default_factory=list)
    """The training loss of every step."""
    curves: dict[str, Series] = Field(default_factory=dict)
    """val_loss, val_<metric>, lr, grad_norm, and those of techniques: d, d_lr, loss_scale."""
    figures: dict[str, Figure] = Field(default_factory=dict)
    """Numbers that only some techniques or measures have. Each becomes a key of the row."""
    evidence: list[Evidence] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)
    """Caveats for the reader of the report."""
    details: dict[str, Any] = Field(default_factory=dict)
    """Other JSON that a technique wants kept, such as a generated config."""
    log: str = ""
    """The tail of the trial's output."""


def compile_seconds(figures: Mapping[str, Any]) -> float:
    """The cold time; or the warm one, which is all that a cell with `cold: false` has."""
    return figures.get("compile_cold_seconds") or figures.get("compile_warm_seconds") or 0.0


class Tuning(Stored):
    """One search, and the cells that run at the options it found."""

    group: str
    optimizer: str
    """Its label."""
    cells: list[str]
    """Their ids, with the tuned options in place."""
    points: list[tuple[dict[str, Any], Figure]]
    """The options tried and the final loss of each, in order. A failed trial has none."""
    best: dict[str, Any]
    at_edge: bool
    """Nothing was tried beyond the best value of some option."""
    seed: int | None = None
    tuned_on: str | None = None
    """The label of the cell that ran the trials."""


class RunRecord(Stored):
    """The request of one run. It gives the report its order, labels and baselines."""

    format: int = FORMAT
    name: str
    started_at: AwareDatetime = Field(default_factory=lambda: datetime.now(UTC))
    suite: dict[str, Any]
    """The resolved suite, which can be run as it is."""
    seeds: list[int]
    min_effect: MinEffect = MinEffect()
    replaced_min_effect: float | None = None
    """The `min_effect.loss` that a file of format 1 holds, if it was read as the default."""
    cells: list[Cell]
    """In the suite's order. The first of each group is its baseline."""
    tunings: list[Tuning] = Field(default_factory=list)
    search: SearchRecord | None = None
    """The answer, if the run is a search. Its cells are then the finalists."""


def from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Format 1 wrote out its default `min_effect.loss` of 0.01, which suits only losses near 2.

    That value is read as today's default. A user may have typed it, so a report says where the
    reading changes a call. Otherwise format 2 only adds keys with defaults.
    """

    def upgraded(holder: Any) -> Any:
        effect = holder.get("min_effect") if isinstance(holder, dict) else None
        if isinstance(effect, dict) and effect.get("loss") == 0.01:
            return holder | {"min_effect": effect | {"loss": MinEffect().loss}}
        return holder

    if upgraded(stored) is not stored:
        stored = upgraded(stored) | {"replaced_min_effect": 0.01}
    return stored | ({"suite": upgraded(stored["suite"])} if "suite" in stored else {})
