"""Which cells a report shows."""

import json

import pytest
from support.results import OTHER_HOST, cell, read, repeats, result, rows, write

import optlab
from optlab.analysis.comparison import read_comparison
from optlab.errors import InputError
from optlab.schema.trial import Setting


def test_cells_keep_the_order_and_labels_of_the_record(tmp_path):
    cells = [cell(name) for name in "cab"]
    write(tmp_path, [result(c) for c in cells], cells=[cells[0].replace(label="C"), *cells[1:]])
    assert list(rows(tmp_path)) == ["C", "a", "b"]


@pytest.mark.parametrize("change", [{"steps": 200}, {"versions": {"torch": "2.14.0"}}])
def test_a_later_run_supersedes_the_same_slot(tmp_path, change):
    write(tmp_path, repeats(cell("a"), [3.0, 3.0]))
    write(tmp_path, [result(cell("a", **change), loss=2.0)])
    assert [(row["val_loss"], row["seeds"]) for row in read(tmp_path).rows] == [(2.0, 1)]


def test_runs_pool_seeds_and_keep_cells_that_nothing_superseded(tmp_path):
    write(tmp_path, [result(cell("a"), 0, loss=2.0), result(cell("b"), 0)])
    write(tmp_path, [result(cell("a"), 1, loss=3.0)])
    found = rows(tmp_path)
    assert (found["a"]["val_loss"], found["a"]["seeds"], found["b"]["seeds"]) == (2.5, 2, 1)


def test_results_without_a_record_show_their_latest_version(tmp_path):
    stray = [result(cell("a", steps=50), loss=3.0), result(cell("a"), loss=2.0), result(cell("b"))]
    write(tmp_path, stray, record=False)
    assert [(r["label"], r["val_loss"]) for r in read(tmp_path).rows] == [("a", 2.0), ("b", 2.0)]


def test_tuning_and_control_trials_make_no_rows(tmp_path):
    others = [result(cell("a"), 0, loss=9.0, purpose="control"), result(cell("t"), purpose="tune")]
    write(tmp_path, [result(cell("a")), *others])
    assert [(row["label"], row["val_loss"]) for row in read(tmp_path).rows] == [("a", 2.0)]
    assert len(optlab.load(tmp_path, trials=True)) == 1


def test_what_has_not_run_is_named_and_never_ok(tmp_path):
    write(tmp_path, [result(cell("a"))], cells=[cell("a"), cell("b")], seeds=[0, 1])
    comparison = read(tmp_path)
    assert [row["label"] for row in comparison.rows] == ["a"]
    assert comparison.notes[0].startswith("Not run yet: b.")
    assert "Some seeds have not run yet: a." in comparison.groups[0].notes


def test_folders_merge_without_counting_a_trial_twice(tmp_path):
    first = write(tmp_path / "1", repeats(cell("a"), [2.0, 3.0]))
    second = write(tmp_path / "2", [result(cell("a"), 1, loss=3.0), result(cell("b"))])
    found = rows(first, second, first)
    assert (found["a"]["seeds"], found["a"]["val_loss"], len(found)) == (2, 2.5, 2)


def test_equal_labels_from_different_folders_are_told_apart(tmp_path):
    old = write(tmp_path / "old", [result(cell("a"))])
    new = write(tmp_path / "new", [result(cell("a", versions={"torch": "2.14.0"}))])
    assert list(rows(old, new)) == ["a (old)", "a (new)"]


def test_speed_is_compared_only_on_the_same_hardware(tmp_path):
    here = write(tmp_path / "1", [*repeats(cell("a")), *repeats(cell("b"), seconds=0.02)])
    there = [repeats(cell(name), seconds=0.001, host=OTHER_HOST) for name in "bc"]
    found = rows(here, write(tmp_path / "2", there[0] + there[1]))
    assert found["b (Test CPU, 1 thread)"]["speedup"] == pytest.approx(0.5)
    assert found["b (Other CPU, 1 thread)"]["step_seconds"] == 0.001
    assert (found["c"]["speedup"], found["c"]["loss_vs_baseline"]) == (None, "tie")


def test_a_refusal_elsewhere_does_not_fail_a_cell_that_ran(tmp_path):
    refused = write(tmp_path / "1", repeats(cell("a"), status="unavailable", reason="no GPU"))
    assert rows(refused, write(tmp_path / "2", [result(cell("a"))]))["a"]["status"] == "ok"


def test_a_damaged_file_is_named_and_hides_nothing_else(tmp_path):
    write(tmp_path, [result(cell("a"))])
    (tmp_path / "trials" / "cut.json").write_text('{"format": 1, "tri')
    warnings = []
    assert len(read_comparison([tmp_path], warnings.append).rows) == 1
    assert "cut.json" in warnings[0]


def test_a_folder_of_suites_points_at_them(tmp_path):
    write(tmp_path / "quick", [result(cell())])
    with pytest.raises(InputError, match=r"holds no results.*quick"):
        read(tmp_path)


def benchmark(name, mean, **extra):
    stats = {"mean": mean, "stddev": mean / 100, "iqr": mean / 100, "rounds": 25}
    return {"name": name, "fullname": f"b.py::{name}", "stats": stats, "extra_info": extra}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_pytest_benchmark_files_give_rows(tmp_path, encoding):
    ours = {"label": "sgd", "optimizer": "sgd", "state_bytes": 400, "bandwidth_share": 0.5}
    listed = [
        benchmark("test_step[adamw]", 0.02, state_bytes="many", remark={"any": "thing"}),
        benchmark("test_step[sgd]", 0.01, **ours),
        benchmark("test_parse", 1.0),
    ]
    path = tmp_path / "bench.json"
    path.write_text(json.dumps({"benchmarks": listed}), encoding=encoding)
    found = rows(path)
    assert {key: found["sgd"][key] for key in ours} == ours
    assert found["sgd"]["speedup"] == pytest.approx(2)
    assert found["test_step[adamw]"]["state_bytes"] is None
    assert found["test_parse"]["speed_vs_baseline"] == "baseline"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("workload: gpt", "neither a results folder"),
        ("[]", "no 'benchmarks' key"),
        ('{"benchmarks": []}', "holds no benchmarks"),
        ('{"benchmarks": [{"name": "a", "stats": {"mean": -1}}]}', "benchmarks.0.stats.mean"),
    ],
)
def test_other_files_are_refused_with_the_cause(tmp_path, text, cause):
    (tmp_path / "x.json").write_text(text)
    with pytest.raises(InputError, match=rf"x\.json: .*{cause}"):
        read(tmp_path / "x.json")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("val_loss", 1e308),
        ("val_loss", -1e200),
        ("tokens_per_step", 1e308),
        ("step_seconds", 1e-320),
        ("samples_per_step", 10**400),
    ],
    ids=lambda x: str(x)[:16],
)
def test_a_figure_that_no_trial_measures_marks_its_file_as_damaged(tmp_path, key, value):
    write(tmp_path, trials := repeats(cell("a"), [2.0, 2.0, 3.0]))
    path, warnings = tmp_path / "trials" / f"{trials[0].trial.id}.json", []
    stored = json.loads(path.read_text())
    (stored if key in stored else stored["timing"])[key] = value
    path.write_text(json.dumps(stored))
    [row] = read_comparison([tmp_path], warnings.append).rows
    assert (row["seeds"], row["val_loss"]) == (2, 2.5)
    assert [path.name in each and key in each for each in warnings] == [True]


def test_metrics_whose_sum_overflows_have_their_mean(tmp_path):
    scores = enumerate([1e308, 1.5e308])
    write(tmp_path, [result(cell("a"), seed, metrics={"score": x}) for seed, x in scores])
    assert rows(tmp_path)["a"]["score"] == pytest.approx(1.25e308)


def with_batch_axis(of, size):
    varied = {"batch_size": Setting(label=f"batch_size={size}", first=size == 16)}
    return of.with_train(batch_size=size).replace(label=f"{of.label} {size}", varied=varied)


@pytest.mark.parametrize("folders", [["one", "one"], ["one", "two"], ["two", "one"]])
@pytest.mark.parametrize("rivals", [["sgd"], []])
def test_a_cell_that_two_tables_share_is_the_baseline_of_both(tmp_path, folders, rivals):
    plain = [*repeats(cell()), *(r for x in rivals for r in repeats(cell(x), [3.0, 3.1, 3.2]))]
    write(tmp_path / folders[0], plain)
    sizes = [r for size in (16, 32) for r in repeats(with_batch_axis(cell(), size))]
    write(tmp_path / folders[1], sizes)
    found = rows(*(tmp_path / name for name in sorted(folders)))
    calls = {"adamw 16": "baseline", "adamw 32": "same"}
    calls |= {"adamw": "baseline", "sgd": "worse"} if rivals else {}
    assert {label: row["loss_call"] for label, row in found.items()} == calls


@pytest.mark.parametrize(("scale", "noted"), [(1.0, False), (1e-3, True)])
def test_a_call_that_format_1s_min_effect_would_change_is_noted(tmp_path, scale, noted):
    losses = {"a": [2.0, 2.1, 2.2], "b": [3.0, 3.1, 3.2]}
    scaled = [r for x, own in losses.items() for r in repeats(cell(x), [scale * y for y in own])]
    write(tmp_path, scaled, format=1, min_effect={"loss": 0.01})
    [group] = read(tmp_path).groups
    assert group.entries[1].row["loss_call"] == "worse"
    assert any("these calls hold: b (same)" in note for note in group.notes) == noted
