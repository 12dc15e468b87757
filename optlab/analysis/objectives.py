"""What `recommend` can rank by: how each objective orders cells, and words its result."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from optlab.analysis.entry import Entry, Row
from optlab.analysis.group import Group
from optlab.analysis.intervals import BySeed
from optlab.analysis.rows import figure_key
from optlab.analysis.target import Target, log_seconds_by_seed, owed_to_time
from optlab.analysis.units import as_bytes, as_gap, as_loss, as_ratio, as_seconds, counted
from optlab.errors import InputError, suggest
from optlab.schema.settings import MinEffect

OBJECTIVES = ("time", "loss", "throughput", "memory")
SAME_MEMORY = 0.01
_HIGHER = """
    accuracy acc auc auroc auprc ap bleu dice em exact f1 iou map mcc miou mrr ndcg pearson
    precision psnr r2 recall reward rouge rougel spearman ssim"""
_LOWER = """
    bpb bpc brier bytes cer ece err error fid latency loss mae mape mse nll perplexity ppl rmse
    seconds wer"""


@dataclass(frozen=True)
class Metric:
    """A workload's metric, or a technique's figure, as an objective."""

    name: str
    higher_is_better: bool

    @property
    def sign(self) -> int:
        """Multiplied by it, lower values are better."""
        return -1 if self.higher_is_better else 1


@dataclass(frozen=True, kw_only=True)
class Ranking:
    """How one objective orders cells. Lower scores are better."""

    score: Callable[[Row], float]
    min_effect: Callable[[Row], float]
    """The smallest lead in score that matters, given the winner's row."""
    won: Callable[[Row], str]
    behind: Callable[[Row, Row], str]
    by_seed: Callable[[Entry], BySeed] | None = None
    """Each seed's score. None where the seeds do not scatter."""
    timed: bool = False
    """Scores are log times, so they share the machine's noise."""
    bias: Callable[[Entry, Entry], float] | None = None
    """How much of the first cell's lead over the second may come from unequal time."""


def metrics_of(group: Group) -> list[str]:
    return list(dict.fromkeys(k for e in group.ok for s in e.samples for k in s.extras))


def metric_name(objective: str) -> str:
    return re.sub("^(max|min):", "", objective)


def read_metric(objective: str, group: Group) -> Metric:
    """`accuracy`; or with its direction, `max:accuracy` or `min:error`."""
    typed = metric_name(objective)
    known = {key: name for name in metrics_of(group) for key in (figure_key(name), name)}
    name = known.get(typed) or known.get(typed.removeprefix("val_"))
    if name is None:
        hint = suggest(typed, [*OBJECTIVES, *metrics_of(group)])
        raise InputError(f"--objective: no cell has a metric '{typed}'. {hint}")
    if typed != objective:
        return Metric(name, objective.startswith("max:"))
    words = set(re.findall(r"[a-z]+\d*", name.lower()) + re.findall("[a-z]+", name.lower()))
    named = {up for up, names in ((True, _HIGHER), (False, _LOWER)) if words & {*names.split()}}
    if len(named) != 1 or words & {"neg", "negative", "minus", "inverse"}:
        named = _directions_in_training(name, group)
    if len(named) != 1:
        raise InputError(
            f"--objective: neither its name nor its curves show whether a higher '{name}' is "
            f"better. Write max:{name} or min:{name}."
        )
    return Metric(name, named.pop())


def _directions_in_training(name: str, group: Group) -> set[bool]:
    """Whether the metric rose, for each cell whose loss fell."""
    bands = [(entry.band("val_loss"), entry.band(f"val_{name}")) for entry in group.ok]
    return {
        bool(metric.mean[-1] > metric.mean[0])
        for loss, metric in bands
        if loss and metric and loss.mean[-1] < loss.mean[0] and metric.mean[-1] != metric.mean[0]
    }


def past_best(entry: Entry, metric: Metric | None, min_effect: MinEffect) -> tuple[int, str] | None:
    """The best step, and a sentence, for a cell that ends over `min_effect` worse than that."""
    name, sign = (metric.name, metric.sign) if metric else ("loss", 1)
    band = entry.band(f"val_{name}")
    if band is None or not np.isfinite(band.mean[-1:]).any():
        return None
    index = int(np.nanargmin(sign * band.mean))
    best, last, step = float(band.mean[index]), float(band.mean[-1]), int(band.steps[index])
    if abs(last - best) <= (min_effect.for_metric if metric else min_effect.for_loss)(best):
        return None
    start, end = (f"{value:.4g}" if metric else as_loss(value) for value in (best, last))
    advice = f"stop at step {step:,}" if step else "training does it harm"
    return step, (
        f"It is past its best by the end: its {name} goes from {start} at step {step:,} to {end}, "
        f"so {advice}."
    )


def _log(value: float) -> float:
    return math.log(max(value, 1e-12))


def by_time(group: Group, target: Target) -> Ranking:
    def won(row: Row) -> str:
        text = (
            f"reaches a loss of {as_loss(row['target_loss'])} soonest: "
            f"{as_seconds(row['seconds_to_target'])}, at step {row['steps_to_target']:,}"
        )
        ratio = None if row["cell"] == group.baseline.id else row["time_to_target_ratio"]
        return f"{text}, {as_ratio(ratio)} the baseline's time" if ratio else text

    def behind(row: Row, best: Row) -> str:
        seconds, least = row["seconds_to_target"], best["seconds_to_target"]
        return f"takes {as_seconds(seconds)} to reach the target, against {as_seconds(least)}"

    return Ranking(
        score=lambda row: _log(row["seconds_to_target"]),
        by_seed=lambda entry: log_seconds_by_seed(entry, target),
        min_effect=lambda best: group.min_effect.log_speed,
        timed=True,
        won=won,
        behind=behind,
    )


def by_steps() -> Ranking:
    return Ranking(
        score=lambda row: row["steps_to_target"],
        min_effect=lambda best: 0,
        won=lambda row: (
            f"reaches a loss of {as_loss(row['target_loss'])} first, "
            f"at step {row['steps_to_target']:,}"
        ),
        behind=lambda row, best: (
            f"takes {row['steps_to_target']:,} steps, against {best['steps_to_target']:,}"
        ),
    )


def by_loss(group: Group) -> Ranking:
    def behind(row: Row, best: Row) -> str:
        gap = as_gap(row["val_loss"] - best["val_loss"], best["val_loss"])
        return f"ends at {as_loss(row['val_loss'])} ({gap})"

    return Ranking(
        score=lambda row: row["val_loss"],
        by_seed=lambda entry: entry.losses,
        bias=lambda ahead, behind: owed_to_time(ahead, behind, group.noise.level),
        min_effect=lambda best: group.min_effect.for_loss(best["val_loss"]),
        won=lambda row: f"ends at the lowest loss{_after(group, row)}: {as_loss(row['val_loss'])}",
        behind=behind,
    )


def by_metric(group: Group, metric: Metric) -> Ranking:
    key, best_word = figure_key(metric.name), "highest" if metric.higher_is_better else "lowest"

    def by_seed(entry: Entry) -> BySeed:
        values = {sample.seed: sample.extras.get(metric.name) for sample in entry.samples}
        return {seed: metric.sign * value for seed, value in values.items() if value is not None}

    return Ranking(
        score=lambda row: metric.sign * row[key],
        by_seed=by_seed,
        min_effect=lambda best: group.min_effect.for_metric(best[key]),
        won=lambda row: f"has the {best_word} {metric.name}{_after(group, row)}: {row[key]:.4g}",
        behind=lambda row, best: f"{metric.name} {row[key]:.4g}, against {best[key]:.4g}",
    )


def _after(group: Group, row: Row) -> str:
    if group.equal_seconds:
        return f" in equal time ({as_seconds(group.equal_seconds)})"
    return f" after {counted(row['steps'], 'step')}" if row["steps"] else ""


def by_throughput(group: Group) -> Ranking:
    def seconds(row: Row) -> float:
        """Per sample, since cells may differ in batch size and in ranks."""
        return 1 / row["samples_per_second"] if row["samples_per_second"] else row["step_seconds"]

    def won(row: Row) -> str:
        sizes = {entry.samples[0].samples_per_step for entry in group.ok}
        rate = row["samples_per_second"] if len(sizes) > 1 else None
        per_sample = f"{rate:,.{0 if rate >= 100 else 2}f} samples a second, at " if rate else ""
        return f"is the fastest: {per_sample}{as_seconds(row['step_seconds'])} a step"

    return Ranking(
        score=lambda row: _log(seconds(row)),
        by_seed=lambda entry: entry.log_times,
        min_effect=lambda best: group.min_effect.log_speed,
        timed=True,
        won=won,
        behind=lambda row, best: f"takes {seconds(row) / seconds(best):.2f} times as long",
    )


def by_memory() -> Ranking:
    return Ranking(
        score=lambda row: _log(row["peak_bytes"]),
        min_effect=lambda best: math.log1p(SAME_MEMORY),
        won=lambda row: f"needs the least memory: {as_bytes(row['peak_bytes'])} at its peak",
        behind=lambda row, best: (
            f"needs {as_bytes(row['peak_bytes'])}, against {as_bytes(best['peak_bytes'])}"
        ),
    )
