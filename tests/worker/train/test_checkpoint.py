import os
import signal
import time

import pytest
import torch
from support import resumable
from support.resumable import NET, files, sitting

from optlab.worker.train import checkpoint_files
from optlab.worker.train.updater import StandardUpdater

GALORE = {"rank": 4, "update_proj_gap": 3, "target_modules": ["body"]}
CELLS = {
    "standard": {"train": {"accumulation": 2, "clip": 0.5}},
    "grad-scaler": {"precision": {"name": "fp16-mixed", "init_scale": 2**19, "growth_interval": 2}},
    "bf16-master": {"precision": "bf16-master"},
    "fp16-master": {"precision": {"name": "fp16-master", "init_scale": 2**18, "scale_window": 2}},
    "lean": {"precision": {"name": "fp16-lean", "scale_window": 2}},
    "in-backward": {"update": "in-backward"},
    "in-backward-master": {"update": "in-backward", "precision": "bf16-master"},
    "bf16-true": {"precision": "bf16-true"},
    "stream": {"workload": NET | {"streamed": True}},
    "workers": {"train": {"workers": 1}},
    "schedule-free": {"optimizer": "schedulefree-adamw"},
    "schedule-free-master": {"optimizer": "schedulefree-adamw", "precision": "bf16-master"},
    "prodigy": {"optimizer": "prodigy"},
    "muon": {"optimizer": "muon"},
    "galore": {"optimizer": {"name": "galore-adamw", **GALORE}},
    "q-galore": {"optimizer": {"name": "q-galore", "int8_weights": True, **GALORE}},
    "8-bit": {"optimizer": "adamw-8bit"},
    "compact": {"optimizer": {"name": "compact-adamw", "backend": "torch"}},
    "recompute": {"checkpointing": {"name": "recompute", "blocks": ["stem", "body"]}},
    "qlora": {"layers": "nf4", "adapter": "lora"},
    "int8-lora": {"layers": "int8", "adapter": "lora"},
    "qat": {"layers": {"name": "qat-int8", "start_step": 4, "rounding": "stochastic"}},
}


@pytest.fixture
def before_forward():
    yield resumable.before_forward
    resumable.before_forward.clear()


def assert_same(resumed, unbroken):
    assert (resumed.status, resumed.reason) == (unbroken.status, unbroken.reason)
    assert resumed.losses == unbroken.losses
    assert resumed.curves == unbroken.curves
    assert resumed.val_loss == unbroken.val_loss
    assert resumed.evidence == unbroken.evidence
    assert resumed.figures == unbroken.figures
    ignored = {"rss_bytes", "peak_bytes", "eval_peak_bytes"}
    assert resumed.memory.model_dump(exclude=ignored) == unbroken.memory.model_dump(exclude=ignored)
    assert resumed.memory.peak_bytes == pytest.approx(unbroken.memory.peak_bytes, rel=0.02)
    # A loaded 8-bit state has its own copy of bitsandbytes' two tables of 1 KiB.
    assert resumed.memory.eval_peak_bytes == pytest.approx(
        unbroken.memory.eval_peak_bytes, abs=2048
    )


@pytest.mark.parametrize("name", CELLS)
def test_a_trial_stopped_after_every_step_gives_the_unbroken_curves(name, tmp_path):
    unbroken = sitting(None, **CELLS[name])
    assert unbroken.val_loss is not None, unbroken.reason
    for step in range(1, 10):
        stopped = sitting(tmp_path, step, **CELLS[name])
        assert stopped.reason == f"interrupted after step {step}, with a checkpoint of step {step}"
        assert stopped.stopped_from_outside
        assert files(tmp_path) == [f"step-{step}.rank-0.pt"]
    resumed = sitting(tmp_path, **CELLS[name])
    assert_same(resumed, unbroken)
    assert resumed.details["resumed_at"] == list(range(1, 10))
    assert list((tmp_path / "checkpoints").iterdir()) == []
    if name in ("grad-scaler", "fp16-master"):
        assert resumed.figures["skipped_steps"] > 0


def test_timing_keeps_earlier_blocks_and_leaves_out_saves_and_the_new_warm_up(
    tmp_path, monkeypatch
):
    now, save = [0.0], torch.save
    monkeypatch.setattr(torch, "save", lambda *args: (now.append(1000.0), save(*args)))
    defaults = (lambda: time.perf_counter() + sum(now),)
    monkeypatch.setattr("optlab.worker.meters.clock.Clock.__init__.__defaults__", defaults)
    train = {"steps": 30, "save_every": 3}
    first = sitting(tmp_path, 13, train=train)
    resumed = sitting(tmp_path, train=train)
    assert_same(resumed, sitting(None, train=train))
    assert resumed.timing.blocks[: len(first.timing.blocks)] == first.timing.blocks
    assert resumed.timing.untimed_steps == 10
    assert sum(steps for steps, _ in resumed.timing.blocks) == 20
    assert len(now) > 9
    assert sum(seconds for _, seconds in resumed.timing.blocks) < 1000


def test_an_unfinished_period_is_not_joined_to_the_steps_after_the_pause(tmp_path):
    cell = {"train": {"steps": 21}, **CELLS["galore"]}
    sitting(tmp_path, 10, **cell)  # five timed steps, of which three make a period
    assert sum(steps for steps, _ in sitting(tmp_path, **cell).timing.blocks) == 3 + 6


def test_timings_from_other_hardware_are_dropped(tmp_path):
    sitting(tmp_path, 10, train={"steps": 20})
    [path] = tmp_path.glob("checkpoints/*/*")
    torch.save(torch.load(path, weights_only=True) | {"hardware": "another"}, path)
    resumed = sitting(tmp_path, train={"steps": 20})
    assert sum(steps for steps, _ in resumed.timing.blocks) == 5
    assert "other hardware after step 10" in resumed.notes[0]


def fail_in_pass(number, error, training=True):
    passes = []

    def call(model):
        if model.training == training and torch.is_grad_enabled() == training:
            passes.append(None)
            if len(passes) == number:
                error()

    return call


def run_out_of_memory(*_):
    raise torch.OutOfMemoryError("out of memory")


def test_a_crash_resumes_from_the_last_periodic_checkpoint(tmp_path, before_forward):
    before_forward.append(fail_in_pass(9, lambda: 1 / 0))  # the first is the dry run
    assert sitting(tmp_path, train={"save_every": 3}).status == "crashed"
    assert files(tmp_path) == ["step-6.rank-0.pt"]
    before_forward.clear()
    assert_same(sitting(tmp_path), sitting(None))


def test_out_of_memory_in_a_forward_pass_saves_the_step_before(tmp_path, before_forward):
    before_forward.append(fail_in_pass(15, run_out_of_memory))
    assert sitting(tmp_path, train={"accumulation": 2}).status == "oom"
    assert files(tmp_path) == ["step-6.rank-0.pt"]
    before_forward.clear()
    resumed = sitting(tmp_path, train={"accumulation": 2})
    assert resumed.losses == sitting(None, train={"accumulation": 2}).losses
    assert "Step 7 ran out of memory" in resumed.notes[0]


@pytest.mark.parametrize(
    "cause", [run_out_of_memory, lambda: os.kill(os.getpid(), signal.SIGTERM)], ids=["oom", "stop"]
)
def test_an_evaluation_that_is_cut_short_saves_the_training_point(cause, tmp_path, before_forward):
    cell = CELLS["schedule-free"]
    # With its batch size set, an evaluation does not try again in smaller batches.
    cell = cell | {"train": cell.get("train", {}) | {"eval_batch_size": 4}}
    before_forward.append(fail_in_pass(3, cause, training=False))
    assert sitting(tmp_path, **cell).curves["val_loss"].steps == [0]
    assert files(tmp_path) == ["step-4.rank-0.pt"]
    before_forward.clear()
    assert_same(sitting(tmp_path, **cell), sitting(None, **cell))


def test_out_of_memory_within_an_update_saves_nothing(tmp_path, monkeypatch):
    step, calls = StandardUpdater.step, []

    def failing(self):
        calls.append(step(self))
        return run_out_of_memory() if len(calls) == 4 else True

    monkeypatch.setattr(StandardUpdater, "step", failing)
    assert sitting(tmp_path).status == "oom"
    assert files(tmp_path) == []


@pytest.mark.parametrize(
    ("cell", "saved"),
    [({}, True), (CELLS["in-backward"], False), ({"train": {"save_on_oom": False}}, False)],
)
def test_out_of_memory_in_backward_saves_unless_it_updates(cell, saved, tmp_path, before_forward):
    def hook(model):
        fail_in_fifth(model)
        models.append(model)

    models = []
    fail_in_fifth = fail_in_pass(5, lambda: models[0].stem.weight.register_hook(run_out_of_memory))
    before_forward.append(hook)
    assert sitting(tmp_path, **cell).status == "oom"
    assert files(tmp_path) == ["step-3.rank-0.pt"] * saved


def flip_a_bit(path):
    weight = torch.load(path, weights_only=True)["model"]["body.weight"].numpy().tobytes()
    raw = bytearray(path.read_bytes())
    raw[raw.index(weight) + 100] ^= 1
    path.write_bytes(raw)


def drop(path, key, within=None):
    state = torch.load(path, weights_only=True)
    del (state[within] if within else state)[key]
    torch.save(state, path)


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        lambda path: path.write_bytes(path.read_bytes()[:5000]),
        lambda path: path.write_bytes(b""),
        lambda path: torch.save([1], path),
        lambda path: drop(path, "clock"),
        lambda path: drop(path, "step", within="progress"),
    ],
    ids=["bit", "cut", "empty", "foreign", "key", "inner-key"],
)
def test_a_damaged_checkpoint_is_named_and_the_trial_starts_over(damage, tmp_path):
    sitting(tmp_path, 5)
    damage(*tmp_path.glob("checkpoints/*/*"))
    again = sitting(tmp_path)
    assert_same(again, sitting(None))
    assert "resumed_at" not in again.details
    assert f"checkpoints/{again.trial.id}/step-5.rank-0.pt is damaged" in again.notes[0]
    assert files(tmp_path) == ["step-5.rank-0.damaged"]


def test_a_newer_format_is_refused_and_left_alone(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint_files, "FORMAT", 2)
        sitting(tmp_path, 5)
    refused = sitting(tmp_path)
    assert (refused.status, files(tmp_path)) == ("unavailable", ["step-5.rank-0.pt"])
    assert "Upgrade optlab" in refused.reason


def test_a_full_disk_keeps_the_earlier_checkpoint(tmp_path, monkeypatch):
    def fill(state, file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    sitting(tmp_path, 2)
    monkeypatch.setattr(torch, "save", fill)
    stopped = sitting(tmp_path, 7, train={"save_every": 2})
    assert stopped.reason == "interrupted after step 7, with a checkpoint of step 2"
    assert ["No space left" in note for note in stopped.notes] == [True]
    assert files(tmp_path) == ["step-2.rank-0.pt"]


def test_state_that_weights_only_would_refuse_is_not_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(StandardUpdater, "state_dict", lambda self: {"object": range(3)})
    result = sitting(tmp_path, train={"save_every": 2})
    assert result.status == "ok"
    assert "builtins.range, which weights_only refuses" in result.notes[0]


def test_the_signal_is_left_alone_without_save_on_interrupt(tmp_path):
    heard = []
    before = signal.signal(signal.SIGTERM, lambda *_: heard.append(True))
    try:
        assert sitting(tmp_path, 3, train={"save_on_interrupt": False}).status == "ok"
        assert sitting(tmp_path, 3).stopped_from_outside
        os.kill(os.getpid(), signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert heard == [True, True]
