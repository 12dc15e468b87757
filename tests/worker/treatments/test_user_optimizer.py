"""Users' optimizers that need a closure, two passes, a graph, a single group or matrices only."""

import pytest
import torch
from support import results, snippet_model
from support.resumable import sitting
from support.trials import cell, host, trial
from torch import nn

from optlab.analysis.recommend import recommend
from optlab.report.advice import code_for
from optlab.worker.estimate.peaks import estimate
from optlab.worker.train.batches import sample_order

library = pytest.importorskip("pytorch_optimizer")

STEPS, BATCH = 5, 16
WORKLOAD = {"target": "support.snippet_model:make"}
LBFGS = {"target": "torch.optim:LBFGS", "lr": 0.5, "max_iter": 3, "line_search_fn": "strong_wolfe"}
SAM = {"target": "pytorch_optimizer:SAM", "base_optimizer": "AdamW", "lr": 0.01}
WSAM = SAM | {"target": "pytorch_optimizer:WSAM", "base_optimizer": "torch.optim:AdamW"}
SOPHIA = {"target": "pytorch_optimizer:SophiaH", "lr": 0.1, "update_period": 2}
MUON = {"target": "torch.optim:Muon", "lr": 0.01}
CONSTANT = {"name": "constant", "warmup": 0}


def run(optimizer, workload=WORKLOAD, train=None, **axes):
    settings = {"steps": STEPS, "batch_size": BATCH, "eval_every": 0, "schedule": CONSTANT}
    return trial(workload, settings | (train or {}), optimizer=optimizer, **axes)


def groups(model):
    vectors = [param for param in model.parameters() if param.ndim < 2]
    matrices = [param for param in model.parameters() if param.ndim == 2]
    return [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]


def lbfgs(model):
    optimizer = torch.optim.LBFGS(model.parameters(), 0.5, 3, line_search_fn="strong_wolfe")
    return optimizer.step


def sam(model):
    optimizer = library.SAM(groups(model), torch.optim.AdamW, lr=0.01)
    return lambda passes: (passes(), optimizer.step(passes))


def wsam(model):
    return library.WSAM(model, groups(model), torch.optim.AdamW, lr=0.01).step


def sophia(model):
    optimizer = library.SophiaH(groups(model), lr=0.1, update_period=2)
    return lambda passes: (passes(create_graph=True), optimizer.step())


def muon(model):
    hidden = [param for param in model.blocks.parameters() if param.ndim == 2]
    rest = [{"params": [model.embedding.weight, model.head.weight]}, groups(model)[1]]
    parts = torch.optim.Muon(hidden, 0.01), torch.optim.AdamW(rest, 0.01, weight_decay=0.1)
    return lambda passes: (passes(), [part.step() for part in parts])


def by_hand(make_step, accumulation=1, clip=None):
    """Each step's first loss, and the number of forward passes."""
    torch.manual_seed(0)
    workload = snippet_model.make()
    model, order = workload.model, sample_order(64, 0)
    step, firsts, losses = make_step(model), [], []

    def passes(**options):
        model.zero_grad()
        loss = sum(workload.loss(model, batch) for batch in batches) / accumulation
        loss.backward(**options)
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        losses.append(loss.item())
        return loss

    for _ in range(STEPS):
        batches = [workload.train[[next(order) for _ in range(BATCH)]] for _ in range(accumulation)]
        first = len(losses)
        step(passes)
        firsts.append(losses[first])
    return firsts, len(losses)


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize(
    ("optimizer", "make_step", "train"),
    [
        (LBFGS, lbfgs, {"accumulation": 2}),
        (SAM, sam, {}),
        (SAM, sam, {"accumulation": 2, "clip": 0.1}),
        (WSAM, wsam, {}),
        (SOPHIA, sophia, {"accumulation": 2, "clip": 0.1}),
        (MUON, muon, {}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_losses_and_passes_are_a_hand_written_loops(optimizer, make_step, train, tmp_path):
    result = run(optimizer, train=train)
    assert result.status == "ok", result.reason
    losses, passes = by_hand(make_step, **train)
    assert result.losses == pytest.approx(losses, abs=1e-4)
    assert passes == STEPS or f"made {passes / STEPS:.3g} forward" in " ".join(result.notes)

    [group] = results.read(results.write(tmp_path, [result])).groups
    names = {}
    exec(code_for(recommend(group)), names)
    torch.manual_seed(0)
    workload, order = snippet_model.make(), sample_order(64, 0)
    trainer = names["Trainer"](workload.model, workload.loss)
    rows = [[next(order) for _ in range(BATCH)] for _ in range(STEPS * names["ACCUMULATION"])]
    batches = (workload.train[each] for each in rows)
    steps = zip(*[batches] * names["ACCUMULATION"], strict=True)
    assert [trainer.step(*each).item() for each in steps] == pytest.approx(result.losses, abs=1e-6)


def test_a_perturbation_through_data_still_gets_its_second_pass():
    result = run({"target": "support.closures:ThroughData"})
    assert "A step made 2 forward and backward passes" in " ".join(result.notes)


def test_an_optimizer_that_never_calls_its_closure_is_inactive():
    result = run({"target": "support.closures:NeverCalls"})
    assert (result.status, "calls of the closure" in result.reason) == ("inactive", True)


def test_a_second_derivative_passes_through_attention():
    result = run(SOPHIA, {"name": "gpt", "size": "tiny", "depth": 1}, {"batch_size": 2})
    assert result.status == "ok", result.reason


@pytest.mark.parametrize(
    ("optimizer", "words"),
    [
        (LBFGS, "takes a single group"),
        (MUON, "AdamW updates the other parameters"),
        ({"target": "pytorch_optimizer:Muon"}, "asks for use_muon"),
    ],
)
def test_a_note_says_how_the_groups_changed(optimizer, words):
    assert words in " ".join(run(optimizer).notes)


@pytest.mark.parametrize(
    ("optimizer", "settings", "words"),
    [
        (LBFGS, {"train": {"clip": 1.0}}, "Set train.clip to 0"),
        (LBFGS | {"param_groups": {"head": {"lr_scale": 2}}}, {}, "per-parameter options"),
        (SAM | {"base_optimizer": "AdamWW"}, {}, "AdamW"),
        (SAM, {"precision": "fp16-mixed"}, "precision: fp16-mixed scales the loss"),
        (SAM, {"precision": "bf16-master"}, "precision: bf16-master"),
        (SAM, {"update": "in-backward"}, "update: in-backward"),
        (SOPHIA, {"checkpointing": "recompute"}, "checkpointing: recompute"),
    ],
)
def test_what_cannot_work_is_refused_by_name(optimizer, settings, words):
    result = run(optimizer, **settings)
    assert (result.status, words in result.reason) == ("invalid", True), result.reason


@pytest.mark.parametrize("optimizer", [LBFGS, SAM, SOPHIA | {"lr": 0.01}, MUON], ids=str)
def test_a_stopped_trial_resumes_exactly(optimizer, tmp_path):
    unbroken = sitting(None, optimizer=optimizer)
    assert unbroken.status == "ok", unbroken.reason
    assert "with a checkpoint of step 3" in sitting(tmp_path, 3, optimizer=optimizer).reason
    resumed = sitting(tmp_path, optimizer=optimizer)
    assert (resumed.losses, resumed.evidence) == (unbroken.losses, unbroken.evidence)


def test_lbfgs_gets_no_estimate_since_its_history_grows():
    found = estimate(cell(WORKLOAD, optimizer=LBFGS), host())
    assert (found.peak_bytes, "history that grows" in found.memory_reason) == (None, True)
