from itertools import islice

import pytest
import torch
from support import toys

from optlab.optim import lr_factor
from optlab.schema.settings import Train
from optlab.worker.process.ranks import Ranks
from optlab.worker.train.batches import sample_order, training_batches, validation_batches


def test_each_epoch_is_a_new_shuffle_of_every_sample():
    order = list(islice(sample_order(50, seed=1), 100))
    assert sorted(order[:50]) == sorted(order[50:]) == list(range(50))
    assert order[:50] != order[50:]


def test_a_huge_dataset_needs_no_permutation():
    assert max(islice(sample_order(10**12, seed=0), 100)) > 10**11


def test_ranks_divide_the_batch_of_one_process():
    workload = toys.regression()
    whole = next(training_batches(workload, Train(batch_size=8), 0, skip=3)).data[0]
    parts = [
        next(training_batches(workload, Train(batch_size=4), 0, Ranks(rank, 2), skip=3)).data[0]
        for rank in range(2)
    ]
    assert torch.equal(torch.cat(parts), whole)


def test_capped_validation_spreads_over_the_set():
    workload = toys.regression()
    [batch] = validation_batches(workload, Train(eval_samples=5))
    assert torch.equal(batch.data[0], workload.val.tensors[0][::2])


@pytest.mark.parametrize(
    ("name", "factors"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.8, 0.6, 0.4]),
        ("cosine", [0.5, 1, 1, 0.6 + 0.4 * 0.5**0.5, 0.6, 0.6 - 0.4 * 0.5**0.5]),
        ("wsd", [0.5, 1, 1, 1, 1, 0.6]),
    ],
)
def test_schedules(name, factors):
    found = [lr_factor(n, name, 6, warmup=2, min_ratio=0.2, decay=1 / 3) for n in range(6)]
    assert found == pytest.approx(factors)
