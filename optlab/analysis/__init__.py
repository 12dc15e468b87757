"""From result files to rows, intervals and verdicts. No torch."""

import math
import warnings
from collections import Counter
from collections.abc import Iterable
from os import PathLike
from os.path import expanduser
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

    from optlab.analysis.comparison import Comparison

Place = str | PathLike[str]
_CURVE_KEYS = ["label", "seed", "curve", "step", "seconds", "value"]


def load(directory: Place | Iterable[Place], trials: bool = False) -> "pd.DataFrame":
    """The rows of `optlab report --format json`: one per cell, or with `trials` one per trial.

    `directory` is a results folder, a pytest-benchmark JSON file, or several of them.
    """
    import pandas as pd

    comparison = _read(directory, whole_curves=trials)
    rows = comparison.trial_rows if trials else comparison.rows
    return pd.DataFrame(rows, columns=comparison.keys(trials))


def curves(directory: Place | Iterable[Place]) -> "pd.DataFrame":
    """Every recorded point of every trial: label, seed, curve, step, seconds and value.

    `curve` is `train_loss`, `val_loss`, `lr`, `grad_norm`, `val_<metric>` or a technique's own.
    `seconds` is the report's time to that step: compile time, and steps at the trial's steady
    speed. Failed trials have the points that they reached. A label that several tables have gets
    its table's title in front.
    """
    import pandas as pd

    from optlab.analysis.target import seconds_at

    comparison = _read(directory, whole_curves=True)
    uses = Counter(entry.label for entry in comparison.entries)
    frames = []
    for group in comparison.groups:
        for entry, sample in ((e, sample) for e in group.entries for sample in e.samples):
            label = entry.label if uses[entry.label] == 1 else f"{group.title}: {entry.label}"
            pace = sample.step_seconds or math.nan
            for name, (steps, values) in sample.curves.items():
                seconds = seconds_at(entry, 0, pace) + steps * pace
                columns = (label, sample.seed, name, steps, seconds, values)
                frames.append(pd.DataFrame(dict(zip(_CURVE_KEYS, columns, strict=True))))
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=_CURVE_KEYS)


def _read(directory: Place | Iterable[Place], whole_curves: bool) -> "Comparison":
    from optlab.analysis.comparison import read_comparison

    places = [directory] if isinstance(directory, str | PathLike) else directory
    paths = [Path(expanduser(place)) for place in places]
    return read_comparison(paths, warnings.warn, whole_curves=whole_curves)
