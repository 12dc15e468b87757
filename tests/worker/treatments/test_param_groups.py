"""`param_groups` in suites: reading, tuning, and what a trial makes of it."""

import pytest
import torch
from support.ranked import run_ranked
from support.toys import toy
from support.trials import GPT, cell, host, trial

from optlab.config.suite import load_suite
from optlab.errors import InputError
from optlab.plan.cells import expand
from optlab.plan.memory import predict_all
from optlab.plan.tuning import studies_of, tuned_cells
from optlab.schema.result import Result
from optlab.worker.estimate.shapes import shapes_of

SHORT = {"steps": 4, "batch_size": 2, "eval_samples": 2, "eval_every": 0}
SMALL = GPT | {"depth": 2, "width": 32, "context": 8}
FASTER = {"embeddings": {"lr_scale": 10}}


def grouped(name, groups, **options):
    return {"target" if ":" in name else "name": name, "param_groups": groups, **options}


def ok(train=None, **axes):
    result = trial(SMALL, SHORT | (train or {}), **axes)
    assert result.status == "ok", result.reason
    return result


@pytest.mark.parametrize(
    ("name", "axes"),
    [
        ("compact-adamw", {"precision": "bf16-true", "train": {"clip": 0.1}}),
        ("adamw", {"precision": "bf16-master", "train": {"clip": 0.1}}),
        ("adamw", {"precision": {"name": "bf16-master", "flatten": True}}),
        ("muon", {"update": "in-backward"}),
        ("torch.optim:Adam", {"precision": {"name": "fp16-lean", "init_scale": 1}}),
    ],
)
def test_lr_scale_one_changes_no_bit_and_ten_changes_the_loss(name, axes):
    plain, one, ten = (
        ok(optimizer=grouped(name, groups), **axes)
        for groups in (None, {"embeddings": {"lr_scale": 1}}, FASTER)
    )
    assert (one.losses, one.val_loss) == (plain.losses, plain.val_loss)
    assert ten.val_loss != plain.val_loss
    assert ten.lr == plain.lr


def test_the_row_and_the_curve_keep_the_base_lr_when_every_group_is_scaled():
    plain, scaled = (ok(optimizer=grouped("adamw", x)) for x in (None, {"*": {"lr_scale": 4}}))
    assert scaled.losses == ok(optimizer={"name": "adamw", "lr": 4e-3}).losses
    assert scaled.lr == 1e-3
    assert scaled.curves["lr"] == plain.curves["lr"]


def test_the_evidence_lists_what_each_group_took():
    result = ok(optimizer=grouped("adamw", FASTER | {"positions": {"weight_decay": 0}}))
    first, second = (each for each in result.evidence if "group" in each.claim)
    assert first.claim == "the group embeddings with lr_scale=10"
    assert first.observed.endswith(": embedding.weight, positions.weight")
    assert second.observed == "0 tensors of 0 values"
    assert any("The group positions does nothing" in note for note in result.notes)
    assert result.details["param_groups"]["embeddings"] == ["embedding.weight", "positions.weight"]


def without_groups(groups, lr=0.1):
    return torch.optim.SGD([param for group in groups for param in group["params"]], lr)


def test_an_optimizer_that_drops_the_groups_is_inactive():
    result = trial(SMALL, SHORT, optimizer=grouped(f"{__file__}:without_groups", FASTER))
    assert result.status == "inactive"
    assert "did not keep lr" in result.reason


def test_a_pattern_that_matches_nothing_is_invalid():
    result = trial(SMALL, SHORT, optimizer=grouped("adamw", {"blocks.7.*": {"lr_scale": 2}}))
    assert result.status == "invalid"
    assert "param_groups.blocks.7.*: matches no parameter" in result.reason


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("q-galore", {"rank": 2, "update_proj_gap": 2, "proj_bits": 8}),
        ("compact-adamw", {"state_bits": 4}),
        ("sgd", {"momentum": 0}),
    ],
)
def test_evidence_and_predicted_memory_follow_a_groups_options(name, options):
    optimizers = [name, grouped(name, {"blocks.0.*": options})]
    cells = [cell(SMALL, SHORT, optimizer=each) for each in optimizers]
    plain, predicted = predict_all(cells, shapes_of)
    measured = ok(optimizer=optimizers[1]).memory.state_bytes
    assert predicted.state_bytes == pytest.approx(measured, rel=0.02)
    assert predicted.state_bytes < 0.95 * plain.state_bytes


def test_labels_and_ids_tell_groups_and_their_order_apart():
    head = {"head": {"lr_scale": 2}}
    optimizers = [grouped("adamw", groups) for groups in ({}, FASTER | head, head | FASTER)]
    cells = expand(load_suite({"workload": GPT, "matrix": {"optimizer": optimizers}}), host())
    choices = [each.choices["optimizer"] for each in cells]
    assert [each.label for each in choices[:2]] == [
        "adamw",
        "adamw embeddings.lr_scale=10 head.lr_scale=2",
    ]
    assert choices[0].id == cell(optimizer="adamw").choices["optimizer"].id
    assert len({each.id for each in choices}) == 3
    assert not any(each.twin for each in choices)


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("name: adamw", "head: {lr_scal: 2}", "head.lr_scal: unknown key. Did you mean 'lr_scale'"),
        ("name: adamw", "head: {betas: 0.9}", "head.betas: needs 2 values"),
        ("name: adamw", "head: {lr_scale: '0,5'}", "head.lr_scale: '0,5' has a comma"),
        ("name: adamw", "head: 10", "head: must be a mapping"),
        ("name: prodigy", "head: {lr_scale: 2}", "head.lr_scale: prodigy finds one step size"),
        (f"target: {__file__}:without_groups", "head: {eps: 1}", "head.eps: unknown key"),
    ],
)
def test_a_bad_group_is_named_with_its_file_line_and_key(tmp_path, name, line, message):
    (path := tmp_path / "suite.yaml").write_text(
        f"workload: gpt\nmatrix:\n  optimizer:\n  - {name}\n    param_groups:\n      {line}\n"
    )
    with pytest.raises(InputError, match=f"yaml:6: matrix.optimizer.0.param_groups.{message}"):
        load_suite(path)


def with_its_own(groups, param_groups, model):
    assert (param_groups, model) == ({"mine": {"x": 1}}, "small")
    return torch.optim.SGD(groups)


def test_a_users_own_arguments_of_those_names_still_reach_it():
    ok(optimizer=grouped(f"{__file__}:with_its_own", {"mine": {"x": 1}}, model="small"))


@pytest.mark.parametrize(
    "options",
    [
        ["embeddings.lr_scale"],
        ["param_groups.embeddings.lr_scale"],
        {"embeddings.lr_scale": [1, 10, 100]},
        {"param_groups": {"embeddings": {"lr_scale": [10, 1]}}},
    ],
)
def test_tuning_finds_the_best_lr_scale(options):
    optimizers = ["adamw", grouped("sgd", {"head": {"momentum": 0}}), "prodigy"]
    tune = {"options": options}
    suite = load_suite({"workload": GPT, "matrix": {"optimizer": optimizers}, "tune": tune})
    cells = expand(suite, host())
    studies = studies_of(cells, suite.tune, [0], host())

    def result(planned):
        groups = planned.cell.choices["optimizer"].options.get("param_groups", {})
        scale = groups.get("embeddings", {}).get("lr_scale", 1)
        return Result(trial=planned, status="ok", val_loss=1 + abs(scale - 10) / scale)

    for study in studies:
        while trials := study.next_trials():
            study.record([result(each) for each in trials])
    tuned, _ = tuned_cells(cells, studies)
    found = [each.choices["optimizer"].options.get("param_groups") for each in tuned]
    assert found[0]["embeddings"]["lr_scale"] == pytest.approx(10, rel=0.1)
    assert found[1:] == [{"head": {"momentum": 0}} | found[0], None]


@pytest.mark.parametrize("name", ["embeddings.lr_scal", "lr_scale"])
def test_tuning_a_misnamed_group_option_is_refused(name):
    with pytest.raises(InputError, match=r"(Did you mean '|Choose from: )embeddings\.lr_scale"):
        load_suite({"workload": GPT, "tune": {"options": [name]}})


@pytest.mark.slow
def test_groups_act_under_fsdp2_and_deepspeed_as_in_one_process():
    pytest.importorskip("deepspeed")
    optimizer = grouped("sgd", {"bias": {"lr_scale": 4}, "0.weight": {"momentum": 0}}, lr=0.02)
    ways = {"fsdp2": "fsdp2"} | {f"zero{x}": {"name": "deepspeed", "stage": x} for x in (2, 3)}
    model, train = toy("regression"), SHORT | {"batch_size": 4}
    ran = run_ranked(
        {k: cell(model, train, parallel=x, optimizer=optimizer) for k, x in ways.items()}
    )
    alone, plain = (
        trial(model, train | {"batch_size": 8}, optimizer=optimizer | more)
        for more in ({}, {"param_groups": None})
    )
    assert alone.losses != pytest.approx(plain.losses, rel=1e-4)
    for result in ran.values():
        assert (result.status, result.lr) == ("ok", 0.02), result.reason
        assert result.losses == pytest.approx(alone.losses, rel=1e-5)
