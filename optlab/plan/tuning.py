"""Which cells share a tuning, and the trials that each tuning asks for."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from optlab.catalog import AXES
from optlab.catalog.host import Host
from optlab.catalog.param_groups import LR_SCALE, flat_options, rule_order
from optlab.catalog.technique import unchanged
from optlab.catalog.traits import Trait
from optlab.config.tunables import option_of, start_of, values_of
from optlab.plan.line_search import Dimension, LineSearch, Listed, LogRange, Point, best_of
from optlab.plan.rules import judge
from optlab.schema.result import Result, Tuning
from optlab.schema.settings import Tune
from optlab.schema.trial import Cell, Choice, Trial, digest

_SEED = 10_000
"""Far from the seeds that people list, so that adding one does not repeat the tuning."""
_UNKNOWN_RATE = 1e-3
_UNKNOWN_SCALE = 0.01


@dataclass(eq=False)
class Study:
    """The search for one optimizer's options, shared by cells with the same numerics."""

    tune: Tune
    seed: int
    cells: list[Cell]
    candidates: list[Cell]
    """The cells that can run its trials, the cheapest first."""
    results: list[Result] = field(default_factory=list)
    """Of `candidates[0]`, in order."""
    failure: Result | None = None
    """The failure for which the last candidate was dropped."""
    needs_rate: bool = False
    """The user's optimizer failed without an lr, so it may have no default."""

    @property
    def optimizer(self) -> Choice:
        return self.cells[0].choices["optimizer"]

    def next_trials(self) -> list[Trial]:
        if not self.candidates:
            return []
        if self._probing and not self.results:
            rounds = [{name: each.start for name, each in self._search.dimensions.items()}]
            del rounds[0]["lr"]  # the first trial shows the default that the user's code has
        else:
            rounds = self._search.propose(self.points) if self._search.dimensions else []
        return [
            Trial(cell=_with_options(self.candidates[0], options), seed=self.seed, purpose="tune")
            for options in rounds
        ]

    def record(self, results: list[Result]) -> None:
        self.results += results
        first = self.results[0]
        if self._probing and first.lr is None and first.status != "ok":
            self.needs_rate, self.results = True, []
            return
        diverged = any(result.status == "diverged" for result in self.results)
        if best_of(self.points) is None and not (diverged and self.next_trials()):
            # Where one cell runs out of memory, another that saves some may not.
            self.failure = self.results[-1]
            self.candidates, self.results = [] if diverged else self.candidates[1:], []

    @property
    def points(self) -> list[Point]:
        starts = {name: each.start for name, each in self._search.dimensions.items()}
        return [
            Point(
                {name: _options(result).get(name, start) for name, start in starts.items()},
                _final_loss(result),
            )
            for result in self.results
        ]

    @property
    def edges(self) -> list[str]:
        return self._search.at_edge(self.points)

    def chosen(self) -> dict[str, Any] | None:
        """The options of the best trial, or None if there was nothing to choose from."""
        points = self.points
        best = best_of(points)
        if best is None or not best.options:
            return None
        if self._probing and {result.status for result in self.results[1:]} == {"crashed"}:
            return None  # it has an lr, and takes none as an argument
        passed = _options(self.results[points.index(best)])
        return {name: passed[name] for name in best.options if name in passed}

    def tuning(self, cell_ids: list[str]) -> Tuning:
        best = best_of(self.points)
        assert best
        return Tuning(
            group=self.cells[0].group,
            optimizer=self.optimizer.label,
            cells=cell_ids,
            points=[(options, loss) for options, loss in self.points],
            best=best.options,
            at_edge=bool(self.edges),
            seed=self.seed,
            tuned_on=self.candidates[0].label,
        )

    @property
    def _probing(self) -> bool:
        """Whether the first trial passes no lr, to learn the optimizer's own."""
        known = "lr" in self.optimizer.options or self.tune.options.get("lr") or self.needs_rate
        return option_of(self.optimizer, "lr") is not None and not known

    @property
    def _search(self) -> LineSearch:
        return LineSearch(dict(self._dimensions()), self.tune.trials)

    def _dimensions(self) -> Iterator[tuple[str, Dimension]]:
        choice = self.optimizer
        for name, given in ({"lr": None} | self.tune.options).items():
            option, start = option_of(choice, name), start_of(choice, name)
            if option is None:
                continue
            if values := values_of(choice, name, given):
                yield name, Listed(tuple(values))
            elif option is LR_SCALE:  # It never tries zero, which would freeze the group.
                yield name, LogRange(start, start or option.default, 10.0)
            elif name != "lr":
                natural = start or option.default or _UNKNOWN_SCALE
                yield name, LogRange(start or 0.0, natural, 10.0, allows_zero=option.above is None)
            elif start or self.needs_rate or not self.results:
                yield name, lr_range(choice)
            elif found := self.results[0].lr:
                yield name, lr_range(choice, found)


def lr_range(optimizer: Choice, own_default: float | None = None) -> LogRange:
    """Where the search for an lr opens. `own_default` is that of a user's optimizer."""
    option = option_of(optimizer, "lr")
    start = start_of(optimizer, "lr") or own_default or _UNKNOWN_RATE
    natural = (option and option.default) or start
    if Trait.LEARNING_RATE_FREE in optimizer.traits:
        return LogRange(start, natural, 2.0)  # its lr multiplies a step size that is about right
    return LogRange(start, natural)


def studies_of(cells: list[Cell], tune: Tune, seeds: list[int], host: Host) -> list[Study]:
    """One for each set of cells with the same arithmetic, of which at least one can run."""
    seed = _SEED if tune.seed is None else tune.seed
    while seed in seeds:
        seed += 1
    sharing: dict[tuple[str, ...], list[Cell]] = {}
    for cell in cells:
        sharing.setdefault(arithmetic_of(cell), []).append(cell)
    studies = []
    for alike in sharing.values():
        if runnable := [cell for cell in alike if judge(cell, host).status == "runnable"]:
            studies.append(Study(tune, seed, alike, sorted(runnable, key=_cost)))
    return studies


def tuned_cells(cells: list[Cell], studies: list[Study]) -> tuple[list[Cell], list[Tuning]]:
    """The cells in their order, with the options that the studies chose."""
    chosen = [(study, options) for study in studies if (options := study.chosen()) is not None]
    changes = {cell.id: options for study, options in chosen for cell in study.cells}
    taken = {cell.id for cell in cells if cell.id not in changes}
    final: dict[str, Cell] = {}
    for cell in cells:
        tuned = _with_options(cell, changes[cell.id]) if cell.id in changes else cell
        # Two entries that differed only in where they started may end alike. They stay two rows.
        while cell.id in changes and tuned.id in taken:
            optimizer = tuned.choices["optimizer"]
            twin = Choice.model_validate(optimizer.model_dump() | {"twin": optimizer.twin + 1})
            tuned = tuned.replace(choices=tuned.choices | {"optimizer": twin})
        taken.add(tuned.id)
        final[cell.id] = tuned
    tunings = [study.tuning([final[cell.id].id for cell in study.cells]) for study, _ in chosen]
    return list(final.values()), tunings


def arithmetic_of(cell: Cell) -> tuple[str, ...]:
    """Equal for cells that compute the same updates, and differ only in speed and memory."""
    return (cell.group, _settings(cell), *map(_arithmetic, cell.choices.values()))


def _settings(cell: Cell) -> str:
    """Equal for cells of one group that the same options suit, however they split a batch."""
    train = cell.train
    # At equal time no two cells need have the same steps, so those within a factor of 2 share.
    steps = round(math.log2(train.steps)) if train.seconds else train.steps
    return digest([train.batch_size * train.accumulation, train.clip, repr(train.schedule), steps])


def _arithmetic(choice: Choice) -> str:
    if choice.technique.arithmetic:
        return choice.technique.arithmetic(choice.options)
    if not AXES[choice.axis].changes_arithmetic or (choice.is_default and not choice.options):
        return unchanged(choice.options)
    return digest([choice.name, choice.options | choice.digests, *rule_order(choice.options)])


def _cost(cell: Cell) -> tuple[bool, int]:
    """A compiler starts afresh in every trial, and each other technique adds some work."""
    return cell.compiles, sum(not choice.is_default for choice in cell.choices.values())


def _with_options(cell: Cell, options: dict[str, Any]) -> Cell:
    optimizer = cell.choices["optimizer"].with_options(**options)
    return cell.replace(choices=cell.choices | {"optimizer": optimizer})


def _options(result: Result) -> dict[str, Any]:
    return flat_options(result.trial.cell.choices["optimizer"].options)


def _final_loss(result: Result) -> float | None:
    return result.val_loss if result.status == "ok" else None
