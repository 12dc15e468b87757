from types import SimpleNamespace

import numpy as np
import pytest
from support.results import HOST, OTHER_HOST, cell, read, repeats, result, write

from optlab.analysis.entry import Entry
from optlab.analysis.gate import Limits, compare
from optlab.analysis.rows import cell_row
from optlab.analysis.sample import Sample, Scatter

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
