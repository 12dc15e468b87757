import ast
import dataclasses

import pytest
import torch
from support import results, snippet_model
from support.trials import host

from optlab import catalog
from optlab.analysis.recommend import recommend
from optlab.analysis.snippet import snippet
from optlab.config.suite import load_suite
from optlab.plan.cells import expand
from optlab.report.advice import code_for
from optlab.schema.trial import Choice, Trial
from optlab.worker.process.outcome import run_trial
from optlab.worker.process.recorder import TrialContext
from optlab.worker.train.batches import sample_order

CPU = torch.device("cpu")
SEED = 3
WSD = {"name": "wsd", "warmup": 2, "decay": 0.5, "min_ratio": 0.1}
OWN = {"lr": 0.05, "note": '\'); raise SystemExit(\'\n"""'}
WINNERS = {
    "plain": {},
    "bf16-clipped": {"precision": "bf16-mixed", "train": {"clip": 0.5, "schedule": WSD}},
    "fp16-skips": {
        "precision": {"name": "fp16-mixed", "init_scale": 2.0**20},
        "train": {"clip": 0.5, "accumulation": 2},
    },
    "bf16-true": {"precision": "bf16-true", "optimizer": "compact-adamw"},
    "schedule-free": {"optimizer": "schedulefree-adamw", "train": {"schedule": {"warmup": 3}}},
    "prodigy": {"optimizer": "prodigy"},
    "muon": {"optimizer": "muon"},
    "galore": {"optimizer": {"name": "galore-adamw", "rank": 4, "update_proj_gap": 3}},
    "q-galore": {"optimizer": {"name": "q-galore", "rank": 4, "update_proj_gap": 3}},
    "master": {"precision": "bf16-master", "optimizer": "schedulefree-adamw"},
    "master-skips": {
        "precision": {"name": "fp16-master", "init_scale": 2.0**20},
        "train": {"clip": 0.5},
    },
    "lean": {"precision": "fp16-lean"},
    "in-backward": {"update": "in-backward", "precision": "bf16-master"},
    "lora": {"adapter": {"name": "lora", "cast_frozen": True}, "precision": "bf16-mixed"},
    "qlora": {"adapter": "lora", "layers": "nf4", "checkpointing": "recompute"},
    "qat": {"layers": {"name": "qat-int8", "bits": 4, "start_step": 4}},
    "bitnet": {"layers": {"name": "bitnet", "exclude": ["up"]}},
    "embedding": {"layers": "bnb-embedding", "optimizer": "adamw-8bit"},
    "fp8": {"precision": "fp8-ao"},
    "compiled": {"compile": "aot-eager"},
    "own-module": {"optimizer": {"target": "support.snippet_model:Descent", **OWN}},
    "own-file": {"optimizer": {"target": f"{snippet_model.__file__}:Descent", **OWN}},
    "own-schedule-free": {"optimizer": {"target": "schedulefree:AdamWScheduleFree", "lr": 0.01}},
}


def cell_of(train=None, **axes):
    suite = {
        "workload": {"target": "support.snippet_model:make"},
        "train": {"steps": 10, "batch_size": 16, "eval_batch_size": 64, "eval_every": 0}
        | (train or {}),
        "matrix": {axis: [value] for axis, value in axes.items()},
    }
    return expand(load_suite(suite), host())[0]


def train_by_hand(code):
    names = {}
    exec(code, names)
    torch.manual_seed(SEED)
    workload = snippet_model.make()
    seed = {"seed": SEED} if "seed=0" in code else {}
    trainer = names["Trainer"](workload.model, snippet_model.loss, **seed)
    order = sample_order(64, SEED)

    def batch():
        return workload.train[[next(order) for _ in range(names["BATCH_SIZE"])]]

    losses = [
        trainer.step(*(batch() for _ in range(names["ACCUMULATION"]))).item()
        for _ in range(names["STEPS"])
    ]
    with trainer.evaluating():
        return losses, trainer.loss(workload.val[:]).item()


@pytest.mark.parametrize("kind", WINNERS)
def test_the_winners_code_gives_the_winners_loss(kind, tmp_path):
    cell = cell_of(**WINNERS[kind])
    for choice in cell.choices.values():
        for need in choice.needs:
            if reason := need.unmet_reason(host()):
                pytest.skip(reason)
    measured = run_trial(TrialContext(Trial(cell=cell, seed=SEED), host(), CPU, scratch=tmp_path))
    assert measured.status == "ok", measured.reason
    if kind.endswith("skips"):
        assert measured.figures["skipped_steps"] > 0
    [group] = results.read(results.write(tmp_path / "out", [measured])).groups
    advice = recommend(group)
    losses, val_loss = train_by_hand(code_for(advice))
    assert losses == pytest.approx(measured.losses, abs=1e-6)
    assert val_loss == pytest.approx(advice.winner.row["val_loss"], abs=1e-6)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_code_for_cuda_graphs_keeps_its_values_out_of_their_memory(accumulation, monkeypatch):
    marks = []
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr(torch.compiler, "cudagraph_mark_step_begin", lambda: marks.append(1))
    cell = cell_of({"accumulation": accumulation}, compile="cudagraphs")
    code = snippet(cell.replace(device="cuda")).replace("'cuda'", "'cpu'")
    assert ("loss.detach().clone()" if accumulation == 1 else "zeros_like(param)") in code
    assert train_by_hand(code) == train_by_hand(snippet(cell))
    assert len(marks) == 10 * accumulation


def test_techniques_that_leave_the_loss_alone_are_still_set_up():
    code = snippet(cell_of(compile="aot-eager", checkpointing="recompute", update="in-backward"))
    assert "torch.compile(loss_fn, backend='aot_eager')" in code
    assert "optlab.nn.checkpoint_blocks(model" in code
    assert "optlab.optim.InBackward(groups, make)" in code
    assert "precision('high')" in snippet(cell_of(precision="tf32"))


@pytest.mark.parametrize("axis", catalog.AXES)
def test_every_technique_gives_valid_python_that_differs_from_the_default(axis):
    codes = [snippet(results.cell(**{axis: name})) for name in catalog.techniques(axis)]
    for code in codes:
        compile(code, "snippet", "exec")
        assert axis == "parallel" or "NOT INCLUDED" not in code
    assert len(set(codes)) == len(codes)


def test_a_technique_without_a_recipe_is_named_and_not_passed_over(monkeypatch):
    known = catalog.techniques("layers")
    plugin = dataclasses.replace(known["plain"], name="sparse")
    monkeypatch.setitem(known, "sparse", plugin)
    assert "NOT INCLUDED, so add it: layers 'sparse'" in snippet(results.cell(layers="sparse"))


def test_a_technique_that_is_no_longer_installed_gives_a_comment():
    code = snippet(results.cell(optimizer=Choice(axis="optimizer", name="gone", label="gone")))
    assert code.startswith("# There is no code")


@pytest.mark.parametrize("label", ["x\nran = True\r#\x00", "coding: unicode_escape\nran = True #"])
def test_a_label_cannot_add_code(label):
    names = {}
    exec(snippet(results.cell(label)).encode(), names)  # bytes, as Python reads a saved file
    assert "Trainer" in names
    assert "ran" not in names


@pytest.mark.parametrize("axis", catalog.AXES)
def test_no_stored_option_can_add_code(axis):
    code = "float32), ran(), (1"
    for name, technique in catalog.techniques(axis).items():
        for key in {*technique.options, *technique.fixed, "autocast", "weights", code}:
            choice = Choice(axis=axis, name=name, label=name, options={key: code})
            tree = ast.parse(snippet(results.cell(**{axis: choice})))
            assert "ran" not in {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
