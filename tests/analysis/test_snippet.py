import ast
import dataclasses

import cloudpickle
import pytest
import torch
from support import results, snippet_model
from support.snippets import COMBINATIONS, CPU, SEED, cell_of, measure, runnable_cell, techniques
from support.trials import host

from optlab import catalog
from optlab.analysis.recommend import recommend
from optlab.analysis.snippet import snippet
from optlab.catalog.traits import Trait
from optlab.nn import add_lora
from optlab.report.advice import code_for
from optlab.schema.settings import BUDGETS, NOT_DECIDING, Train
from optlab.schema.trial import Choice, Trial
from optlab.worker.process.outcome import run_trial
from optlab.worker.process.recorder import TrialContext
from optlab.worker.train.batches import sample_order


def train_by_hand(code, make="make"):
    names = {}
    exec(code, names)
    torch.manual_seed(SEED)
    workload = getattr(snippet_model, make)()
    seed = {"seed": SEED} if "seed=0" in code else {}
    count = {"count": workload.count} if workload.count else {}
    trainer = names["Trainer"](workload.model, workload.loss, **seed, **count)
    order = sample_order(64, SEED)

    def batch():
        return workload.train[[next(order) for _ in range(names["BATCH_SIZE"])]]

    losses = [
        trainer.step(*(batch() for _ in range(names["ACCUMULATION"]))).item()
        for _ in range(names["STEPS"])
    ]
    with trainer.evaluating():
        return losses, trainer.loss(workload.val[:]).item()


def assert_the_code_gives_the_trials_losses(cell, folder):
    measured, code = measure(cell, folder)
    losses, val_loss = train_by_hand(code, cell.workload.target.rpartition(":")[2])
    assert losses == pytest.approx(measured.losses, abs=1e-6)
    assert val_loss == pytest.approx(measured.val_loss, abs=1e-6)
    return measured, code


def catalog_case(axis, entry, **options):
    slow = options or {Trait.COMPILED, Trait.COMPILES_ITSELF} & set(entry.traits)
    marks, name = [pytest.mark.slow] * bool(slow), "-".join([axis, entry.name, *options])
    return pytest.param(axis, {"name": entry.name, **options}, marks=marks, id=name)


def switched_options():
    """Each switch and each choice of every technique, away from its default."""
    for axis, entry in techniques():
        for name, option in entry.options.items():
            others = [x for x in option.choices if x != option.default]
            given = {name: (others or [not option.default])[0]}
            switches = axis != "optimizer" and (others or option.kind == "bool")
            if switches and not entry.validate(entry.with_defaults(given)):
                yield catalog_case(axis, entry, **given)


@pytest.mark.parametrize(
    ("axis", "value"), [*(catalog_case(*each) for each in techniques()), *switched_options()]
)
def test_the_code_of_every_technique_gives_its_trials_losses(axis, value, tmp_path):
    assert_the_code_gives_the_trials_losses(runnable_cell(axis, value), tmp_path)


@pytest.mark.parametrize("kind", COMBINATIONS)
def test_the_code_of_a_combination_gives_its_trials_losses(kind, tmp_path):
    cell = cell_of(**COMBINATIONS[kind])
    measured, code = assert_the_code_gives_the_trials_losses(cell, tmp_path)
    if kind.endswith("skips"):
        assert measured.figures["skipped_steps"] > 0
    if kind == "as-written":
        assert "blocks=('^first',)" in code


@pytest.mark.parametrize("source", ["whole", "part", "plain-for-lora", "lora"])
def test_the_code_starts_from_init_from(source, tmp_path):
    torch.manual_seed(SEED + 1)
    model, axes = snippet_model.Model(), {"adapter": "lora"} if "lora" in source else {}
    if source == "lora":
        add_lora(model)
    weights = {key: x for key, x in model.state_dict().items() if source != "part" or "up" in key}
    if source == "lora":
        weights = {"optlab_checkpoint": 1, "layers": "plain", "adapter": "lora", "model": weights}
    torch.save(weights, path := tmp_path / "it's.pt")
    train = {"init_from": str(path), "init_strict": source != "part"}
    assert_the_code_gives_the_trials_losses(cell_of(train, **axes), tmp_path)


def test_every_training_setting_shows_in_the_code_or_leaves_the_weights_alone():
    measuring = {"eval_every", "eval_samples", "eval_batch_size", "untimed_steps", "workers"}
    resolved = {*BUDGETS[1:], "count_compile", "init_digest"}
    others = {"steps": 7, "batch_size": 3, "accumulation": 2, "clip": 1.0, "init_strict": False}
    others |= {"init_from": "other.pt", "schedule": Train(schedule="linear").schedule}
    unaccounted = Train.model_fields.keys() - {*NOT_DECIDING, *measuring, *resolved, "threads"}
    assert unaccounted <= others.keys()
    cell = cell_of().with_train(init_from="some.pt")
    for key, value in others.items():
        assert snippet(cell.with_train(**{key: value})) != snippet(cell), key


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


def test_the_code_of_an_overfitting_winner_stops_at_its_best_step(tmp_path):
    cell = cell_of({"eval_every": 2, "schedule": "linear"})
    measured = run_trial(TrialContext(Trial(cell=cell, seed=SEED), host(), CPU, scratch=tmp_path))
    curve = measured.curves["val_loss"]
    overfits = curve.model_copy(update={"values": [*curve.values[:4], 9.0, 9.0]})
    stored = measured.model_copy(update={"curves": {"val_loss": overfits}, "val_loss": 9.0})
    [group] = results.read(results.write(tmp_path / "out", [stored])).groups
    losses, val_loss = train_by_hand(code_for(recommend(group, "loss")))
    assert losses == pytest.approx(measured.losses[:6], abs=1e-6)
    assert val_loss == pytest.approx(curve.values[3], abs=1e-6)


def test_code_from_a_notebook_is_loaded_from_its_pickle_and_says_so(tmp_path):
    def backend(graph, inputs):
        return lambda *inputs: [x * 0 for x in graph(*inputs)]

    path = tmp_path / "a.optlab-pickle"
    path.write_bytes(b"\n" + cloudpickle.dumps(backend) + cloudpickle.dumps({}))
    choice = Choice(axis="compile", name="backend", label="backend", target=f"{path}:backend")
    code, names = snippet(results.cell(compile=choice)), {}
    assert "runs its code" in code
    exec(code, names)
    workload = snippet_model.make()
    assert names["Trainer"](workload.model, workload.loss).loss(workload.val[:]) == 0
