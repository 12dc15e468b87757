from types import SimpleNamespace

import numpy as np
import pytest
from support.results import HOST, OTHER_HOST, cell, read, repeats, result, write

from optlab.analysis.entry import Entry
from optlab.analysis.gate import Limits, compare
from optlab.analysis.rows import cell_row
from optlab.analysis.sample import Sample, Scatter
from optlab.schema.trial import Choice, Setting

A = cell("a")


@pytest.fixture
def gate(tmp_path):
    def run(old, new, **record):
        before, after = write(tmp_path / "old", old), write(tmp_path / "new", new, **record)
        return compare(read(before), read(after), Limits())

    return run


@pytest.mark.parametrize("seeds", [1, 2, 3])
@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({}, None),
        ({"seconds": 0.012}, "20.0% slower"),
        ({"seconds": 0.0104}, None),
        ({"seconds": 0.005}, None),
        ({"seconds": 0.02, "samples_per_step": 32}, None),
        ({"peak": 1_030_000_000}, "peak memory grew from 1.00 GB to 1.03 GB"),
        ({"peak": 1_020_000_000}, None),
        ({"losses": 2.02}, "the loss rose from 2.000 to 2.020"),
        ({"losses": 2.01}, None),
        ({"status": "oom", "reason": "full"}, "was ok, and is oom"),
        ({"status": "unavailable", "reason": "no GPU"}, "was ok, and is unavailable"),
    ],
)
def test_a_change_fails_only_beyond_its_threshold(gate, seeds, change, fault):
    new = change | {"losses": [change.get("losses", 2.0)] * seeds}
    outcome = gate(repeats(A, [2.0] * seeds), repeats(A, **new))
    assert outcome.passed == (fault is None)
    assert fault is None or fault in outcome.matches[0].regressions[0]


@pytest.mark.parametrize(
    "new",
    [
        repeats(A, seconds=[0.009, 0.016, 0.011]),
        repeats(A, [2.4, 1.9, 2.3]),
        [result(A, seconds=0.012, blocks=[(10, 0.1)] * 4 + [(10, 0.2)])],
    ],
    ids=["seeds-speed", "seeds-loss", "blocks"],
)
def test_a_change_inside_the_noise_passes_with_a_note(gate, new):
    outcome = gate(repeats(A)[: len(new)], new)
    assert outcome.passed
    assert any("within the noise" in note for note in outcome.notes)


def test_drift_of_the_baseline_counts_as_noise_for_other_cells(gate):
    others = [r for name in "bcdefghijklm" for r in repeats(cell(name))]
    drifted = result(A, seconds=0.013, purpose="control")
    slower = [*repeats(A), *others[3:], *repeats(cell("b"), seconds=0.012), drifted]
    outcome = gate([*repeats(A), *others], slower)
    assert outcome.passed
    assert "control" in outcome.matches[1].checks["step_seconds"].noise_from


def test_speed_is_not_compared_across_hardware_and_loss_still_is(gate):
    outcome = gate([result(A)], [result(A, seconds=1.0, loss=2.5, host=OTHER_HOST)])
    assert [text.split(" rose")[0] for text in outcome.matches[0].regressions] == ["the loss"]
    assert "step_seconds" not in outcome.matches[0].checks
    assert outcome.notes[0].startswith("Speed is not compared across hardware")
    assert {"what": "hardware", "old": HOST.hardware, "new": OTHER_HOST.hardware} in outcome.changes


def test_cells_match_across_versions_and_settings_and_the_changes_show(gate):
    changed = cell("a", steps=200, versions={"torch": "2.14.0"})
    outcome = gate([result(A), result(cell("gone"))], [result(changed), result(cell("new"))])
    assert (len(outcome.matches), outcome.removed, outcome.added) == (1, ["gone"], ["new"])
    assert [tuple(change.values()) for change in outcome.changes] == [
        ("torch", "2.13.0", "2.14.0"),
        ("train.steps", "100", "200"),
    ]


def test_an_unfinished_run_does_not_pass(gate):
    outcome = gate([result(A), result(cell("b"))], [result(A)], cells=[A, cell("b")])
    assert outcome.matches[1].regressions == ["was ok, and is not run"]


def simulated(rng, cells, seeds, slowdown=0.0, process_noise=0.02):
    """A run whose processes differ by `process_noise`, and whose eight blocks by 3%."""
    entries = []
    for index in range(cells):
        samples = []
        for seed in range(seeds):
            mean = (1 + slowdown * (index == 0)) * np.exp(rng.normal(0, process_noise))
            times = mean * np.exp(rng.normal(0, 0.03, 8))
            scatter = Scatter(8, times.std(ddof=1) / times.mean() / 8**0.5, 0)
            samples.append(Sample(seed=seed, step_seconds=times.mean(), scatter=scatter))
        naming = {"label": "", "id": str(index), "group": "", "slot": (), "source": ""}
        entries.append(Entry(**naming, names={}, samples=samples))
        entries[-1].row = cell_row(entries[-1])
        entries[-1].names = {"workload": "", "device": "cpu"}
    return SimpleNamespace(entries=entries, not_run=[])


def failure_rate(cells, seeds, slowdown, runs=200, process_noise=0.02):
    rng = np.random.default_rng(0)
    pairs = (
        [simulated(rng, cells, seeds, planted, process_noise) for planted in (0, slowdown)]
        for _ in range(runs)
    )
    return np.mean([not compare(old, new, Limits()).passed for old, new in pairs])


@pytest.mark.parametrize("seeds", [1, 3])
def test_simulated_reruns_pass_and_a_planted_slowdown_fails(seeds):
    assert failure_rate(4, seeds, 0.0) <= 0.06
    assert failure_rate(4, seeds, 0.2) >= 0.95


@pytest.mark.parametrize(
    ("old", "new", "fails"),
    [
        ([0.1] * 3, [0.6, 1.0, 2.9], True),
        ([2.0, 2.1], [2.2, 9.0], True),
        ([2.0, 2.1, 2.2], [2.05, 2.2, 3.5], True),
        ([1.0, 1.001, 0.999], [1.0, 1.001, 50.0], True),
        ([1e-5] * 3, [2e-5] * 3, True),
        ([400.0], [400.5], False),
        ([400.0], [403.0], True),
        ([-2.0], [-1.9], True),
        ([2.0, 2.1, 2.2], [2.012, 2.115, 2.3], False),
        ([1.0] * 3, [1.3, 0.8, 1.2], False),
    ],
)
def test_a_loss_fails_at_any_scale_and_however_unevenly_it_rose(gate, old, new, fails):
    assert gate(repeats(A, old), repeats(A, new)).passed != fails


def test_uneven_damage_fails_without_shared_seeds(gate):
    new = [result(A, seed, loss=loss) for seed, loss in ((7, 3.0), (8, 4.0), (9, 60.0))]
    assert not gate(repeats(A), new).passed


def test_uneven_slowdowns_and_memory_growth_fail(gate):
    sizes = [(0.015, 2), (0.03, 3), (0.2, 30)]
    new = [result(A, seed, seconds=s, peak=n * 10**9) for seed, (s, n) in enumerate(sizes)]
    [match] = gate(repeats(A, [2.0] * 3), new).matches
    failed = {key for key, check in match.checks.items() if check.failed}
    assert failed == {"step_seconds", "peak_bytes", "state_bytes"}


def test_a_label_finds_its_partner_before_equal_content_does(gate):
    def named(label, lr):
        choice = Choice(axis="optimizer", name="adamw", label=label, options={"lr": lr})
        return cell(label, optimizer=choice)

    old = [result(named("main", 1), loss=0.1), result(named("ablation", 2), loss=2.0)]
    outcome = gate(old, [result(named("main", 2), loss=2.0)])
    assert (outcome.passed, outcome.removed) == (False, ["ablation"])


def test_a_renamed_cell_is_still_found_by_its_content(gate):
    renamed = A.replace(
        label="b", choices={"optimizer": A.choices["optimizer"].model_copy(update={"label": "b"})}
    )
    before = A.replace(choices={"optimizer": A.choices["optimizer"]})
    assert len(gate([result(before)], [result(renamed)]).matches) == 1


def test_changed_data_is_named_beside_a_loss_that_rose(gate):
    old, new = (result(A, loss=x, inputs={"data.csv": str(x), "m.py": "1"}) for x in (2.0, 3.0))
    outcome = gate([old], [new])
    assert (outcome.passed, "The data changed" in outcome.notes[-1]) == (False, True)


def loss_failure_rate(seeds, deviation, runs=1000, controls=False):
    """Reruns of one cell at a loss of 2, whose trials do not repeat exactly, as on a GPU."""

    def run(losses):
        samples = [Sample(seed=seed, val_loss=loss) for seed, loss in enumerate(losses)]
        entry = Entry(label="", id="", group="", slot=(), source="", names={}, samples=samples)
        if controls:
            entry.controls = [Sample(seed=n, val_loss=rng.normal(2, deviation)) for n in (0, 1)]
        entry.row, entry.names = cell_row(entry), {"workload": "", "device": "cpu"}
        return SimpleNamespace(entries=[entry], not_run=[])

    rng = np.random.default_rng(0)
    pairs = rng.normal(2, deviation, size=(runs, 2, seeds)).tolist()
    return np.mean([not compare(run(old), run(new), Limits()).passed for old, new in pairs])


def test_reruns_whose_losses_scatter_by_the_threshold_rarely_fail():
    assert loss_failure_rate(3, 0.01) <= 0.06


def test_control_trials_tell_scattered_reruns_from_uneven_damage(gate):
    assert loss_failure_rate(2, 0.05, controls=True) <= 0.06 < loss_failure_rate(2, 0.05)
    exact = repeats(A, [2.0, 2.1], purpose="control")
    assert not gate([*repeats(A, [2.0, 2.1]), *exact], repeats(A, [2.05, 2.4])).passed


def test_other_validation_samples_are_named_beside_a_loss_that_rose(gate):
    old, new = (result(A.with_train(eval_samples=n), loss=x) for n, x in ((64, 2.0), (32, 3.0)))
    assert "The data changed" in gate([old], [new]).notes[-1]


def test_a_cell_keeps_its_partner_when_a_setting_becomes_an_axis(gate):
    def sized(size):
        varied = {"batch_size": Setting(label=f"batch_size={size}", first=size == 8)}
        upgraded = cell("a", versions={"torch": "2.14.0"}).with_train(batch_size=size)
        return upgraded.replace(label=f"a {size}", varied=varied)

    outcome = gate([result(A)], [result(sized(8)), result(sized(16), loss=5.0)])
    assert (outcome.passed, outcome.removed, outcome.added) == (False, [], ["a 8"])


def test_a_loss_that_is_no_longer_measured_is_noted(gate):
    assert "no validation loss" in gate([result(A)], [result(A, loss=None)]).notes[-1]
