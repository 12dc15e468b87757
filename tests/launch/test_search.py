"""Whole searches on a line fit, with planted step times."""

import json
import shlex

import pytest
from support.command import optlab as command
from support.planted_speeds import WORKLOAD, InProcess
from support.results import read
from support.trials import host

from optlab.analysis.caveats import notes_on
from optlab.analysis.recommend import Recommendation
from optlab.analysis.searched import adopt
from optlab.analysis.units import read_duration
from optlab.config.suite import load_suite
from optlab.errors import InputError
from optlab.launch.search import complete_search
from optlab.plan.cells import expand
from optlab.plan.search.candidates import by_arithmetic, candidate_cells, rule_of
from optlab.plan.search.stages import Question
from optlab.report.search import Answer

# SGD's lr is capped, so that the loss goes on falling with the steps, and speed decides.
CAPPED = """
class Capped(Planted):
    def __init__(self, params, lr=0.001, seconds=0.0, best=0.01):
        import math
        super().__init__(params, lr, seconds)
        self.damping = 0.01 / lr * math.exp(-math.log10(lr / best) ** 2)

    def step(self, closure=None):
        for group in self.param_groups:
            for param in group["params"]:
                param.grad *= self.damping
        return super().step(closure)

class Brittle(Capped):
    def __init__(self, params, lr=0.001, seconds=0.0, best=0.01, on=0):
        super().__init__(params, lr, seconds, best)
        if torch.initial_seed() == on and lr != 0.001:
            raise RuntimeError("a bad seed")

class Fixed(torch.optim.Optimizer):
    def __init__(self, params, seconds=0.0, best=None):
        super().__init__(params, {})
        self.seconds = seconds

    def step(self, closure=None):
        spend(self.seconds)
        for param in self.param_groups[0]["params"]:
            param.data -= 0.02 * param.grad
"""


class Folder:
    def __init__(self, path):
        self.path, self.out = path, path / "out"
        (path / "line.py").write_text(WORKLOAD + CAPPED)

    def suite(self, **seconds):
        optimizers = [
            {"target": f"{self.path}/line.py:Capped", "label": label, "seconds": each, "best": 0.02}
            for label, each in seconds.items()
        ]
        train = {"steps": 48, "batch_size": 32, "schedule": {"warmup": 4}}
        workload = f"{self.path}/line.py:make"
        return {"workload": workload, "train": train, "matrix": {"optimizer": optimizers}}

    def search(self, suite, seconds=3600, equal_time=True, **settings):
        launcher = self.launcher = InProcess.at(self.out, **settings)
        complete_search(Question(seconds, None, equal_time), load_suite(suite), launcher)
        return Answer.of(self.out, read(self.out)).as_data()


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    """It is interrupted once, and then goes on."""
    folder = Folder(tmp_path_factory.mktemp("search"))
    folder.given = folder.suite(base=1.0, slow=4.0, quick=0.5)
    with pytest.raises(KeyboardInterrupt):
        folder.search(folder.given, most_trials=17)
    folder.before = folder.launcher.ran
    folder.answer = folder.search(folder.given)
    folder.after = folder.launcher.ran
    return folder


def test_the_same_rule_at_half_the_step_time_is_twice_as_fast(searched):
    answer = searched.answer
    assert (answer["winner"]["label"], answer["decided"]) == ("quick", True)
    assert answer["winner"]["lr"] == pytest.approx(0.02, rel=0.3)
    assert answer["speedup"] == pytest.approx(2, rel=0.1)
    assert answer["speedup_low"] < answer["speedup"] < answer["speedup_high"]
    assert answer["verdict"].startswith("Use quick, with lr")
    assert {row["label"] for row in answer["dropped"]} == {"slow"}
    assert "class Trainer" in answer["snippet"]


def test_a_model_without_embeddings_gets_no_trial_of_their_lr(searched):
    optimizers = [each.cell.choices["optimizer"] for each in searched.before + searched.after]
    assert not any("param_groups" in each.options for each in optimizers)


def test_a_resumed_search_repeats_no_trial(searched):
    ids = [trial.id for trial in searched.before + searched.after]
    assert len(ids) == len(set(ids)) == searched.answer["trials"]
    assert searched.search(searched.given) == searched.answer
    assert not searched.launcher.ran


def test_the_final_seeds_chose_nothing(searched):
    trials = searched.before + searched.after
    final = {trial.seed for trial in trials if trial.purpose == "measure"}
    first = next(index for index, trial in enumerate(trials) if trial.purpose == "measure")
    assert final.isdisjoint(trial.seed for trial in trials[:first] if trial.purpose == "tune")


def test_recommend_and_report_give_the_search_s_answer(searched):
    advice = json.loads(command("recommend", searched.out, "--format", "json")[1])
    assert advice == json.loads(json.dumps(searched.answer)) | {"other_groups": []}
    assert " ".join(command("report", searched.out)[1].split()).count(advice["verdict"]) == 1


def test_the_final_suite_has_the_finalists_and_no_other_cell(searched):
    [group] = read(searched.out).groups
    suite = load_suite(searched.answer["suite"])
    cells = expand(suite, host())
    assert set(suite.seeds) == next(e.seeds for e in group.entries if e.label == "quick")
    assert suite.train.seconds == pytest.approx(48, rel=0.01)
    for cell, entry in zip(cells, group.entries, strict=True):
        assert cell.with_train(steps=entry.cell.train.steps).id == entry.id


def test_a_search_that_left_candidates_untried_does_not_say_that_none_is_better(searched):
    [group] = read(searched.out).groups
    changes = {"winner": group.baseline.id, "speedup": None, "loss_gap": None, "cut_short": True}
    record = group.baseline.run.search.model_copy(update=changes)
    advice = adopt(Recommendation(group=group, objective="time", memory_bytes=None), record)
    assert "No other candidate was shown to beat it" in advice.verdict


@pytest.mark.parametrize(("limit", "typed"), [(24 * 10**9, "24.0GB"), (2**30, "1073741824B")])
def test_a_search_short_of_time_asks_for_time_within_the_same_memory(searched, limit, typed):
    [group] = read(searched.out).groups
    record = group.baseline.run.search.model_copy(update={"cut_short": True, "memory_bytes": limit})
    advice = adopt(Recommendation(group=group, objective="time", memory_bytes=None), record)
    assert f" --memory {typed} " in advice.next
    assert (advice.decided, "no time for" in advice.next_heading) == (True, True)
    for entry in group.entries:
        entry.samples, entry.tuning = entry.samples[:1], None
    assert sum("more --time" in note for note in notes_on(group)) == 2


def test_at_equal_steps_nothing_beats_the_same_rule(folder):
    answer = folder.search(folder.suite(base=1.0, quick=0.5), equal_time=False)
    assert (answer["winner"]["label"], answer["speedup"]) == ("base", 1.0)
    assert answer["verdict"].startswith("Keep the baseline")
    assert [row["label"] for row in answer["ties"]] == ["quick"]


def test_too_short_a_time_is_refused_at_the_start_and_the_time_it_names_is_kept(folder):
    suite = folder.suite(base=1.0, quick=0.5, **{f"other{n}": 0.9 + n / 100 for n in range(7)})
    with pytest.raises(InputError, match=r"--time: 120 s is too short.* 48 steps") as refusal:
        folder.search(suite, seconds=120)
    assert len(folder.launcher.ran) == 1
    seconds = read_duration(str(refusal.value).split("--time ")[-1].split()[0], "")
    answer = folder.search(suite, seconds=seconds)
    record = read(folder.out).entries[0].run.search
    assert 0.6 * seconds < record.seconds < 1.05 * seconds
    assert answer["winner"]["label"] == "quick"
    words = shlex.split(answer["next"])
    assert load_suite(words[2]).axes == load_suite(suite).axes
    assert read_duration(words[words.index("--time") + 1], "") >= 2 * seconds


def with_class(suite, place, name, **options):
    optimizer = suite["matrix"]["optimizer"][place]
    optimizer |= {"target": optimizer["target"].replace("Capped", name), **options}
    suite["train"]["steps"] = 16
    return suite


def test_an_optimizer_that_takes_no_lr_is_given_none(folder):
    answer = folder.search(with_class(folder.suite(base=1.0, fixed=1.0), 1, "Fixed"))
    assert answer["winner"]["label"] == "fixed"


def test_a_baseline_that_fails_on_a_final_seed_is_said_to(folder):
    answer = folder.search(with_class(folder.suite(base=1.0, slow=2.0), 0, "Brittle", on=1))
    assert (answer["winner"]["label"], answer["speedup"]) == ("slow", None)
    assert "The baseline, base, failed" in answer["verdict"]


def test_a_folder_with_no_winner_says_so_to_every_command(folder):
    suite = with_class(with_class(folder.suite(base=1.0, other=1.0), 0, "Brittle"), 1, "Brittle")
    assert folder.search(suite)["verdict"] == "No candidate trains."
    for name in ("report", "recommend"):
        assert "a bad seed" in " ".join(command(name, folder.out)[1].split())


@pytest.mark.parametrize("mode", [pytest.param("matrix", marks=pytest.mark.slow), "vary"])
def test_every_written_cell_is_a_finalist_or_has_a_reason(folder, mode):
    suite = with_class(folder.suite(base=1.0, quick=0.5), 0, "Capped")
    axes = {"update": ["after-backward", "in-backward"], "batch_size": [32, 16], "clip": [0]}
    suite[mode] = suite.pop("matrix") | axes
    suite["train"] = {"seconds": 16}
    answer = folder.search(suite)
    [group] = read(folder.out).groups
    told = {row["label"] for row in answer["dropped"]} | {entry.label for entry in group.entries}
    assert told == {cell.label for cell in expand(load_suite(suite), host())}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--time", "soon"], "--time: must be minutes"),
        (["--memory", "24"], "--memory: '24' has no unit"),
        (["--objective", "memory"], "--objective: a search takes time or loss"),
        (["measure=inference"], "inference': a search compares losses"),
        (["workload=[gpt,mlp]"], "mlp]': a search takes one workload"),
        (["matrix.steps=[1,2]"], "steps=[1,2]': a search chooses each cell's steps"),
    ],
)
def test_bad_input_is_refused(arguments, message, tmp_path):
    status, _, errors = command("search", *arguments, "--out", tmp_path / "out")
    assert (status, message in errors) == (2, True)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("30m", 1800), ("30 min", 1800), ("1h30m", 5400), (2, 120), ("0:01:30", 90)],
)
def test_durations(text, seconds):
    assert read_duration(text, "--time") == seconds


def test_curated_candidates_never_change_what_is_trained():
    cells = candidate_cells(load_suite({"workload": "gpt"}), host(), 1800, saves_memory=True)
    assert cells[0].label.startswith("adamw-fused")
    assert {(cell.labels["layers"], cell.labels["adapter"]) for cell in cells} == {
        ("plain", "none")
    }
    assert {cell.labels["checkpointing"] for cell in cells} == {"none", "recompute"}
    for alike in by_arithmetic(cells, host()):
        assert len({(cell.labels["optimizer"], cell.labels["precision"]) for cell in alike}) == 1


def test_fused_and_low_bit_forms_are_variants_of_one_rule():
    names = ["adamw", "adamw-fused", "compact-adamw", {"name": "adamw", "betas": [0.5, 0.9]}, "sgd"]
    cells = expand(load_suite({"workload": "gpt", "matrix": {"optimizer": names}}), host())
    rules = [rule_of(cell) for cell in cells]
    assert [rules.index(rule) for rule in rules] == [0, 0, 0, 3, 4]
