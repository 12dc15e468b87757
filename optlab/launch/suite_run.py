"""A suite from its file to its stored results."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from optlab.catalog.host import Host
from optlab.launch.launcher import Launcher
from optlab.launch.listener import Listener
from optlab.launch.local import LocalLauncher
from optlab.launch.provenance import provenance_of
from optlab.launch.tuner import tune_run
from optlab.launch.workers import Workers
from optlab.plan.cells import controls_of, expand, trials_of
from optlab.spec.result import Result, RunRecord
from optlab.spec.suite import Source, Suite, load_suite
from optlab.store.folder import ResultFolder, slug


@dataclass(frozen=True)
class Finished:
    folder: Path
    results: list[Result]
    """Of the suite's cells and seeds."""

    @property
    def any_cell_ok(self) -> bool:
        failed = {result.trial.cell.id for result in self.results if result.status != "ok"}
        return any(result.trial.cell.id not in failed for result in self.results)


def open_suite(
    source: Source, overrides: Iterable[str], device: str, workers: Workers
) -> tuple[Suite, Host]:
    suite = load_suite(source, overrides, lambda code: workers.host(device, code).backends)
    return suite, workers.host(device)


def run_suite(
    source: Source,
    overrides: Iterable[str],
    *,
    out: str | os.PathLike[str] | None,
    device: str,
    retry: bool,
    listener: Listener,
) -> Finished:
    with Workers() as workers:
        suite, host = open_suite(source, overrides, device, workers)
        folder = ResultFolder(Path(out).expanduser() if out else Path("results", slug(suite.name)))
        launcher = LocalLauncher(
            folder, host, provenance_of(suite.folder), listener, retry, workers, device
        )
        return Finished(folder.path, complete_suite(suite, launcher))


def complete_suite(suite: Suite, launcher: Launcher) -> list[Result]:
    cells = expand(suite, launcher.host)
    launcher.folder.prepare()
    run = RunRecord(
        name=suite.name,
        suite=suite.resolved(),
        seeds=suite.seeds,
        min_effect=suite.min_effect,
        cells=cells,
    )
    if suite.tune:
        run, cells = tune_run(run, suite.tune, launcher)
    launcher.folder.write_run(run)
    results = launcher.complete(trials_of(cells, suite.seeds))
    ran = {result.trial.cell.id for result in results if result.status == "ok"}
    launcher.complete(controls_of([cell for cell in cells if cell.id in ran], suite.seeds))
    return results
