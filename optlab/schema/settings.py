"""The settings of a suite that are not techniques."""

import math
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, model_validator

from optlab.catalog import SETTING_AXES
from optlab.catalog.option import as_switch, read_bool, read_float, read_int

MAX_TUNING_TRIALS = 10_000
FEWEST_EVAL_SAMPLES = 16
"""The floor of `eval_samples: auto`."""
FORWARD_SHARE = 1 / 3
"""The work of evaluating a sample, over that of training on it."""


class Record(BaseModel):
    """A frozen record, in which an unknown key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)


def _when_off(meaning: Any) -> BeforeValidator:
    def read(value: Any) -> Any:
        return meaning if as_switch(value) is False or value in ("none", "None") else value

    return BeforeValidator(read)


Whole = Annotated[int, BeforeValidator(read_int), Field(ge=0)]
Count = Annotated[int, BeforeValidator(read_int), Field(ge=1)]
Amount = Annotated[float, BeforeValidator(read_float), Field(ge=0)]
Positive = Annotated[Amount, Field(gt=0)]
Share = Annotated[float, BeforeValidator(read_float), Field(ge=0, le=1)]
Flag = Annotated[bool, BeforeValidator(read_bool)]
Lower = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


def _auto_or_count(value: Any) -> Any:
    """Not a union, whose errors would name each of its members."""
    if value is None:
        return None
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    with suppress(ValueError):
        if (count := read_int(value)) >= 1:
            return count
    raise ValueError(f"must be auto, or a whole number of at least 1, not {value!r}")


class Schedule(Record):
    name: Annotated[Literal["constant", "linear", "cosine", "wsd"], Lower] = "cosine"
    warmup: Annotated[Amount, _when_off(0)] = 0.05
    """Updates of linear warm-up; below 1, a share of the steps. `constant` has none unless set."""
    min_ratio: Share = 0.0
    """The last lr as a share of the peak."""
    decay: Share = 0.2
    """For wsd, the share of the steps over which the lr falls."""
    from_zero: Flag = False
    """Give the first update of the warm-up an lr of zero, as Hugging Face's Trainer does."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        value = {"name": value} if isinstance(value, str) else value
        if isinstance(value, dict) and str(value.get("name")).strip().lower() == "constant":
            return {"warmup": 0} | value
        return value

    def warmup_steps(self, steps: int) -> int:
        return round(self.warmup * steps if self.warmup < 1 else self.warmup)


NOT_DECIDING = (
    "timeout",
    "save_every",
    "save_on_interrupt",
    "save_on_oom",
    "keep_checkpoint",
    "init_from",
)
"""The keys of `train` that change no result."""
BUDGETS = ("steps", "samples", "epochs", "seconds")
"""The keys of `train` that say how long to train. A suite sets one at most."""
_RESOLVED_TO_STEPS = (*BUDGETS[1:], "count_compile")


class Train(Record):
    steps: Count = 200
    """Optimizer updates. One that fp16 overflow skips still counts.

    Under another budget, each cell is given its number of steps before it runs.
    """
    samples: Count | None = None
    """A budget of training samples, over all micro-batches and ranks."""
    epochs: Positive | None = None
    """A budget of passes over the training data."""
    seconds: Positive | None = None
    """A budget of training time, which leaves out start-up and evaluation."""
    count_compile: Flag = False
    """Whether compile time is taken from `seconds`."""
    batch_size: Count = 16
    """Samples per micro-batch and rank."""
    accumulation: Count = 1
    """Micro-batches per update."""
    clip: Annotated[Amount, _when_off(0), BeforeValidator(lambda x: 0 if x is None else x)] = 0.0
    """The largest global gradient norm; 0 switches clipping off."""
    schedule: Schedule = Schedule()
    eval_every: Annotated[Whole | None, _when_off(0)] = None
    """Steps between evaluations; a fifth of the run unless set, and 0 for the end alone."""
    eval_samples: Annotated[Literal["auto"] | int | None, PlainValidator(_auto_or_count)] = None
    """The most validation samples to use, evenly spaced. Planning turns `auto` into a number."""
    eval_batch_size: Count | None = None
    """`batch_size` unless set."""
    untimed_steps: Annotated[Count, Field(ge=2)] = 5
    """The first steps, which warm up and measure memory, and are left out of the speed."""
    workers: Whole = 0
    """Data loader processes."""
    threads: Count | None = None
    """torch's CPU threads; its own choice unless set."""
    timeout: Annotated[Positive | None, _when_off(None)] = None
    """Seconds that one trial may take."""
    save_every: Annotated[Whole, _when_off(0)] = 0
    """Steps between checkpoints, which a later run resumes from; 0 for none."""
    save_on_interrupt: Flag = True
    """Save a checkpoint on Ctrl-C, SIGTERM or `timeout`."""
    save_on_oom: Flag = True
    """Save a checkpoint on running out of memory, unless an update was under way."""
    keep_checkpoint: Flag = False
    """Keep a checkpoint of the finished trial."""
    init_from: str | None = None
    """A weights file or a checkpoint, whose weights alone the trial starts from."""
    init_strict: Flag = True
    """Refuse an `init_from` whose tensors are not exactly the model's."""
    init_digest: str | None = None
    """The hash of `init_from`, which replaces its path in ids. Loading a suite sets it."""

    @property
    def budget(self) -> str:
        """The key that says how long to train."""
        return next((key for key in BUDGETS[1:] if getattr(self, key)), "steps")

    @property
    def eval_limit(self) -> int | None:
        """`eval_samples` as a number, also in a cell whose steps are not known yet."""
        return FEWEST_EVAL_SAMPLES if self.eval_samples == "auto" else self.eval_samples

    def eval_interval(self, steps: int) -> int:
        return math.ceil(steps / 5) if self.eval_every is None else self.eval_every or steps

    def evaluations(self, steps: int) -> int:
        """In a run of so many steps, with those at its start and its end."""
        return 1 + math.ceil(steps / self.eval_interval(steps))

    def axis_values(self) -> dict[str, Any]:
        """The settings that can be axes, as rows give them."""
        return {key: getattr(self, key) for key in SETTING_AXES} | {"schedule": self.schedule.name}

    def identity(self) -> dict[str, Any]:
        """The settings that decide a result. Without defaults, so that new keys change no id."""
        return self.model_dump(exclude={*NOT_DECIDING, *_RESOLVED_TO_STEPS}, exclude_defaults=True)

    def as_asked(self) -> dict[str, Any]:
        """`identity` with the suite's budget in place of the steps that follow from it."""
        left_out = {*NOT_DECIDING, *(["steps"] if self.budget != "steps" else [])}
        return self.model_dump(exclude=left_out, exclude_defaults=True)


class Tune(Record):
    trials: Annotated[Count, Field(le=MAX_TUNING_TRIALS)] = 6
    """Trials for each optimizer. Unless set, it grows with `options`."""
    options: dict[str, Any] = Field(default_factory=dict)
    """What is tuned beside lr: each option's values, or None to search around its own."""
    seed: Annotated[Whole, Field(lt=2**63)] | None = None
    """Never one of the suite's, on which the chosen values are judged."""

    @model_validator(mode="before")
    @classmethod
    def _from_names(cls, value: Any) -> Any:
        if not isinstance(value, dict) or "options" not in value:
            return value
        given = value["options"] or []
        names = [given] if isinstance(given, str) else given
        if isinstance(names, list) and all(isinstance(name, str) for name in names):
            return value | {"options": dict.fromkeys(names)}
        if not isinstance(given, dict):
            raise ValueError("options must list names, or map each name to a list of values")
        return value


def read_effect(value: Any) -> float | str:
    """A difference, such as 0.01, or a share of the figure compared with, such as "0.5%"."""
    relative = isinstance(value, str) and value.strip().endswith("%")
    size = read_float(value.strip()[:-1] if relative else value)
    if size < 0:
        raise ValueError(f"must be at least 0, not {value}")
    return f"{size:g}%" if relative else size


Effect = Annotated[float | str, BeforeValidator(read_effect)]


def effect_size(effect: Effect, reference: float) -> float:
    return float(effect[:-1]) / 100 * abs(reference) if isinstance(effect, str) else effect


class MinEffect(Record):
    """Gaps below these do not matter, however steady they are."""

    loss: Effect = "0.5%"
    metric: Effect = "0.5%"
    """For a workload's metric, when `recommend` ranks by one."""
    speed: Annotated[Share, BeforeValidator(lambda x: effect_size(read_effect(x), 1))] = 0.02

    def for_loss(self, reference: float) -> float:
        return effect_size(self.loss, reference)

    def for_metric(self, reference: float) -> float:
        return effect_size(self.metric, reference)

    @property
    def log_speed(self) -> float:
        return math.log1p(self.speed)
