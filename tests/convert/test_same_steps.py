"""Trainer and DeepSpeed build the optimizer and schedule, and the converted suite keeps step."""

import copy
from types import SimpleNamespace

import pytest
import torch

from optlab.optim import Builder
from optlab.schema.settings import Train
from optlab.worker.train.updater import Scheduler
from optlab.worker.treatments.deepspeed_config import _scheduler

transformers = pytest.importorskip("transformers")
STEPS = 12


@pytest.fixture
def model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=32, num_hidden_layers=1, attention_bias=True, **sizes
    )
    return transformers.LlamaForCausalLM(config)


def movement(model, optimizer, before_step):
    """How far each weight has moved after each update, on gradients that ignore the weights."""
    generator, path = torch.Generator().manual_seed(1), []
    start = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    for update in range(STEPS):
        before_step(update)
        for param in model.parameters():
            param.grad = 1e-3 * torch.randn(param.shape, generator=generator)
        optimizer.step()
        path.append(torch.nn.utils.parameters_to_vector(model.parameters()).detach() - start)
    assert path[-1].norm() > 1e-3
    return torch.stack(path)


def stepped_after(scheduler):
    return lambda update: update and scheduler.step()


def suites_optimizer(got, model):
    options = dict(got.axes["optimizer"])
    build = Builder(options.pop("name", None) or options.pop("target"), model, **options)
    return build(build.param_groups())


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"optim": "adamw_torch", "optim_args": "eps=0.5", "lr_scheduler_type": "cosine"},
        {"optim": "sgd", "optim_args": "momentum=0.5,weight_decay=0", "warmup_steps": 0.2},
        {"optim": "adagrad", "lr_scheduler_type": "constant_with_warmup"},
        {
            "optim": "rmsprop",
            "optim_args": "alpha=0.5,centered=true",
            "lr_scheduler_type": "polynomial",
        },
        {"optim": "adafactor", "lr_scheduler_type": "constant"},
        {"optim": "schedule_free_adamw", "lr_scheduler_type": "constant"},
        {"optim": "galore_adamw", "optim_args": "rank=4", "optim_target_modules": ["mlp"]},
    ],
    ids=lambda given: given.get("optim", "default"),
)
def test_trainer(convert, model, tmp_path, given):
    if "galore" in given.get("optim", ""):
        pytest.importorskip("galore_torch")
    shared = {"learning_rate": 0.01, "weight_decay": 0.3, "adam_beta2": 0.9, "warmup_steps": 3}
    given = shared | {"max_steps": STEPS} | given
    got, twin = convert(given), copy.deepcopy(model)
    trainer = transformers.Trainer(
        model, transformers.TrainingArguments(tmp_path, use_cpu=True, **given)
    )
    trainer.create_optimizer_and_scheduler(STEPS)
    getattr(trainer.optimizer, "train", lambda: None)()
    theirs = movement(model, trainer.optimizer, stepped_after(trainer.lr_scheduler))

    train = Train(**got.train)
    if "schedule_free" in given.get("optim", ""):  # as a trial does
        got.axes["optimizer"]["warmup_steps"] = train.schedule.warmup_steps(STEPS)
        train = Train(schedule="constant")
    optimizer = suites_optimizer(got, twin)
    ours = movement(twin, optimizer, Scheduler(optimizer, train).prepare)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-6)
    assert got.warnings == ""


WARMUP = {"warmup_num_steps": 4}
ADAM = {"lr": 0.01, "weight_decay": 0.3, "torch_adam": True}


@pytest.mark.parametrize(
    ("kind", "params", "scheduler", "shape"),
    [
        ("AdamW", ADAM, "WarmupLR", WARMUP),
        (
            "Adam",
            ADAM | {"betas": [0.5, 0.9]},
            "WarmupDecayLR",
            WARMUP | {"total_num_steps": STEPS},
        ),
        (
            "Adam",
            ADAM | {"adam_w_mode": False},
            "WarmupCosineLR",
            WARMUP | {"total_num_steps": STEPS},
        ),
        ("Adagrad", {}, "WarmupLR", WARMUP | {"warmup_type": "linear", "warmup_min_lr": 0.001}),
        (
            "RMSprop",
            {"alpha": 0.5},
            "OneCycle",
            {"cycle_min_lr": 0.001, "cycle_max_lr": 0.01, "cycle_momentum": False},
        ),
        ("Muon", {"muon_lr": 0.05, "weight_decay": 0.3, "torch_adam": True}, "WarmupLR", WARMUP),
    ],
    ids=range(6),
)
def test_deepspeed(convert, model, kind, params, scheduler, shape):
    deepspeed = pytest.importorskip("deepspeed")
    config = {
        "train_batch_size": 2,
        "optimizer": {"type": kind, "params": params},
        "scheduler": {"type": scheduler, "params": shape},
    }
    got, twin = convert(config), copy.deepcopy(model)
    # The engine's own builders, without the process group that a whole engine would start.
    engine = deepspeed.DeepSpeedEngine.__new__(deepspeed.DeepSpeedEngine)
    torch.nn.Module.__init__(engine)
    engine._config, engine.has_moe_layers = deepspeed.DeepSpeedConfig(config), False
    engine.client_optimizer, engine.destroy = None, lambda: None
    deepspeed.set_optimizer_flags(engine._config, model)
    optimizer = engine._configure_basic_optimizer(list(model.parameters()))
    with torch.compiler.set_stance("force_eager"):
        theirs = movement(model, optimizer, stepped_after(engine._scheduler_from_config(optimizer)))

    optimizer = suites_optimizer(got, twin)
    run = SimpleNamespace(cell=SimpleNamespace(train=Train(**got.train)))
    lrs = [group["lr"] for group in optimizer.param_groups]
    made = _scheduler(run, got.axes["parallel"]["scheduler"], lrs)
    schedule = getattr(deepspeed.runtime.lr_schedules, made["type"])(optimizer, **made["params"])
    ours = movement(twin, optimizer, stepped_after(schedule))
    # The two Muons round their Newton-Schulz iterations differently.
    assert (ours - theirs).norm() < (0.05 if kind == "Muon" else 1e-4) * theirs.norm()
    assert got.warnings == ""
