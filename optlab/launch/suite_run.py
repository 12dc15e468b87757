"""Running a suite: load it, expand it, and launch the missing trials."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from os.path import expanduser
from pathlib import Path

from optlab.catalog.host import Host
from optlab.config.live_code import with_saved_objects
from optlab.config.suite import Suite, SuiteSource, load_suite
from optlab.launch.devices import DevicesLauncher, open_lanes
from optlab.launch.launcher import Forecast, Launcher, Listener
from optlab.launch.local import LocalLauncher
from optlab.launch.options import LaunchOptions
from optlab.launch.provenance import provenance_of
from optlab.launch.search import complete_search
from optlab.launch.shards import Shard, ShardKey
from optlab.launch.slurm.cluster import Cluster
from optlab.launch.slurm.planner import Planner
from optlab.launch.torchrun import open_workers
from optlab.launch.tuner import fit_to_budget, forecast, tune_run
from optlab.plan.cells import controls_of, expand, trials_of
from optlab.plan.rules import judge
from optlab.plan.search.candidates import check_searchable
from optlab.plan.search.stages import Question
from optlab.schema.result import Result, RunRecord
from optlab.schema.trial import digest
from optlab.store.folder import ResultFolder, slug


@dataclass(frozen=True)
class Finished:
    folder: Path
    results: list[Result]
    """One for each cell and seed, without tuning and control trials."""
    empty_shard: bool = False

    @property
    def any_cell_ok(self) -> bool:
        failed = {result.trial.cell.id for result in self.results if result.status != "ok"}
        return any(result.trial.cell.id not in failed for result in self.results)


def run_suite(
    source: SuiteSource,
    overrides: Iterable[str],
    *,
    out: str | os.PathLike[str] | None,
    device: str,
    retry: bool,
    listener: Listener,
    options: LaunchOptions | None = None,
    say: Callable[[str], None] = lambda message: None,
    report: Callable[[Path, Listener], object] = lambda folder, listener: None,
    question: Question | None = None,
) -> Finished:
    """Run the suite's cells, or with a `question` search among them.

    `say` hears of Slurm's jobs. The last of them calls `report`, as the user may have left.
    """
    options = options or LaunchOptions()
    device = options.device(device)
    with ExitStack() as stack:
        workers = stack.enter_context(open_workers(options))
        if isinstance(source, Mapping):  # with the results, where a cluster's nodes see them too
            home = _results_path(out, str(source.get("name") or "suite"), question)
            source = with_saved_objects(source, home / "objects")
        suite = load_suite(source, overrides, workers.backends)
        folder = ResultFolder(_results_path(out, suite.name, question))
        if options.shard and not _places(suite, options.shard, Host(device)):
            say("This shard is empty: the suite has fewer trials than there are shards.")
            return Finished(folder.path, [], empty_shard=True)
        provenance = provenance_of(suite.folder)
        complete = partial(_complete_shard, suite, options.shard)
        if question:
            check_searchable(suite)
            complete = partial(complete_search, question, suite)
        if options.slurm:
            workers.close()
            path = folder.path.absolute()
            planner = Planner(
                suite_id=_identity(suite, options.shard or question),
                complete=complete,
                when_done=partial(report, path, Listener()),
                folder=ResultFolder(path),
                cluster=Cluster(path / "slurm", f"optlab-{slug(suite.name)}", options.slurm),
                device=device,
                provenance=provenance,
                retry=retry,
            )
            return Finished(folder.path, planner.run_and_wait(listener, say))
        host = workers.host(device)
        launcher = LocalLauncher(folder, host, provenance, listener, retry, workers, device)
        if options.devices is not None:
            workers.close()
            lanes, host = stack.enter_context(open_lanes(options.devices, host, listener.warn))
            first = (lanes[0].workers, lanes[0].device)
            launcher = DevicesLauncher(folder, host, provenance, listener, retry, *first, lanes)
        return Finished(folder.path, complete(launcher))


def _results_path(out: str | os.PathLike[str] | None, name: str, question: Question | None) -> Path:
    name = name.removesuffix("search") + "-search" if question else name
    return Path(expanduser(out)) if out else Path("results", slug(name))


def _identity(suite: Suite, task: Shard | Question | None) -> str:
    choices = [*suite.workloads, *(choice for axis in suite.axes.values() for choice in axis)]
    return digest([suite.resolved(), [choice.id for choice in choices], str(task)])


def _places(suite: Suite, shard: Shard, host: Host) -> frozenset[ShardKey]:
    return shard.places(trials_of(expand(suite, host), suite.seeds))


def _complete_shard(suite: Suite, shard: Shard | None, launcher: Launcher) -> list[Result]:
    if shard:
        launcher.shard = _places(suite, shard, launcher.host)
        if suite.train.seconds and shard.count > 1:
            launcher.listener.warn(
                "Shards that do not share a folder each calibrate train.seconds for themselves, "
                "and may choose different steps. Give them one folder."
            )
        if suite.tune and shard.count > 1:
            launcher.listener.warn(
                "Every shard needs the whole search. Shards that share a folder divide it; "
                "shards that do not each repeat it, and on GPUs may choose different settings."
            )
    return complete_suite(suite, launcher)


def complete_suite(suite: Suite, launcher: Launcher) -> list[Result]:
    cells = expand(suite, launcher.host)
    launcher.folder.prepare()
    launcher.listener.expect(forecast(cells, suite.seeds, suite.tune, launcher))
    cells = fit_to_budget(cells, launcher)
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
    runnable = [cell for cell in cells if judge(cell, launcher.host).status == "runnable"]
    controls = launcher.count_missing(controls_of(runnable, suite.seeds))
    launcher.listener.expect(Forecast(controls, suite.train.seconds))
    results = launcher.complete(trials_of(cells, suite.seeds))
    ran = {result.trial.cell.id for result in results if result.status == "ok"}
    launcher.listener.expect(Forecast(0))
    launcher.complete(controls_of([cell for cell in cells if cell.id in ran], suite.seeds))
    return results
