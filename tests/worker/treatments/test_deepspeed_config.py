"""The config that a trial hands DeepSpeed, against DeepSpeed's own reading of it."""

import json
from types import SimpleNamespace

import pytest
import torch

from optlab.catalog.parallel import one_lr_key
from optlab.config.ds_config import locate, read_ds_config
from optlab.schema.settings import Train
from optlab.worker.treatments.deepspeed_config import _scheduler

pytest.importorskip("deepspeed")


def written(tmp_path, config):
    (tmp_path / "ds.json").write_text(json.dumps(config))
    return tmp_path / "ds.json"


def test_every_name_that_deepspeed_has_for_a_dtype_is_understood(tmp_path):
    from deepspeed.runtime.config import DtypeEnum

    names = [name for name in DtypeEnum._value2member_map_ if isinstance(name, str)]
    assert "half" in names
    for name in names:
        config = read_ds_config(written(tmp_path, {"torch_autocast": {"dtype": name}}))
        assert getattr(torch, config["torch_autocast"]["dtype"]) == DtypeEnum(name).value


@pytest.mark.parametrize(
    ("zero", "offload"),
    [
        (True, "none"),
        (False, "none"),
        ({"stage": 2, "cpu_offload": True}, "optimizer"),
        ({"stage": 3, "cpu_offload_param": True, "cpu_offload": False}, "parameters"),
        ({"stage": 3, "prefetch_bucket_size": 7}, "none"),
    ],
)
def test_older_spellings_of_zero_mean_what_they_do_to_deepspeed(tmp_path, zero, offload):
    from deepspeed.runtime.zero.config import get_zero_config

    path = written(tmp_path, {"zero_optimization": zero})
    theirs = get_zero_config({"zero_optimization": zero})
    options, _ = locate({"ds_config": str(path)}, tmp_path)
    assert (options["stage"], options["offload"]) == (theirs.stage, offload)
    ours = read_ds_config(path)["zero_optimization"]
    assert ours.get("stage3_prefetch_bucket_size", 5e7) == theirs.prefetch_bucket_size
    for key in ("offload_optimizer", "offload_param"):
        assert (key in ours) == (getattr(theirs, key) is not None)


@pytest.mark.parametrize(
    ("kind", "params"),
    [
        ("WarmupLR", {}),
        ("WarmupDecayLR", {"warmup_max_lr": "auto"}),
        ("WarmupCosineLR", {}),
        ("WarmupLR", {"warmup_max_lr": 0.5}),
        ("OneCycle", {"cycle_min_lr": 0.1, "cycle_max_lr": 0.5, "cycle_momentum": False}),
        ("LRRangeTest", {}),
    ],
)
def test_groups_keep_their_lrs_unless_the_scheduler_is_given_one(kind, params):
    from deepspeed.runtime import lr_schedules

    lrs, asked = [0.1, 0.004], {"type": kind, "params": params}
    optimizer = torch.optim.SGD([{"params": [torch.zeros(1)], "lr": lr} for lr in lrs])
    run = SimpleNamespace(cell=SimpleNamespace(train=Train(steps=20)))
    getattr(lr_schedules, kind)(optimizer, **_scheduler(run, asked, lrs)["params"]).step(5)
    first, second = (group["lr"] for group in optimizer.param_groups)
    assert first / second == pytest.approx(1 if one_lr_key(asked) else 25)
    assert bool(one_lr_key(asked)) == (0.5 in params.values() or kind == "LRRangeTest")
