"""The code of `recommend --for`, run in the real libraries against its trial's stored losses."""

import ast
import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import frameworks, results, snippet_model, tiny_hub, trials
from support.command import optlab as command
from support.frameworks import RUNNERS
from support.snippets import COMBINATIONS, SEED, cell_of, measure, runnable_cell, techniques

import optlab
from optlab import catalog
from optlab.analysis.snippet import write_snippet
from optlab.schema.settings import Train
from optlab.schema.trial import Choice

pytest.importorskip("transformers")
lightning = pytest.importorskip("lightning")

SAM = {"target": "pytorch_optimizer:SAM", "base_optimizer": "AdamW", "lr": 0.01}
WINNERS = {name: axes for name, axes in COMBINATIONS.items() if name != "as-written"} | {
    "chunked": {"cross_entropy": "chunked", "precision": "bf16-mixed"},
    "whole-graph": {
        "compile": {"name": "aot-eager", "fullgraph": True},
        "cross_entropy": "chunked",
    },
    "lean-skips": {
        "precision": {"name": "fp16-lean", "init_scale": 2.0**20},
        "train": {"accumulation": 2},
    },
    "fused-clipped": {
        "optimizer": "compact-adamw",
        "precision": {"name": "fp16-mixed", "init_scale": 256},
        "train": {"clip": 0.1},
    },
    "second-order": {"optimizer": {"target": "support.snippet_model:SecondOrder"}},
}
BY_DEFAULT = ("bf16-clipped", "master-skips", "fp16-skips")
LANGUAGE_MODELS = {
    "lora": {"adapter": "lora", "cross_entropy": "chunked", "checkpointing": "recompute"},
    "muon": {"optimizer": "compact-muon", "train": {"clip": 1.0, "schedule": "linear"}},
    "accumulated": {"optimizer": "schedulefree-adamw", "train": {"accumulation": 2}},
    "qlora": {"adapter": "lora", "layers": "nf4", "optimizer": "adamw-8bit"},
    "in-backward": {"optimizer": "compact-adamw", "update": "in-backward"},
    "compiled": {"compile": "aot-eager", "optimizer": "galore-adamw"},
}


def cases(names, by_default=()):
    return [pytest.param(x, marks=[pytest.mark.slow] * (x not in by_default)) for x in names]


def assert_follows_its_trial(framework, cell, folder, tolerance=1e-5, **more):
    measured, code = measure(cell, folder, framework)
    losses, val_loss = RUNNERS[framework](code, cell, SEED, folder / "run", **more)
    assert losses == pytest.approx(measured.losses, abs=tolerance)
    assert val_loss == pytest.approx(measured.val_loss, abs=tolerance)
    return measured, code


@pytest.fixture(params=RUNNERS)
def framework(request):
    return request.param


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPTLAB_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize("kind", cases(WINNERS, BY_DEFAULT))
def test_a_winner_follows_its_trial(framework, kind, tmp_path):
    measured, _ = assert_follows_its_trial(framework, cell_of(**WINNERS[kind]), tmp_path)
    assert not kind.endswith("skips") or measured.figures["skipped_steps"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(("axis", "name"), [(axis, entry.name) for axis, entry in techniques()])
def test_every_technique_follows_its_trial(framework, axis, name, tmp_path):
    assert_follows_its_trial(framework, runnable_cell(axis, name), tmp_path)


def chats(folder, equal):
    """Answers of unequal length give the micro-batches unequal counts of tokens."""
    answers = (f"{at:03}" + "!" * (0 if equal else at % 9) for at in range(40))
    records = [{"messages": tiny_hub.chat("say", answer)} for answer in answers]
    return tiny_hub.write_lines(folder / "chats.jsonl", records)


def hf_cell(workload, train=None, **axes):
    train = {"steps": 8, "eval_every": 0, "eval_samples": None} | (train or {})
    return trials.cell({"name": "hf", "context": 48, **workload}, train, **axes)


@pytest.mark.parametrize("kind", cases(LANGUAGE_MODELS, ["lora"]))
def test_a_language_model_follows_its_trial(framework, kind, tmp_path, cache):
    data = chats(tmp_path, equal=framework == "lightning" and kind == "accumulated")
    workload = {"model": tiny_hub.llama(tmp_path / "model"), "data": data}
    cell = hf_cell(workload, **LANGUAGE_MODELS[kind])
    measured, _ = assert_follows_its_trial(framework, cell, tmp_path, 1e-4)
    assert measured.losses[-1] < measured.losses[0] - 0.01


@pytest.mark.slow
def test_a_quantized_checkpoint_follows_its_trial(framework, tmp_path, cache):
    import transformers

    folder = tiny_hub.llama(tmp_path / "model")
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True)
    load = transformers.AutoModelForCausalLM.from_pretrained
    load(folder, quantization_config=settings, device_map="cpu").save_pretrained(folder)
    cell = hf_cell({"model": folder, "data": chats(tmp_path, equal=False)}, adapter="lora")
    assert_follows_its_trial(framework, cell, tmp_path, 1e-4)


def test_the_micro_batches_of_a_classifier_are_averaged(framework, tmp_path, cache):
    """Trainer by itself adds them up, since BERT accepts `num_items_in_batch` and ignores it."""
    data = tiny_hub.write_lines(tmp_path / "reviews.jsonl", tiny_hub.reviews())
    config = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    workload = {"model": tiny_hub.bert(tmp_path / "model"), "data": data, "config": config}
    cell = hf_cell(workload | {"task": "classification"}, {"accumulation": 2}, optimizer="sgd")
    assert_follows_its_trial(framework, cell, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["schedule-free", "master-skips", "lora", "in-backward"])
def test_a_run_resumes_from_the_frameworks_own_checkpoint(framework, kind, tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint

    cell, run = cell_of(**WINNERS[kind]), tmp_path / "run"
    if framework == "trainer":
        saving, saved = {"save_steps": 6}, run / "checkpoint-6"
    else:
        saving = {"callbacks": ModelCheckpoint(run, "saved", every_n_train_steps=6)}
        saved = run / "saved.ckpt"
    measured, code = assert_follows_its_trial(framework, cell, tmp_path, **saving)
    _, val_loss = RUNNERS[framework](code, cell, SEED, tmp_path / "again", resume=str(saved))
    assert val_loss == pytest.approx(measured.val_loss, abs=1e-5)


def test_a_schedule_free_run_evaluates_and_saves_its_averaged_weights(framework, tmp_path):
    from safetensors.torch import load_file

    cell, run = cell_of(**WINNERS["schedule-free"]), tmp_path / "run"
    measured, _ = assert_follows_its_trial(framework, cell, tmp_path, every=3)
    workload = snippet_model.make()
    if framework == "trainer":
        workload.model.load_state_dict(load_file(run / "checkpoint-10" / "model.safetensors"))
        saved_loss = measured.val_loss
    else:
        [saved] = run.glob("checkpoints/*step=9.ckpt")  # It saves when it evaluates.
        weights = torch.load(saved)["state_dict"]
        torch.nn.ModuleDict({"model": workload.model}).load_state_dict(weights)
        thirds, _ = measure(cell.with_train(eval_every=3), tmp_path / "thirds")
        saved_loss = thirds.curves["val_loss"].values[3]
    loss = workload.loss(workload.model, workload.val[:])
    assert loss.item() == pytest.approx(saved_loss, abs=1e-5)


@pytest.mark.slow
def test_ddp_follows_its_trial(framework, tmp_path):
    suite = {"workload": "support.snippet_model:make", "seeds": [0]}
    suite |= {"train": {"steps": 8, "clip": 0.5}, "matrix": {"parallel": ["ddp"]}}
    [val_loss] = optlab.run(suite, tmp_path / "out")["val_loss"]
    [entry] = results.read(tmp_path / "out").entries
    (tmp_path / "cell.json").write_text(entry.cell.model_dump_json())
    _, code, _ = command("recommend", tmp_path / "out", "--for", framework, "--format", "python")
    (tmp_path / "winner.py").write_text(code)
    ranks = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    words = [*ranks * (framework == "trainer"), "-m", frameworks.__name__, framework, tmp_path]
    path = os.pathsep.join([str(Path(frameworks.__file__).parents[1]), *sys.path])
    subprocess.run([sys.executable, *words], env=os.environ | {"PYTHONPATH": path}, check=True)
    assert float((tmp_path / "val_loss").read_text()) == pytest.approx(val_loss, abs=1e-5)


@pytest.mark.parametrize(
    "optimizer", cases([{"target": "torch.optim:LBFGS", "lr": 0.05, "max_iter": 3}, SAM]), ids=str
)
def test_a_closure_follows_its_trial_or_is_refused(framework, optimizer, tmp_path):
    cell = cell_of({"clip": 0.5 if optimizer is SAM else 0}, optimizer=optimizer)
    if framework == "lightning":
        assert_follows_its_trial(framework, cell, tmp_path)
        cell = cell.with_train(accumulation=2)
    _, code = measure(cell, tmp_path / "refused", framework)
    assert code.startswith("# There is no code")
    assert "closure" in code


def test_a_model_that_is_a_lightning_module_can_log(tmp_path):
    class Own(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch, batch_idx):
            self.log_dict({"training": float(self.training)})
            return self.layer(batch).square().mean()

    names = {}
    exec(write_snippet(results.cell(steps=2, optimizer="sgd"), framework="lightning").code, names)
    trainer = names["make_trainer"](default_root_dir=tmp_path, logger=False)
    module = names["Module"](Own(), lambda model, batch: model.training_step(batch, 0))
    loader = torch.utils.data.DataLoader(torch.ones(4, 2), 2)
    trainer.fit(module, loader, loader)
    assert trainer.logged_metrics["training"] == 1


@pytest.mark.parametrize("axis", catalog.AXES)
def test_every_technique_changes_the_code_and_only_sharding_is_left_out(framework, axis):
    cells = {name: results.cell(**{axis: name}) for name in catalog.techniques(axis)}
    written = {name: write_snippet(cell, framework=framework) for name, cell in cells.items()}
    for name, each in written.items():
        compile(each.code, "snippet", "exec")
        assert ("so add it" in each.code) == (name in ("fsdp2", "deepspeed"))
    assert len({each.code for each in written.values()}) == len(written)


def test_every_training_setting_changes_the_code(framework):
    others = {"steps": 7, "batch_size": 3, "accumulation": 2, "clip": 1.0, "init_strict": False}
    others |= {"init_from": "other.pt", "schedule": Train(schedule="linear").schedule}
    cell = results.cell().with_train(init_from="some.pt")
    cells = [cell, *(cell.with_train(**{key: value}) for key, value in others.items())]
    assert len({write_snippet(each, framework=framework).code for each in cells}) == len(cells)
    code = write_snippet(cell, stop_step=60, framework=framework).code
    assert "STEPS = 60 " in code
    assert "SCHEDULE_LENGTH = 100" in code


def test_what_cannot_be_carried_is_named(framework, monkeypatch):
    known = catalog.techniques("layers")
    monkeypatch.setitem(known, "sparse", dataclasses.replace(known["plain"], name="sparse"))
    cell = results.cell(layers="sparse", parallel="fsdp2", optimizer="schedulefree-adamw")
    plugin = Choice(axis="weights", name="halved", label="halved")
    cell = cell.replace(choices=cell.choices | {"weights": plugin})
    written = write_snippet(cell, framework=framework)
    for word in ("layers 'sparse'", "parallel 'fsdp2'", "1/2", "weights 'halved'", "BatchNorm"):
        assert word in " ".join(written.not_included)
        assert word in written.code.partition("import ")[0]
    assert write_snippet(results.cell(), framework=framework).not_included == []
    inference = write_snippet(results.cell(measure="inference"), framework=framework)
    assert "Use --for torch" in inference.refusal


@pytest.mark.parametrize("axis", catalog.AXES)
def test_no_stored_option_can_add_code(framework, axis):
    code = "float32), ran(), (1" + " " * 100 + "\nran()"
    for name, technique in catalog.techniques(axis).items():
        for key in {*technique.options, "autocast", code}:
            choice = Choice(axis=axis, name=name, label=code, options={key: code})
            cell = results.cell(**{axis: choice}).replace(device=code)
            tree = ast.parse(write_snippet(cell, framework=framework).code)
            assert "ran" not in {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


@pytest.mark.slow
def test_code_for_cuda_graphs_marks_each_pass_and_owns_its_gradients(
    framework, tmp_path, monkeypatch
):
    marks = []
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr(torch.compiler, "cudagraph_mark_step_begin", lambda: marks.append(1))
    measured, _ = measure(cell_of({"accumulation": 2}), tmp_path)
    cell = cell_of({"accumulation": 2}, compile="cudagraphs").replace(device="cuda")
    code = write_snippet(cell, framework=framework).code.replace("'cuda'", "'cpu'")
    assert "zeros_like(param)" in code
    losses, _ = RUNNERS[framework](code, cell, SEED, tmp_path)
    assert losses == pytest.approx(measured.losses, abs=1e-5)
    assert len(marks) == 20


def test_the_command_gives_the_same_code_in_every_format(framework, tmp_path):
    cell = results.cell(parallel="fsdp2")
    folder = results.write(tmp_path / "out", results.repeats(cell))
    written = write_snippet(cell, framework=framework)
    ask = ("recommend", folder, "--for", framework, "--format")
    status, code, warnings = command(*ask, "python")
    assert (status, code) == (0, written.code)
    assert "Not included: parallel 'fsdp2'" in warnings
    answer = json.loads(command(*ask, "json")[1])
    assert (answer["snippet"], answer["not_included"]) == (code, written.not_included)
    assert code in command(*ask, "table")[1]

    results.write(other := tmp_path / "other", results.repeats(results.cell(measure="inference")))
    status, code, warnings = command("recommend", other, "--for", framework, "--format", "python")
    assert (status, code[:18]) == (1, "# There is no code")
    assert "inference" in warnings
