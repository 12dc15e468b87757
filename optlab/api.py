"""Running a suite from Python."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from optlab.analysis import load
from optlab.analysis.units import read_bytes
from optlab.config.suite import SuiteSource
from optlab.errors import InputError
from optlab.launch.estimate import estimate_source
from optlab.launch.flags import with_flags
from optlab.launch.launcher import Listener
from optlab.launch.options import LaunchOptions
from optlab.launch.suite_run import run_suite
from optlab.launch.torchrun import follow, is_follower
from optlab.report.progress import ProgressDisplay
from optlab.store import ResultFolder
from optlab.targets import end_import

if TYPE_CHECKING:
    import pandas as pd

    from optlab.analysis.comparison import Comparison


@with_flags(lambda flag: Any)
def run(
    suite: SuiteSource = "quickstart",
    out: str | os.PathLike[str] | None = None,
    *,
    overrides: Iterable[str] = (),
    device: str = "auto",
    retry: bool = False,
    progress: bool = True,
    **launch: Any,
) -> pd.DataFrame:
    """Run what is missing of a suite, as `optlab run` does, and return a row for each cell.

    `suite` is a file, a built-in name or a mapping. Bad input raises `optlab.InputError`.
    `devices`, `shard`, `launcher` and the Slurm resources after it are the command's options.
    """
    end_import()
    _refuse_live_code(suite, "suite")
    if is_follower():  # under torchrun, rank 0 alone has the results
        import pandas

        follow()
        return pandas.DataFrame()
    options = LaunchOptions.parse(**launch)
    with ProgressDisplay(quiet=not progress) as listener:
        finished = run_suite(
            suite,
            overrides,
            out=out,
            device=device,
            retry=retry,
            listener=listener,
            options=options,
            say=listener.say,
            report=write_report,
        )
    if finished.empty_shard:
        import pandas as pd

        return pd.DataFrame()
    write_report(finished.folder, listener)
    return load(finished.folder)


def estimate(
    suite: SuiteSource,
    *,
    overrides: Iterable[str] = (),
    memory: str | int | None = None,
    gpu: str | None = None,
    device: str = "cuda",
) -> list[dict[str, Any]]:
    """Predict each cell's peak memory and largest batch, as `optlab estimate --format json` does.

    `suite` may also be a model: a name on the hub, a folder or a `config.json`. `memory` is a
    size such as "24GB", or bytes. Bad input raises `optlab.InputError`.
    """
    end_import()
    _refuse_live_code(suite, "suite")
    limit = None if memory is None else read_bytes(str(memory), "memory")
    return estimate_source(suite, list(overrides), device, gpu, limit)[-1]


def _refuse_live_code(value: object, key: str) -> None:
    if isinstance(value, Mapping):
        for name, item in value.items():
            _refuse_live_code(item, f"{key}.{name}")
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            _refuse_live_code(item, f"{key}.{index}")
    elif (
        callable(value)
        or callable(getattr(value, "loss", None))  # a Workload, without importing torch
        or (isinstance(value, str) and value.startswith("__main__:"))
    ):
        raise InputError(
            f"{key}: each trial has a process of its own, which cannot see this one's objects. "
            'Name the file that defines it, as in {"target": "model.py:make"}. '
            "In a notebook, begin its cell with `%%writefile model.py`."
        )


def write_report(folder: Path, listener: Listener) -> Comparison:
    """Write the folder's `report.html`."""
    # Imported here, so that a bad suite is refused without waiting for them.
    from optlab.analysis.comparison import read_comparison
    from optlab.report.formats import render

    comparison = read_comparison([folder], listener.warn)
    ResultFolder(folder).write(folder / "report.html", render(comparison, "html"))
    return comparison
