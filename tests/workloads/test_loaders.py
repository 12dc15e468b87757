"""DataLoaders in a Workload, against what the loaders themselves give."""

import os
import random
from collections import Counter
from itertools import islice

import pytest
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    SubsetRandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)

from optlab import Workload
from optlab.errors import InvalidError
from optlab.schema.settings import Train
from optlab.worker.process.ranks import Ranks
from optlab.worker.train.feed import Feed
from optlab.workloads.loaders import without_loaders

DATA = list(range(12))


def feed(train, val=DATA, seed=0, ranks=None, **settings):
    workload = without_loaders(Workload(torch.nn.Identity(), max, train, val), seed)
    return Feed(workload, Train(**{"batch_size": 4} | settings), seed, ranks or Ranks())


def lists(batches, count=None):
    return [list(map(int, batch.data)) for batch in islice(batches, count)]


def trained(loader, count=9, skip=0, **settings):
    made = feed(loader, **settings)
    made.first()  # as a trial does
    return lists(made.training(skip), count)


class Buckets:
    """It has a counter of its own, and draws from Python's generator."""

    passes = 0

    def __iter__(self):
        self.passes += 1
        batches = [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9], [10, 11, self.passes, 0]]
        return iter(random.sample(batches, 4))

    def __len__(self):
        return 4


LOADERS = {
    "shuffled": lambda: DataLoader(DATA, 4, shuffle=True),
    "weighted": lambda: DataLoader(DATA, 4, sampler=WeightedRandomSampler([1] * 12, 10)),
    "own generator": lambda: DataLoader(
        DATA, 4, sampler=SubsetRandomSampler(DATA[:7], torch.Generator().manual_seed(5))
    ),
    "batch sampler": lambda: DataLoader(DATA, batch_sampler=Buckets()),
}


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_the_order_depends_on_the_seed_alone_and_resumes_and_divides_among_ranks(make):
    whole = trained(make(), 12)
    torch.rand(1), random.random()
    state = torch.get_rng_state(), random.getstate()
    assert trained(make(), 12) == whole != trained(make(), 12, seed=1)
    assert torch.equal(torch.get_rng_state(), state[0])
    assert random.getstate() == state[1]
    assert trained(make(), 7, skip=5) == whole[5:]
    assert trained(make(), 6, ranks=Ranks(1, 2)) == whole[1::2]


def test_a_plain_loader_gives_its_own_order_or_that_of_its_dataset():
    loader = DataLoader(DATA, 4)
    assert trained(loader, 6) == [batch.tolist() for batch in loader] * 2
    assert trained(DataLoader(DATA, 4, shuffle=True)) == trained(DATA)
    assert trained(DataLoader(DATA, 4, sampler=DistributedSampler(DATA, 3, 1))) == trained(DATA)


def test_a_distributed_sampler_over_a_part_trains_on_that_part():
    loader = DataLoader(DATA, 4, sampler=DistributedSampler(DATA[:4], 1, 0))
    assert {index for batch in trained(loader, 6) for index in batch} == set(DATA[:4])


def test_batches_far_from_the_suites_size_on_average_are_cut_anew():
    loader = DataLoader(DATA, batch_sampler=[[0, 1], [2, 3], list(range(4, 12))])
    assert {len(batch) for batch in trained(loader, batch_size=2)} == {2}


def test_weights_of_a_sampler_hold():
    sampler = WeightedRandomSampler([3, 1] + [0] * 10, 100)
    batches = trained(DataLoader(DATA, 4, sampler=sampler), 500)
    counts = Counter(index for batch in batches for index in batch)
    assert counts.keys() == {0, 1}
    assert counts[0] / 2000 == pytest.approx(0.75, abs=0.04)


def test_the_suites_batch_size_applies_and_a_note_says_so():
    make = LOADERS["weighted"]
    halves = trained(make(), 4, batch_size=2)
    assert [halves[0] + halves[1], halves[2] + halves[3]] == trained(make(), 2)
    data = without_loaders(Workload(torch.nn.Identity(), max, make(), DATA), 0).train
    assert (len(data), data.batch_size_note(4)) == (10, None)
    assert "hold 2 samples, as the suite's batch_size says" in data.batch_size_note(2)


def test_a_batch_sampler_keeps_its_batches_at_its_own_size():
    make = LOADERS["batch sampler"]
    assert sorted(trained(make(), 4)) == sorted(batch.tolist() for batch in make())
    assert {len(batch) for batch in trained(make(), batch_size=8)} == {8}
    data = without_loaders(Workload(torch.nn.Identity(), max, make(), DATA), 0).train
    assert len(data) == 14
    assert "3.5 samples on average" in data.batch_size_note(4)


def test_validation_has_its_own_sampler_and_collate_function_for_every_seed():
    def val():
        sampler = SubsetRandomSampler([7, 8, 9, 10, 11])
        return DataLoader(DATA, 2, sampler=sampler, collate_fn=lambda xs: [-x for x in xs])

    made = feed(DataLoader(DATA, 4), val())
    batches = lists(made.validation())
    assert sorted(x for batch in batches for x in batch) == [-11, -10, -9, -8, -7]
    assert batches == lists(made.validation()) == lists(feed(DATA, val(), seed=3).validation())
    assert made.first().data.tolist() == [0, 1, 2, 3]
    assert list(map(len, lists(feed(DATA, val(), eval_samples=3).validation()))) == [3]


class Opened:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.process


def open_in_worker(worker):
    get_worker_info().dataset.process = os.getpid()


def test_workers_and_their_init_function_are_kept():
    loader = DataLoader(Opened(), 4, num_workers=2, worker_init_fn=open_in_worker)
    for batches in (trained(loader, 4), lists(feed(DATA, loader).validation())):
        assert len({batch[0] for batch in batches} - {os.getpid()}) == 2


class Sharded(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return iter(DATA[worker.id :: worker.num_workers])


def test_a_stream_comes_in_the_order_of_its_workers():
    loader = DataLoader(Sharded(), 3, num_workers=2)
    expected = [batch.tolist() for batch in loader]
    assert trained(loader, 5, batch_size=3) == [*expected, expected[0]]


def test_a_sampler_of_one_ranks_share_is_refused():
    sampler = type("Own", (DistributedSampler,), {})(DATA, 2, 0)
    with pytest.raises(InvalidError, match="num_replicas=1"):
        feed(DataLoader(DATA, 4, sampler=sampler))
