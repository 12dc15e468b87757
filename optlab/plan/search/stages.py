"""A search from its suite to its answer."""

import dataclasses
import math
from dataclasses import dataclass, field

from optlab import catalog
from optlab.analysis.intervals import Gap
from optlab.analysis.units import as_bytes, as_seconds, read_bytes, read_duration
from optlab.catalog.host import Host
from optlab.config.suite import Suite
from optlab.errors import InputError
from optlab.plan import budget
from optlab.plan.rules import judge
from optlab.plan.search import candidates
from optlab.plan.search.confirm import LOOKS, Confirmation
from optlab.plan.search.final_suite import final_cells
from optlab.plan.search.ledger import Ledger
from optlab.plan.search.race import SEEDS, Race, least_seconds
from optlab.plan.search.setups import Probe, Prober, Setup, split
from optlab.plan.search.trials import Announce, TrialLab, candidate_of
from optlab.plan.tuning import arithmetic_of
from optlab.schema.result import Tuning
from optlab.schema.search import Dropped, Interval, SearchRecord
from optlab.schema.settings import Train
from optlab.schema.trial import Cell, Choice

_PROBING_SHARE = 0.25
"""Of the search's time, the most that it plans to spend on first probes."""


@dataclass(frozen=True)
class Question:
    seconds: float
    memory_bytes: int | None = None
    equal_time: bool = True

    @classmethod
    def read(cls, time: str | float, memory: str | int | None, objective: str) -> "Question":
        if objective.lower() not in ("time", "loss"):
            raise InputError(f"--objective: a search takes time or loss, not '{objective}'")
        limit = None if memory is None else read_bytes(str(memory), "--memory")
        return cls(read_duration(time, "--time"), limit, objective.lower() == "time")


@dataclass
class Search:
    suite: Suite
    question: Question
    host: Host
    ledger: Ledger
    announce: Announce
    notes: list[str] = field(default_factory=list)
    tunings: list[Tuning] = field(default_factory=list)
    """Of the finalists."""
    stand_ins: dict[tuple[str, ...], str] = field(default_factory=dict)
    """By arithmetic, the label of the set-up that stood for it."""

    def run(self) -> tuple[list[Cell], list[int], SearchRecord]:
        """The cells and the seeds of the final comparison, and the answer."""
        limit = self.question.memory_bytes
        # A GPU's own memory is a limit too. A CPU's is seldom the one that matters.
        limit = limit or (self.host.memory_bytes if self.host.device != "cpu" else None)
        self.prober = Prober(self.ledger, self.host, limit)
        self.cells = self._cells(saves_memory=limit is not None)
        alike = candidates.by_arithmetic(self.cells, self.host)
        self.announce("estimating and probing", None, self.ledger.seconds_left)
        baseline = None
        while alike and not (baseline := self.prober.baseline(alike[0])):
            alike.pop(0)
        if baseline is None:
            self._note_what_would_fit()
            return self.cells[:1], self.suite.seeds, self._record([])
        if alike[0][0] is not self.cells[0]:
            self.notes.append(
                f"The suite's baseline, {self.cells[0].label}, cannot run here or does not fit, so "
                f"the comparison is with {baseline.cell.label}."
            )
        lab = self._lab(baseline, alike)
        race = Race(lab)
        finalists = race.run(list(lab.setups))
        ratios = {each: lab.setups[each].ratio for each in finalists}
        self.prober.settle([lab.setups[each] for each in finalists], lab.budget_seconds)
        for each, ratio in ratios.items():
            lab.settled(each, ratio)
        for twin in [each for each in finalists[1:] if each.label == lab.baseline.label]:
            finalists.remove(twin)  # what was to speed the baseline up has not
        confirmation = Confirmation(lab, finalists, self._seeds())
        confirmation.run()
        return self._answer(lab, race, confirmation)

    def _cells(self, saves_memory: bool) -> list[Cell]:
        train, seconds = self.suite.train, self.question.seconds
        changes: dict[str, object] = {"eval_samples": train.eval_samples or "auto"}
        if self.question.memory_bytes:  # so that evaluation is split as training is
            changes["eval_batch_size"] = None
        suite = dataclasses.replace(self.suite, train=train.model_copy(update=changes))
        cells = candidates.candidate_cells(suite, self.host, seconds, saves_memory)
        if candidates.is_curated(suite) and seconds < candidates.COMPILES_FROM_SECONDS:
            least = f"{candidates.COMPILES_FROM_SECONDS // 60}m"
            self.notes.append(
                f"Compiling was not tried, as that needs a --time of {least} or more."
            )
        return cells

    def _lab(self, baseline: Probe, alike: list[list[Cell]]) -> TrialLab:
        train = self._baseline_training(baseline)
        plain = Setup(baseline, baseline.cell)
        first = candidate_of(plain)
        lab = TrialLab(
            baseline=first,
            baseline_steps=train.steps,
            eval_samples=train.eval_samples,
            equal_time=self.question.equal_time,
            min_effect=self.suite.min_effect,
            ledger=self.ledger,
            setups={first: plain},
            memory_bytes=self.prober.memory_bytes,
            say=self.announce,
        )
        self._require_time(lab)
        each = (self.ledger.spent or 1e-9) / self.ledger.lanes
        spare = min(
            self.question.seconds * _PROBING_SHARE, lab.seconds_left - least_seconds(lab, first)
        )
        # Every rule's first arithmetic is probed before any rule's second.
        rules = [candidates.rule_of(cells[0]) for cells in alike]
        order = sorted(range(len(alike)), key=lambda i: rules[:i].count(rules[i]))
        count = max(2, 1 + int(spare / each))
        for cell in (alike[index][0] for index in order[count:]):
            self.prober.dropped[cell.label] = cell, "there was no time to try it"
            lab.cut_short = True
        setups = self.prober.setups([alike[index] for index in sorted(order[:count])], baseline)
        for setup in sorted(setups, key=lambda setup: candidates.is_lossy(setup.cell)):
            if setup.probe.result.emulated > baseline.result.emulated and lab.equal_time:
                why = "this hardware emulates its precision, so its speed says nothing"
                self.prober.dropped[setup.cell.label] = setup.cell, why
            elif setup.cell.label != first.label:
                lab.setups[candidate_of(setup)] = setup
        return lab

    def _baseline_training(self, baseline: Probe) -> Train:
        """With the steps and the validation samples that the suite's budget gives it."""
        cell = baseline.cell
        asked = budget.measurements([cell], self.host)
        results = {id_: self.ledger.run(trials) for id_, trials in asked.items()}
        return budget.with_steps([cell], results)[0].train

    def _require_time(self, lab: TrialLab) -> None:
        short = least_seconds(lab, lab.baseline) - lab.seconds_left
        if short > 0:
            minutes = math.ceil((self.question.seconds + short) * 1.1 / 60)
            raise InputError(
                f"--time: {as_seconds(self.question.seconds)} is too short. One run of the "
                f"baseline, {lab.baseline_steps:,} steps, takes {as_seconds(lab.budget_seconds)}, "
                "and a search must tune and confirm it and at least one rival. Give it "
                f"--time {minutes}m or more, or lower the budget in train."
            )

    def _seeds(self) -> list[int]:
        """The suite's, and then the next free ones. None of them has been used in the race."""
        seeds = dict.fromkeys([*self.suite.seeds, *range(2 * LOOKS[-1])])
        return [seed for seed in seeds if seed not in SEEDS][: LOOKS[-1]]

    def _answer(
        self, lab: TrialLab, race: Race, confirmation: Confirmation
    ) -> tuple[list[Cell], list[int], SearchRecord]:
        winner, speedup = confirmation.winner, confirmation.speedup()
        steps = confirmation.steps
        self.stand_ins = {arithmetic_of(x.cell): x.cell.label for x in lab.setups.values()}
        seconds = lab.budget_seconds if lab.equal_time else None
        cells = final_cells([lab.cell_of(each, steps[each]) for each in steps], seconds)
        ids = {each: cell.id for each, cell in zip(steps, cells, strict=True)}
        self.tunings = [
            Tuning(
                group=cell.group,
                optimizer=each.label,
                cells=[cell.id],
                points=[(options, loss) for options, loss in each.rates],
                best=each.tuned,
                at_edge=not each.bracketed,
            )
            for each, cell in zip(steps, cells, strict=True)
            if each.rates
        ]
        for each, why in lab.dropped.items():
            self.prober.dropped[each.label] = lab.cell_of(each), why
        for each in confirmation.left:
            self.prober.dropped.pop(each.label, None)
        rivals = [each for each in confirmation.left if each is not winner]
        gains = winner is not None and lab.baseline in rivals
        record = self._record(
            cells,
            winner=ids[winner] if winner else None,
            loss_gap=_interval(confirmation.gap(winner, lab.baseline))
            if winner and gains
            else None,
            speedup=speedup and Interval(value=speedup.ratio, **_bounds(speedup.bounds)),
            steps_to_target=speedup and speedup.steps,
            open=[ids[each] for each in confirmation.open],
            as_good=[ids[each] for each in confirmation.as_good],
            race=race.points,
            cut_short=lab.cut_short,
        )
        seeds = min(
            (list(each) for each in confirmation.outcomes.values() if each), key=len, default=[0]
        )
        return cells, seeds, record

    def _passed_over(self, finalists: list[Cell]) -> dict[str, tuple[Cell, str]]:
        """The cells of a written matrix that are no finalists, and that no stage has dropped."""
        known = {*self.prober.dropped, *(cell.label for cell in finalists)}
        reasons = {}
        for cell in candidates.written_cells(self.suite, self.cells):
            if cell.label not in known:
                why = "it computes the same updates as a cell that was dropped before the race"
                if tried := self.stand_ins.get(arithmetic_of(cell)):
                    why = f"it computes the same updates as {tried}, which was tried in its place"
                reasons[cell.label] = cell, judge(cell, self.host).reason or why
        return reasons

    def _record(self, finalists: list[Cell], **answer: object) -> SearchRecord:
        dropped = self.prober.dropped | self._passed_over(finalists)
        return SearchRecord.model_validate(
            {
                "equal_time": self.question.equal_time,
                "memory_bytes": self.question.memory_bytes,
                "seconds_given": self.question.seconds,
                "dropped": [Dropped(cell=cell, why=why) for cell, why in dropped.values()],
                "notes": self.notes,
                "trials": len(self.ledger.results),
                "steps_trained": self.ledger.steps_trained,
                "seconds": self.ledger.spent,
            }
            | answer
        )

    def _note_what_would_fit(self) -> None:
        """LoRA and quantized layers change what is trained, so they are named and never chosen."""
        if (limit := self.prober.memory_bytes) is None or not self.prober.too_large:
            return
        cell = split(self.cells[0], 1)
        ways = {
            "adapter: lora": ("lora", "plain"),
            "adapter: lora and layers: nf4": ("lora", "nf4"),
        }
        for words, (adapter, layers) in ways.items():
            names = {"adapter": adapter, "layers": layers, "checkpointing": "recompute"}
            smaller = cell.replace(
                choices=cell.choices | {a: _choice(a, n) for a, n in names.items()}
            )
            if not judge(smaller, self.host).reason and self.prober.fits_by_estimate(smaller):
                self.notes.append(
                    f"Only training less would fit in {as_bytes(limit)}: by the estimate, {words} "
                    "does. List that in the matrix to search with it."
                )
                return


def _choice(axis: str, name: str) -> Choice:
    return Choice(
        axis=axis, name=name, label=name, options=catalog.find(axis, name).with_defaults({})
    )


def _bounds(bounds: tuple[float, float] | None) -> dict[str, float]:
    return dict(zip(("low", "high"), bounds, strict=True)) if bounds else {}


def _interval(gap: Gap) -> Interval:
    return Interval(value=gap.mean, **_bounds(gap.bounds))
