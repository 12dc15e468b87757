"""The command that would decide a recommendation, from the run records in the results folder."""

import itertools
import math
import shlex
from collections.abc import Mapping
from pathlib import Path

from optlab.analysis.entry import Entry
from optlab.analysis.group import Group
from optlab.analysis.standings import FEWEST_SEEDS, Standing
from optlab.analysis.target import compile_seconds, seconds_at

_FINER = 5
"""How many evaluations replace each one, where they were too far apart."""


def next_command(
    group: Group, winner: Entry | None, standings: Mapping[Entry, Standing]
) -> str | None:
    """One `optlab run` for each recorded run that the answer depends on; None if one is lost.

    Each adds to the folder that it came from, so the same `recommend` then gives the answer.
    """
    undecided = {entry: standing for entry, standing in standings.items() if standing.remedy}
    remedies = {standing.remedy for standing in undecided.values()}
    cells = [*filter(None, [winner]), *undecided]
    if not all(entry.run for entry in cells):
        return None
    if group.baseline.run:
        cells.append(group.baseline)
    wanted, overrides = max(standing.seeds for standing in undecided.values()), []
    if winner and (short := [e for e, s in undecided.items() if s.remedy == "time"]):
        overrides = _more_time(group, winner, short)
        wanted = FEWEST_SEEDS if len(winner.samples) == 1 else 0
    elif "evaluations" in remedies:
        overrides = [f"train.eval_every={max(1, min(map(_eval_interval, cells)) // _FINER)}"]
    seeds = _seeds(cells, wanted)
    repeat = "repeat" in remedies and not overrides and not wanted

    commands = {}
    # In their first order, since the latest run gives a folder its baseline.
    for entry in sorted(cells, key=lambda entry: entry.run.started_at if entry.run else 0):
        if entry.run and entry.cell and (record := entry.run_path):
            more = [f"seeds=[{','.join(map(str, seeds))}]"] * (set(seeds) != set(entry.run.seeds))
            out = f"{Path(entry.source).resolve()}-again" if repeat else as_argument(entry.source)
            words = [as_argument(record), *overrides, *more, "--out", out]
            commands[record] = shlex.join(["optlab", "run", *words, "--device", entry.cell.device])
    return " && ".join(commands.values())


def _more_time(group: Group, winner: Entry, short: list[Entry]) -> list[str]:
    """Overrides that give every cell as long as the winner's whole run."""
    assert winner.cell
    seconds = seconds_at(winner, winner.row["steps"])
    if "steps" in winner.cell.varied and winner.run:  # which cannot be combined with seconds
        suite = winner.run.suite
        listed = (suite.get("matrix") or suite["vary"])["steps"]
        most = max((seconds - compile_seconds(e)) / e.row["step_seconds"] for e in short)
        return [f"matrix.steps=[{','.join(map(str, [*listed, int(_rounded_up(most))]))}]"]
    compiles = any(map(compile_seconds, group.ok))
    return [f"train.seconds={_rounded_up(seconds):g}", *["train.count_compile=true"] * compiles]


def _rounded_up(value: float) -> float:
    """To two significant digits."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return math.ceil(round(value / unit, 6)) * unit


def _eval_interval(entry: Entry) -> float:
    band = entry.band("val_loss") if entry.samples else None
    return int(band.steps[band.steps > 0][0]) if band and band.steps.any() else math.inf


def _seeds(cells: list[Entry], wanted: int) -> list[int]:
    """Every seed that any of the cells has or was asked for, and new ones up to `wanted`."""
    runs = [entry.run for entry in cells if entry.run]
    known = {seed for run in runs for seed in run.seeds}
    known |= {seed for entry in cells for seed in entry.seeds if seed is not None}
    tuned_on = {tuning.seed for run in runs for tuning in run.tunings}
    fresh = (seed for seed in itertools.count() if seed not in known and seed not in tuned_on)
    return sorted([*known, *itertools.islice(fresh, max(0, wanted - len(known)))])


def as_argument(path: Path | str) -> str:
    return f"./{path}" if str(path).startswith(("-", "~")) else str(path)
