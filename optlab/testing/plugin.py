"""The pytest plug-in that turns a suite's cells into benchmarks of pytest-benchmark."""

import os
import re
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

from optlab.catalog.host import Host
from optlab.config.suite import Suite, SuiteSource, load_suite
from optlab.errors import InputError
from optlab.launch.attempt import attempt
from optlab.launch.workers import Workers
from optlab.plan.cells import expand, trials_of
from optlab.plan.rules import judge
from optlab.schema.result import Result
from optlab.schema.trial import Cell
from optlab.testing.rounds import TrialTimer, extra_info, rounds_of

_SUFFIXES = (".yaml", ".yml", ".json")
_COLLECTED = ("bench_*.yaml", "bench_*.yml")


@dataclass
class _Machine:
    """One fork server for the session, which starts when a suite is first collected."""

    workers: Workers
    device: str

    @cached_property
    def host(self) -> Host:
        return self.workers.host(self.device)

    def open(self, source: SuiteSource, overrides: list[str]) -> Suite:
        return load_suite(source, overrides, self.workers.backends)

    def results(self, cell: Cell, seeds: list[int]) -> list[Result]:
        """Run the cell's seeds.

        Skips or fails the test unless all are ok, so no bad timing is kept.
        """
        results = []
        for trial in trials_of([cell], seeds):
            with tempfile.TemporaryDirectory(prefix="optlab-") as folder:
                result = attempt(self.workers, trial, self.device, Path(folder), lambda _: None)
            if result.status in ("invalid", "unavailable"):
                pytest.skip(f"{result.status}: {result.reason}")
            if result.status != "ok":
                log = f"\n{result.log}" if result.status == "crashed" else ""
                pytest.fail(f"{result.status}: {result.reason}{log}", pytrace=False)
            if not (result.timing and result.timing.step_seconds):
                pytest.fail("no step was timed. Raise train.steps.", pytrace=False)
            results.append(result)
        return results


@dataclass(frozen=True)
class _Case:
    cell: Cell
    seeds: list[int]
    timer: TrialTimer


_MACHINE = pytest.StashKey[_Machine]()


def benchmarks(suite: SuiteSource, *overrides: str) -> Callable[..., None]:
    """A test with a benchmark for each cell. Assign it to a name that starts with `test_`.

    `suite` is a mapping, a built-in name, or a path that starts at the test file's folder.
    """

    # A cell that fails leaves the fixture unused on purpose.
    @pytest.mark.filterwarnings("ignore:Benchmark fixture was not used")
    def test_cell(optlab_cell: _Case, benchmark: Any, pytestconfig: pytest.Config) -> None:
        results = pytestconfig.stash[_MACHINE].results(optlab_cell.cell, optlab_cell.seeds)
        benchmark.extra_info.update(extra_info(results))
        timings = [result.timing for result in results if result.timing]
        optlab_cell.timer.report(benchmark, rounds_of(timings))

    return pytest.mark.optlab_suite(source=suite, overrides=overrides)(test_cell)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("optlab")
    group.addoption("--optlab-device", default="auto", help="auto, cpu, cuda, cuda:N, mps or xpu")
    group.addoption(
        "--optlab-set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a key of every suite, as in train.steps=50; may be repeated",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "optlab_suite: a benchmark of one cell of an optlab suite")
    machine = _Machine(Workers(), config.getoption("optlab_device", "auto"))
    config.stash[_MACHINE] = machine
    config.add_cleanup(machine.workers.close)


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Module | None:
    named = file_path.suffix.lower() in _SUFFIXES and parent.session.isinitpath(file_path)
    if named or any(map(file_path.match, _COLLECTED)):
        return _SuiteFile.from_parent(parent, path=file_path)
    return None


class _SuiteFile(pytest.Module):
    """A suite file, collected as if it were a module of one test."""

    def _getobj(self) -> ModuleType:
        module = ModuleType(self.path.stem)
        vars(module).update(__file__=str(self.path), test_cell=benchmarks(self.path))
        return module


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    mark, config = metafunc.definition.get_closest_marker("optlab_suite"), metafunc.config
    if mark is None:
        return
    if not hasattr(config.option, "benchmark_json"):
        raise pytest.Collector.CollectError("optlab.testing needs: pip install pytest-benchmark")
    source, machine = mark.kwargs["source"], config.stash[_MACHINE]
    if not isinstance(source, Mapping):
        beside = metafunc.definition.path.parent / source
        source = beside if os.path.isfile(beside) or beside.suffix else source
    try:
        suite = machine.open(source, [*mark.kwargs["overrides"], *config.option.optlab_set])
        if (budget := suite.train.budget) in ("epochs", "seconds"):
            cause = "a benchmark times a fixed number of steps. Add --optlab-set train.steps=N."
            raise suite.document.error(("train", budget), cause)
        cells = expand(suite, machine.host)
    except InputError as error:
        raise pytest.Collector.CollectError(str(error)) from None
    cases = []
    for cell in cells:
        timer = TrialTimer()
        group = f"{suite.name}: {cell.workload.label}, {cell.measure.name}"
        marks = [pytest.mark.benchmark(group=group, timer=timer)]
        if (verdict := judge(cell, machine.host)).status != "runnable":
            marks.append(pytest.mark.skip(reason=f"{verdict.status}: {verdict.reason}"))
        name = re.sub(r"\s+", "-", cell.label.replace(" / ", "/"))  # so that -k can name it
        cases.append(pytest.param(_Case(cell, suite.seeds, timer), id=name, marks=marks))
    metafunc.parametrize("optlab_cell", cases)
