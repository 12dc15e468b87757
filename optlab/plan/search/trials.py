"""The lab of a real search: candidates become cells, and attempts become stored trials."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median

from optlab.config.tunables import option_of, start_of
from optlab.plan.search.candidates import rule_of
from optlab.plan.search.lab import EMBEDDINGS, Attempt, Candidate, Lab, Outcome
from optlab.plan.search.ledger import Ledger
from optlab.plan.search.setups import Probe, Setup, why_too_large
from optlab.plan.tuning import lr_range
from optlab.schema.result import Result
from optlab.schema.trial import Cell, Trial

Announce = Callable[[str, str | None, float], None]
"""Takes the stage, the leader's label and the seconds left."""
_FINAL_EVALUATIONS = 3
"""A final trial evaluates six times, and a race's trial twice."""


def candidate_of(setup: Setup) -> Candidate:
    probe, optimizer = setup.probe, setup.cell.choices["optimizer"]
    # A user's optimizer may take no lr, which only its probe shows.
    has_lr = option_of(optimizer, "lr") and (probe.result.lr or start_of(optimizer, "lr"))
    rates = lr_range(optimizer, probe.result.lr) if has_lr else None
    tuned = {"lr": rates.start} if rates else {}
    embeddings = probe.result.details.get("trains_embeddings")
    for name in ("weight_decay", EMBEDDINGS) if embeddings else ("weight_decay",):
        start = start_of(optimizer, name) if option_of(optimizer, name) else None
        if isinstance(start, int | float):
            tuned[name] = float(start)
    return Candidate(
        label=setup.cell.label,
        rule=rule_of(setup.cell),
        lr=rates,
        tuned=tuned,
        timings=[(probe.step_seconds * setup.ratio, 1)],
        compile_seconds=probe.compile_seconds,
    )


@dataclass(kw_only=True)
class TrialLab(Lab):
    ledger: Ledger
    setups: dict[Candidate, Setup]
    eval_samples: object
    """The baseline's, for every trial: losses at different budgets must be of the same samples."""
    memory_bytes: int | None
    say: Announce
    _evaluation: list[float] = field(default_factory=list)
    """What each trial of the race took beyond its steps and its probe's overhead."""

    @property
    def seconds_left(self) -> float:
        return self.ledger.seconds_left

    def announce(self, stage: str, leader: Candidate | None) -> None:
        self.say(stage, leader.label if leader else None, self.seconds_left)

    def cost(self, attempts: Sequence[Attempt]) -> float:
        evaluation = max(0.0, median(self._evaluation[-20:] or [0.0]))
        seconds = []
        for attempt in attempts:
            probe, ratio = self._runner(attempt)
            steps = attempt.steps * attempt.candidate.step_seconds / ratio
            evaluations = evaluation * (_FINAL_EVALUATIONS if attempt.final else 1)
            seconds.append(probe.overhead_seconds + steps + evaluations)
        return self.ledger.wall_seconds(seconds)

    def train(self, attempts: Sequence[Attempt]) -> list[Outcome]:
        results = self.ledger.run([self._trial(attempt) for attempt in attempts])
        return [self._outcome(*pair) for pair in zip(attempts, results, strict=True)]

    def settled(self, candidate: Candidate, ratio_before: float) -> None:
        """Take in the set-up that a finalist's last probe has decided on."""
        setup = self.setups[candidate]
        change = setup.ratio / ratio_before
        candidate.label = setup.cell.label
        candidate.timings = [(seconds * change, steps) for seconds, steps in candidate.timings]
        if setup.final_probe:
            candidate.compile_seconds = setup.final_probe.compile_seconds

    def cell_of(self, candidate: Candidate, steps: int | None = None) -> Cell:
        """In its quickest set-up, at its best values so far."""
        cell = self._with_values(self.setups[candidate].cell, candidate.tuned)
        return cell.with_train(steps=steps) if steps else cell

    def _runner(self, attempt: Attempt) -> tuple[Probe, float]:
        """The set-up that runs an attempt, and the candidate's step time over that set-up's.

        The race runs uncompiled, as the losses are the same and every trial would compile anew.
        """
        setup = self.setups[attempt.candidate]
        if attempt.final and setup.final_probe:
            return setup.final_probe, 1.0
        return setup.probe, setup.ratio

    def _trial(self, attempt: Attempt) -> Trial:
        cell = self._with_values(self._runner(attempt)[0].cell, attempt.tuned)
        if attempt.final:
            return Trial(cell=cell.with_train(steps=attempt.steps), seed=attempt.seed)
        short = cell.with_train(steps=attempt.steps, eval_every=0, keep_checkpoint=False)
        return Trial(cell=short, seed=attempt.seed, purpose="tune")

    def _outcome(self, attempt: Attempt, result: Result) -> Outcome:
        probe, ratio = self._runner(attempt)
        if too_large := why_too_large(result, self.memory_bytes):
            return Outcome(None, failure=too_large)
        if result.status != "ok":
            return Outcome(None, failure=": ".join(filter(None, [result.status, result.reason])))
        step = result.timing.step_seconds if result.timing else None
        if step and not attempt.final:
            rest = (result.wall_seconds or 0.0) - attempt.steps * step - probe.overhead_seconds
            self._evaluation.append(rest)
        return Outcome(result.val_loss, step and step * ratio)

    def _with_values(self, cell: Cell, tuned: dict[str, float]) -> Cell:
        """With a warm-up that is a share of the steps, so that it suits a schedule of any length.

        Values at their start are left out, so that no group is asked of a model that lacks it.
        """
        optimizer, schedule = cell.choices["optimizer"], cell.train.schedule
        if schedule.warmup >= 1:
            share = min(schedule.warmup / self.baseline_steps, 0.99)
            schedule = schedule.model_copy(update={"warmup": share})
        changed = {name: x for name, x in tuned.items() if x != start_of(optimizer, name)}
        cell = cell.with_train(schedule=schedule, eval_samples=self.eval_samples)
        return cell.replace(choices=cell.choices | {"optimizer": optimizer.with_options(**changed)})
