"""The answer that a search stored, as a recommendation."""

from __future__ import annotations

import math
import shlex
from typing import TYPE_CHECKING

from optlab.analysis.entry import Entry
from optlab.analysis.fitting import needed_bytes
from optlab.analysis.next_run import as_argument
from optlab.analysis.standings import Standing
from optlab.analysis.units import as_bytes, as_loss, as_seconds, counted, digits, read_bytes
from optlab.catalog.param_groups import flat_options
from optlab.schema.search import FINAL_SUITE, Interval, SearchRecord

if TYPE_CHECKING:
    from optlab.analysis.recommend import Recommendation


def adopt(advice: Recommendation, search: SearchRecord) -> Recommendation:
    """The search's own calls stand, since they allow for its looks and for each trial's time."""
    group = advice.group
    advice.search, advice.memory_bytes = search, search.memory_bytes
    advice.winner = next((entry for entry in group.entries if entry.id == search.winner), None)
    reasons = {each.cell.id: each.why for each in search.dropped}
    for entry in group.entries:
        if entry.id in search.open:
            why = "could still be better, on the seeds that there was time for"
            advice.standings[entry] = Standing(why, close=True, remedy="seeds")
        elif entry.id in search.as_good:
            advice.standings[entry] = Standing("is as good, or too close to tell", close=True)
        elif entry is not advice.winner:
            advice.standings[entry] = Standing(reasons.get(entry.id, "ends at a higher loss"))
    advice.decided = advice.winner is not None and not search.open
    advice.notes = list(search.notes)
    if advice.winner is None:
        advice.verdict = no_winner(search)
        return advice
    if search.cut_short:
        advice.next = _more_time(advice.winner, search)
    elif search.open:
        advice.next = _more_seeds(advice.winner)
    sentences = _sentences(advice.winner, group.baseline, search)
    advice.verdict = " ".join(filter(None, ["Not decided." * bool(search.open), *sentences]))
    return advice


def no_winner(search: SearchRecord) -> str:
    within = f" within {as_bytes(search.memory_bytes)}" if search.memory_bytes else ""
    return f"No candidate trains{within}."


def _sentences(winner: Entry, baseline: Entry, search: SearchRecord) -> list[str | None]:
    assert winner.cell
    setup = f"{winner.label}, with {_tuned(winner)}" if _tuned(winner) else winner.label
    seeds = counted(len(winner.samples), "seed")
    equal = "time" if search.equal_time else "steps"
    if winner is baseline:
        unsure = search.open or search.cut_short
        found = "No other candidate was shown to beat it" if unsure else "Nothing beats it"
        opening = [
            f"{'So far, keep' if search.open else 'Keep'} the baseline: {setup}.",
            f"{found} at equal {equal}.",
        ]
    else:
        opening = [f"{'So far, use' if search.open else 'Use'} {setup}."]
    if search.speedup and baseline.row.get("val_loss") is not None:
        ratio = search.speedup.value
        how = (
            f"{digits(ratio)} times as fast as"
            if ratio >= 1
            else f"at {ratio:.2g} times the speed of"
        )
        opening.append(
            f"It reaches the tuned baseline's loss, {as_loss(baseline.row['val_loss'])}, {how} "
            f"{baseline.label} does{_interval(search.speedup)}, with a schedule of "
            f"{counted(search.steps_to_target or 0, 'step')}."
        )
    elif search.loss_gap:
        opening.append("Its speed-up was not measured.")
    elif winner is not baseline:
        opening.append(f"The baseline, {baseline.label}, failed, so no gain over it is shown.")
    if gap := search.loss_gap:
        opening.append(
            f"At equal {equal} it ends {digits(-gap.value)} lower, on {seeds} that chose nothing."
        )
    memory, parameters = needed_bytes(winner.row), winner.row["parameters"]
    size = f"a model of {parameters:,} parameters and " if parameters else ""
    run = f"{counted(baseline.row['steps'], 'step')}" if baseline.row else "the suite's budget"
    run += (
        f" ({as_seconds(baseline.row['train_seconds'])})"
        if baseline.row.get("train_seconds")
        else ""
    )
    return [
        *opening,
        f"It needs {as_bytes(memory)}." if memory else None,
        f"This holds for {size}a baseline run of {run}; rankings shift with size and budget.",
    ]


def _tuned(entry: Entry) -> str:
    assert entry.cell
    options = flat_options(entry.cell.choices["optimizer"].options)
    words = {
        "lr": "lr {:g}",
        "weight_decay": "weight decay {:g}",
        "embeddings.lr_scale": "{:g} times the lr for embeddings",
    }
    said = [
        text.format(options[key])
        for key, text in words.items()
        if isinstance(options.get(key), int | float)
    ]
    return " and ".join(filter(None, [", ".join(said[:-1]), *said[-1:]]))


def _interval(estimate: Interval) -> str:
    if estimate.low is None or estimate.high is None:
        return ""
    return f" (95% interval {digits(estimate.low)} to {digits(estimate.high)})"


def _more_time(winner: Entry, search: SearchRecord) -> str | None:
    if winner.run_path is None or winner.cell is None:
        return None
    words = [as_argument(winner.run_path), "--out", as_argument(winner.source)]
    words += ["--time", f"{math.ceil(2 * search.seconds_given / 60)}m"]
    if limit := search.memory_bytes:
        short = as_bytes(limit).replace(" ", "")
        words += ["--memory", short if read_bytes(short, "--memory") == limit else f"{limit}B"]
    words += ["--objective", "loss"] * (not search.equal_time)
    return shlex.join(["optlab", "search", *words, "--device", winner.cell.device])


def _more_seeds(winner: Entry) -> str:
    """The search has had all its looks, so an ordinary run takes the finalists further."""
    seeds = ",".join(map(str, range(100, 100 + 3 * len(winner.samples))))
    suite, out = (
        as_argument(f"{winner.source}/{FINAL_SUITE}"),
        as_argument(f"{winner.source}-final"),
    )
    return shlex.join(["optlab", "run", suite, f"seeds=[{seeds}]", "--out", out])
