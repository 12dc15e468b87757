"""Running a suite from Python."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from optlab.analysis import load
from optlab.analysis.units import read_bytes
from optlab.config.live_code import with_saved_objects
from optlab.config.suite import SuiteSource
from optlab.launch.estimate import estimate_source
from optlab.launch.flags import SEARCH_FLAGS, with_flags
from optlab.launch.launcher import Listener
from optlab.launch.options import LaunchOptions
from optlab.launch.suite_run import Finished, run_suite
from optlab.launch.torchrun import follow, is_follower
from optlab.plan.search.stages import Question
from optlab.report.notebook_progress import progress_display
from optlab.report.progress import ProgressDisplay
from optlab.store import ResultFolder
from optlab.targets import end_import

if TYPE_CHECKING:
    import pandas as pd

    from optlab.analysis.comparison import Comparison
    from optlab.report.search import Answer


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

    `suite` is a file, a built-in name or a mapping. In a mapping, the workload may be a function
    or a `Workload`, and an optimizer a class. Bad input raises `optlab.InputError`.
    `devices`, `shard`, `launcher` and the Slurm resources after it are the command's options.
    """
    end_import()
    import pandas as pd

    if is_follower():  # under torchrun, rank 0 alone has the results
        follow()
        return pd.DataFrame()
    options, display = LaunchOptions.parse(**launch), progress_display(progress)
    finished, comparison = run_and_report(suite, overrides, out, device, display, options, retry)
    if comparison is None:
        return pd.DataFrame()
    from optlab.report.notebook import showing_report

    return showing_report(load(finished.folder), comparison, finished.folder)


def run_and_report(
    suite: SuiteSource,
    overrides: Iterable[str],
    out: str | os.PathLike[str] | None,
    device: str,
    display: ProgressDisplay,
    options: LaunchOptions,
    retry: bool = False,
    question: Question | None = None,
) -> tuple[Finished, Comparison | None]:
    """Run a suite or a search, and write its report. An empty shard has no comparison."""
    with display:
        finished = run_suite(
            suite,
            overrides,
            out=out,
            device=device,
            retry=retry,
            listener=display,
            options=options,
            say=display.say,
            report=write_report,
            question=question,
        )
    return finished, None if finished.empty_shard else write_report(finished.folder, display)


@with_flags(lambda flag: Any, SEARCH_FLAGS)
def search(
    suite: SuiteSource = "search",
    out: str | os.PathLike[str] | None = None,
    *,
    overrides: Iterable[str] = (),
    memory: str | int | None = None,
    time: str | float | None = None,
    objective: str = "time",
    device: str = "auto",
    progress: bool = True,
    **launch: Any,
) -> dict[str, Any]:
    """Find the best set-up for a workload, and answer as `optlab search --format json` does.

    `memory` is a size such as "24GB", or bytes. `time` is such as "30m", or a number of minutes.
    """
    end_import()
    if is_follower():
        follow()
        return {}
    from optlab.report.notebook import ShownDict, printed_html, report_html
    from optlab.report.search import print_answer

    display = progress_display(progress)
    answer = run_search(suite, out, overrides, memory, time, objective, device, display, launch)
    if answer.advice:
        html = partial(report_html, [answer.advice], answer.folder)
    else:
        html = partial(printed_html, partial(print_answer, answer))
    return ShownDict(answer.as_data()).showing(html)


def run_search(
    suite: SuiteSource,
    out: str | os.PathLike[str] | None,
    overrides: Iterable[str],
    memory: str | int | None,
    time: str | float | None,
    objective: str,
    device: str,
    display: ProgressDisplay,
    launch: dict[str, Any],
) -> Answer:
    from optlab.report.search import Answer

    if time is None:
        time = "4m" if suite == "search" else "30m"  # the built-in suite is a quick example
    question = Question.read(time, memory, objective)
    if "shard" in launch:
        raise TypeError("a search cannot be sharded, as each round needs all of the last")
    others = {name: value for name, value in launch.items() if name != "job_memory"}
    options = LaunchOptions.parse(**others, memory=launch.get("job_memory"))
    finished, comparison = run_and_report(
        suite, overrides, out, device, display, options, question=question
    )
    assert comparison
    return Answer.of(finished.folder, comparison)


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
    limit = None if memory is None else read_bytes(str(memory), "memory")
    with TemporaryDirectory(prefix="optlab-") as scratch:
        if isinstance(suite, Mapping):
            suite = with_saved_objects(suite, Path(scratch))
        found = estimate_source(suite, list(overrides), device, gpu, limit)
    from optlab.report.estimate import print_estimate
    from optlab.report.notebook import ShownList, printed_html

    return ShownList(found[-1]).showing(partial(printed_html, partial(print_estimate, *found)))


def write_report(folder: Path, listener: Listener) -> Comparison:
    """Write the folder's `report.html`, or say that the chart libraries are missing."""
    # Imported here, so that a bad suite is refused without waiting for them.
    from optlab.analysis.comparison import read_comparison
    from optlab.report.formats import NoChartsError, render

    comparison = read_comparison([folder], listener.warn)
    try:
        ResultFolder(folder).write(folder / "report.html", render(comparison, "html"))
    except NoChartsError as error:
        (folder / "report.html").unlink(missing_ok=True)  # an earlier run's would mislead
        listener.warn(f"No HTML report was written, and the results are kept. {error}")
    return comparison
