import json
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from optlab.workloads.reference import build


def fetch(workload, data, indices):
    return workload.collate(data.__getitems__(list(indices)))


def test_training_has_every_window_and_validation_has_the_tail_once(tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(200))
    workload = build("gpt", size="tiny", data=str(tmp_path / "ids.npy"), context=6)
    inputs, targets = fetch(workload, workload.train, range(len(workload.train)))
    assert inputs.tolist() == [list(range(start, start + 6)) for start in range(174)]
    assert torch.equal(targets, inputs + 1)
    inputs, targets = fetch(workload, workload.val, range(len(workload.val)))
    assert inputs.flatten().tolist() == list(range(180, 198))
    assert torch.equal(targets, inputs + 1)
    assert (workload.tokens, workload.count, workload.perplexity) == (6, None, True)


@pytest.fixture
def pairs(tmp_path):
    texts = [("ab", "c"), ("0123456789", "x"), ("a", "0123456789"), ("0123456789", "abcdefghij")]
    path = tmp_path / "pairs.jsonl"
    path.write_text("\n".join(json.dumps({"prompt": p, "completion": c}) for p, c in texts))
    data = {"data": str(path), "val_data": str(path), "tokenizer": "byte"}
    return build("gpt", size="tiny", context=7, **data)


def test_pairs_score_the_completion_alone_and_are_cut_to_fit(pairs):
    batch = fetch(pairs, pairs.train, range(4))
    shown = [
        ["".join(chr(token) if token > 0 else "." for token in row) for row in column.tolist()]
        for column in batch
    ]
    assert shown[0] == ["abc....", "456789x", "a012345", "6789abc"]
    assert shown[1] == [".c\n....", ".....x\n", "0123456", "...abcd"]
    assert (pairs.count(batch), pairs.tokens(batch)) == (2 + 2 + 7 + 4, 3 + 7 + 7 + 7)


def test_losses_weighted_by_count_add_up_to_the_joint_loss(pairs):
    halves = [fetch(pairs, pairs.train, indices) for indices in ([0, 1], [2, 3])]
    joint = fetch(pairs, pairs.train, range(4))
    total = sum(pairs.loss(pairs.model, half) * pairs.count(half) for half in halves)
    torch.testing.assert_close(total / pairs.count(joint), pairs.loss(pairs.model, joint))


@pytest.mark.parametrize("name", ["gpt", "mlp"])
def test_every_way_of_loading_gives_the_same_batch(name):
    workload = build(name, size="tiny")
    expected = fetch(workload, workload.val, range(3))
    copy = pickle.loads(pickle.dumps(workload.val))
    torch.testing.assert_close(next(iter(DataLoader(copy, 3))), list(expected), rtol=0, atol=0)
    torch.testing.assert_close(workload.collate([copy[i] for i in range(3)]), expected)
    with pytest.raises(IndexError):
        copy[len(copy)]


def test_training_images_are_standardised():
    workload = build("mlp", size="tiny")
    pixels, labels = fetch(workload, workload.train, range(len(workload.train)))
    assert (pixels.dtype, labels.dtype) == (torch.float32, torch.int64)
    assert [pixels.mean().item(), pixels.std().item()] == pytest.approx([0, 1], abs=1e-4)


def test_accuracy_is_the_share_of_right_answers():
    workload = build("mlp", size="tiny")
    batch = (torch.eye(4), torch.tensor([0, 1, 2, 0]))
    assert workload.metrics(lambda logits: logits, batch) == {"accuracy": 0.75}
