"""From result files to rows, intervals and verdicts. No torch."""

import warnings
from collections.abc import Iterable
from os import PathLike
from os.path import expanduser
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

Place = str | PathLike[str]


def load(directory: Place | Iterable[Place], trials: bool = False) -> "pd.DataFrame":
    """The rows of `optlab report --format json`: one per cell, or with `trials` one per trial.

    `directory` is a results folder, a pytest-benchmark JSON file, or several of them.
    """
    import pandas as pd

    from optlab.analysis.comparison import read_comparison

    places = [directory] if isinstance(directory, str | PathLike) else directory
    paths = [Path(expanduser(place)) for place in places]
    comparison = read_comparison(paths, warnings.warn, whole_curves=trials)
    rows = comparison.trial_rows if trials else comparison.rows
    return pd.DataFrame(rows, columns=comparison.keys(trials))
