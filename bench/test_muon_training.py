"""Whole training runs of `compact-muon` beside AdamW and `muon`, over three paired seeds.

Run `pytest bench/test_muon_training.py -s` on a quiet machine. Only `test_time_to_loss` is timed.
The settings come from the searches in results/reference/compact-muon.csv.
"""

from pathlib import Path

import pytest
import torch

import optlab

SIZES = {"data": "shakespeare", "depth": 4, "heads": 4, "width": 128, "context": 64}
NANOGPT = {"name": "gpt", **SIZES}
# Without bf16 instructions, torch's bf16 products are very slow, in the model and in `muon`.
WIDENED = {"target": f"{Path(__file__).with_name('widened.py')}:gpt", **SIZES}
RESNET = {"name": "resnet", "size": "tiny", "stem": "strided", "data": "fashion-mnist"}
VIT = {"name": "vit", "size": "tiny", "patch": 7, "data": "fashion-mnist"}

TRAIN = {"clip": 1.0, "eval_every": 0, "threads": 1}
TRAIN |= {"schedule": {"name": "cosine", "warmup": 0.05, "min_ratio": 0.1}}
TEXT = TRAIN | {"batch_size": 12, "eval_samples": 1024}
IMAGES = TRAIN | {"steps": 150, "batch_size": 32, "eval_samples": 1000, "eval_batch_size": 250}


def tuned(name, lr, weight_decay, embeddings):
    options = {"name": name, "lr": lr, "betas": [0.9, 0.99], "weight_decay": weight_decay}
    return options | {"param_groups": {"embeddings": {"lr_scale": embeddings}}}


ADAMW, ADAMW_STEPS = tuned("adamw-fused", 4e-3, 0.1, 4), 600
MUON, MUON_STEPS = tuned("compact-muon", 1.4e-2, 0.1, 4), 260


def compare(folder, workload, train, baseline, contender):
    """The rows of two cells, each given as its values on the axes."""
    matrix = {axis: [baseline[axis], contender[axis]] for axis in baseline}
    mixed = [
        first | {"optimizer": second["optimizer"]}
        for first, second in ((baseline, contender), (contender, baseline))
    ]
    suite = {"workload": workload, "train": train, "seeds": [0, 1, 2], "matrix": matrix}
    rows = optlab.run(suite | {"exclude": mixed * (len(matrix) > 1)}, folder, progress=False)
    shown = ["label", "status", "val_loss", "loss_gap_low", "loss_gap_high", "train_seconds"]
    print("", rows[shown].to_string(index=False), sep="\n")
    assert list(rows["status"]) == ["ok", "ok"], list(rows["reason"])
    by_name = rows.set_index(rows["optimizer"].str.extract(r"([\w-]+)")[0])
    return (by_name.loc[each["optimizer"]["name"]] for each in (baseline, contender))


def test_time_to_loss(tmp_path):
    """Each runs a complete schedule, since a loss in mid-schedule says little."""
    cells = {"optimizer": ADAMW, "steps": ADAMW_STEPS}, {"optimizer": MUON, "steps": MUON_STEPS}
    adamw, muon = compare(tmp_path, NANOGPT, TEXT, *cells)
    share = muon["train_seconds"] / adamw["train_seconds"]
    print(f"share of AdamW's time: {share:.2f}")
    assert muon["val_loss"] <= adamw["val_loss"]
    assert share <= 2 / 3


def test_bf16_weights_end_near_muon_in_fp32(tmp_path):
    plain = {"optimizer": MUON | {"name": "muon"}, "precision": "fp32"}
    compact = {"optimizer": MUON, "precision": "bf16-true"}
    workload = NANOGPT if torch.cpu._is_avx512_bf16_supported() else WIDENED
    theirs, ours = compare(tmp_path, workload, TEXT | {"steps": MUON_STEPS}, plain, compact)
    assert ours["val_loss"] <= theirs["val_loss"] + 0.01


@pytest.mark.parametrize(
    ("workload", "adamw_lr", "muon_lr"),
    [(RESNET, 0.04, 0.04), (VIT, 3e-3, 0.01)],
    ids=["resnet", "vit"],
)
def test_images_train_at_least_as_well(workload, adamw_lr, muon_lr, tmp_path):
    baseline = {"optimizer": {"name": "adamw-fused", "lr": adamw_lr}}
    contender = {"optimizer": {"name": "compact-muon", "lr": muon_lr}}
    adamw, muon = compare(tmp_path, workload, IMAGES, baseline, contender)
    assert muon["val_loss"] <= adamw["val_loss"]
