"""Running a search through a launcher, and storing its answer."""

import io
from typing import Any

from ruamel.yaml import YAML

from optlab.config.suite import Suite
from optlab.launch.launcher import Launcher
from optlab.plan.search.final_suite import final_suite
from optlab.plan.search.ledger import Ledger
from optlab.plan.search.stages import Question, Search
from optlab.schema.result import Result, RunRecord
from optlab.schema.search import FINAL_SUITE


def complete_search(question: Question, suite: Suite, launcher: Launcher) -> list[Result]:
    """The results of the final comparison. The run's record holds the answer."""
    folder, ledger = launcher.folder, Ledger(launcher.complete, question.seconds)
    folder.prepare()
    search = Search(suite, question, launcher.host, ledger, launcher.listener.stage)
    cells, seeds, answer = search.run()
    # Without the axes that the suite left to the search, so that a search of it tries them again.
    resolved, listed = suite.resolved(), suite.document.value.get(suite.mode) or {}
    axes = {axis: values for axis, values in resolved[suite.mode].items() if axis in listed}
    run = RunRecord(
        name=suite.name,
        suite=resolved | {suite.mode: axes, "x-search": True},
        seeds=seeds,
        min_effect=suite.min_effect,
        cells=cells,
        tunings=search.tunings,
        search=answer,
    )
    results = [each for each in ledger.results.values() if not each.trial.is_preliminary]
    if answer.winner:
        # The run's own seeds are those that every finalist reached, and the winner may have more.
        seeds = [each.trial.seed for each in results if each.trial.cell.id == answer.winner]
        folder.write(folder.path / FINAL_SUITE, _as_yaml(final_suite(suite, cells, seeds)))
    folder.write_run(run)
    return results


def _as_yaml(suite: dict[str, Any]) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.representer.ignore_aliases = lambda value: True
    yaml.dump(suite, text)
    return text.getvalue()
