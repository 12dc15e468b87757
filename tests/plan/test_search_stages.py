"""The search's stages on paths that a whole search seldom takes, with no training."""

import math
from collections import Counter
from types import SimpleNamespace

import pytest
from support.trials import host

from optlab.config.suite import load_suite
from optlab.plan.cells import expand
from optlab.plan.search.candidates import by_arithmetic
from optlab.plan.search.confirm import Confirmation
from optlab.plan.search.lab import Candidate, Lab, Outcome
from optlab.plan.search.race import SEEDS, Race
from optlab.plan.search.setups import Prober
from optlab.schema.settings import MinEffect


class PlantedProbes:
    """Compiling and stepping in backward each save a fifth. AdamW fits half of the batch."""

    seconds = 3600

    def run(self, trials):
        return [self._result(trial.cell) for trial in trials]

    def _result(self, cell):
        compiled = cell.labels["compile"] != "eager"
        step = 1 - 0.2 * compiled - 0.2 * (cell.labels["update"] == "in-backward")
        too_large = cell.labels["optimizer"] == "adamw" and cell.train.batch_size > 4
        return SimpleNamespace(
            status="oom" if too_large else "ok",
            memory=None,
            timing=SimpleNamespace(step_seconds=step),
            losses=[],
            wall_seconds=1.0,
            figures={},
        )


def settled(seconds=100, **suite):
    train = {"batch_size": 8, "clip": None} | suite.pop("train", {})
    cells = expand(load_suite({"workload": "mlp", "train": train, **suite}), host())
    alike, prober = by_arithmetic(cells, host()), Prober(PlantedProbes(), host(), 1 << 30)
    setups = prober.setups(alike, prober.baseline(alike[0]))
    prober.settle(setups, seconds)
    return [setup.cell.label for setup in setups]


def test_each_rule_takes_those_of_the_baseline_s_gains_that_it_can():
    matrix = {
        "optimizer": ["sgd", "adagrad", "adamw"],
        "compile": ["eager", "aot-eager"],
        "update": ["after-backward", "in-backward"],
    }
    labels = settled(matrix=matrix, exclude=[{"optimizer": "adagrad", "update": "in-backward"}])
    # A compiled model cannot step in backward, and nor can one whose batch is split.
    assert ["aot-eager" in label for label in labels] == [False, True, True]
    assert ["in-backward" in label for label in labels] == [True, False, False]


@pytest.mark.parametrize(("seconds", "compiles"), [(100, False), (1000, True)])
def test_a_finalist_is_compiled_only_if_that_pays_within_a_budget_that_counts_it(
    seconds, compiles, monkeypatch
):
    monkeypatch.setattr(
        "optlab.plan.search.setups.Probe.compile_seconds",
        property(lambda probe: 50.0 * (probe.cell.labels["compile"] != "eager")),
    )
    [label] = settled(seconds, matrix={"optimizer": ["sgd"], "compile": ["eager", "aot-eager"]})
    assert ("aot-eager" in label) == compiles


class PlantedLosses(Lab):
    seconds_left = 1e9

    def cost(self, attempts):
        return 0.0

    def announce(self, stage, leader):
        pass

    def train(self, attempts):
        return [Outcome(self.loss(each), 1.0, "diverged") for each in attempts]


def lab_of(loss, *labels, **tuned):
    found = [Candidate(label=x, rule=x, lr=None, tuned=tuned, timings=[(1.0, 1)]) for x in labels]
    lab = PlantedLosses(
        baseline=found[0], baseline_steps=128, equal_time=True, min_effect=MinEffect(loss=0.01)
    )
    lab.loss = loss
    return lab, found


def test_a_finalist_is_back_when_the_one_that_it_lost_to_fails():
    def loss(attempt):
        brittle = None if attempt.seed == 4 else 1.0
        noisy = 3.0 + attempt.seed % 2 * 2
        return {"base": 3.0, "sound": 2.0, "brittle": brittle, "noisy": noisy}[
            attempt.candidate.label
        ]

    lab, finalists = lab_of(loss, "base", "brittle", "sound", "noisy")
    confirmation = Confirmation(lab, finalists, range(12))
    confirmation.run()
    assert confirmation.winner.label == "sound"


def test_another_decay_must_beat_the_rule_s_own_at_the_same_budget():
    def loss(attempt):
        return 1.0 + (attempt.tuned["weight_decay"] != 0.01)

    lab, candidates = lab_of(loss, "base", weight_decay=0.01)
    # No time for the round of rates at half of the budget, which would have given that loss.
    refused = iter([True])
    lab.cost = lambda asked: 1e10 * any(a.seed == SEEDS[2] and next(refused, False) for a in asked)
    [finalist] = Race(lab).run(candidates)
    assert finalist.tuned == {"weight_decay": 0.01}


def test_a_faster_rule_gets_more_steps_even_in_the_shortest_trials():
    lab, candidates = lab_of(lambda attempt: 1 / attempt.steps, "plain", "fast")
    lab.baseline_steps, candidates[1].timings = 48, [(0.5, 10**6)]
    race = Race(lab)
    race.run(candidates)
    assert {x.label: x.steps for x in race.points if x.share == 1 / 8} == {"plain": 16, "fast": 32}


def test_a_crowded_race_narrows_at_each_budget():
    """Every rule is within `min_effect` of the next, so none is dropped for being behind."""
    labels = [str(number) for number in range(30)]
    lab, candidates = lab_of(lambda attempt: 2 - int(attempt.candidate.label) / 1e4, *labels)
    race = Race(lab)
    finalists = race.run(candidates)
    assert Counter(x.share for x in race.points) == {1 / 8: 30, 1 / 4: 30, 1 / 2: 16, 1: 5}
    assert [each.label for each in finalists] == ["0", "29", "28", "27"]


def test_a_rule_that_is_fourth_at_half_of_the_budget_can_win():
    def loss(attempt):
        label, whole = attempt.candidate.label, attempt.seed == SEEDS[3]
        return 1.5 if label == "4" and whole else 2 + int(label) / 1e3

    lab, candidates = lab_of(loss, *"51234")
    assert Race(lab).run(candidates)[1].label == "4"


def test_a_rule_that_fails_does_not_send_the_ranking_back_to_a_shorter_budget():
    def loss(attempt):
        number, first = int(attempt.candidate.label), attempt.seed == SEEDS[0]
        if number == 1 and not first:
            return None
        return 2 + number / 1e4 - (number == 14 and not first) / 10

    lab, candidates = lab_of(loss, *map(str, range(15)))
    assert Race(lab).run(candidates)[1].label == "14"
    assert "diverged" in lab.dropped[candidates[1]]


def test_the_promise_of_untried_variants_does_not_displace_the_leader():
    def loss(attempt):
        label = attempt.candidate.label
        return 4 - 0.3 * math.log(attempt.steps) - 0.05 * (label == "best") + 0.15 * ("/" in label)

    labels = ["base", "best", *(x for rule in "abcdef" for x in (rule, f"{rule}/bf16"))]
    lab, candidates = lab_of(loss, *labels)
    for variant in candidates[3::2]:
        variant.rule, variant.timings = variant.label[0], [(2 / 3, 10**6)]
    assert Race(lab).run(candidates)[1].label == "best"
