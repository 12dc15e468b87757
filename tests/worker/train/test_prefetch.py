"""Pinning, prefetching and standardising on the device change no batch and no random number."""

import dataclasses
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from support import simulated
from support.toys import toy
from support.trials import GPT, context, trial

from optlab.worker.meters.devices import Device
from optlab.worker.process.outcome import run_trial
from optlab.worker.train.build import build
from optlab.worker.train.checkpoint import ResumableTraining
from optlab.worker.train.prefetch import Prefetcher, prefetched
from optlab.worker.train.step import take_step
from optlab.workloads import reference
from optlab.workloads.images import with_stored_images

MLP = {"name": "mlp", "size": "tiny", "dropout": 0.1}
TRAIN = {"steps": 8, "accumulation": 2, "eval_samples": 4}


def fetched_ahead(workload, train):
    """After each of the steps: the dtype of each batch that waits, and whether it is pinned."""
    run = build(context(workload, train, device="npu"))
    batches, waiting = prefetched(run, 0), []
    if not isinstance(batches, Prefetcher):
        return None
    for _ in range(train["steps"]):
        take_step(run, batches, lambda phase: None)
        waiting.append([(b.data[0].dtype, b.data[0].is_pinned()) for b in batches._ready])
    return waiting


def test_the_next_steps_images_wait_in_pinned_bytes_and_none_follow_the_last():
    waiting = simulated.call(fetched_ahead, MLP, TRAIN | {"steps": 3})
    assert waiting == [[(torch.uint8, True)] * 2] * 2 + [[]]


def test_a_users_dataset_is_read_early_only_by_loader_processes():
    assert simulated.call(fetched_ahead, toy("regression"), {"steps": 2}) is None
    waiting = simulated.call(fetched_ahead, toy("regression"), {"steps": 2, "workers": 1})
    assert waiting == [[(torch.float32, True)], []]


def losses_without_any_of_it(workload, precision):
    with (
        mock.patch("optlab.worker.train.run.with_stored_images", lambda workload: workload),
        mock.patch("optlab.worker.train.run._uploaded", lambda batch, device: batch),
        mock.patch.object(Prefetcher, "fetch_ahead"),
    ):
        return trial(workload, TRAIN, precision=precision, device="npu").losses


@pytest.mark.parametrize(
    ("workload", "precision"), [(MLP, "bf16-true"), (GPT | {"dropout": 0.1, "depth": 1}, "fp32")]
)
def test_the_losses_are_the_same_and_no_step_waits(workload, precision):
    seen = simulated.trial(workload, TRAIN, precision=precision)
    assert seen.result.losses == simulated.call(losses_without_any_of_it, workload, precision)
    assert not seen.timed_waits
    assert seen.result.timing.enqueue_seconds > seen.result.timing.host_data_seconds > 0


def test_images_standardised_on_the_device_give_the_cpus_losses_and_flops():
    result, on_cpu = simulated.trial(MLP, TRAIN).result, trial(MLP, TRAIN)
    assert result.losses == pytest.approx(on_cpu.losses, rel=1e-4)
    assert result.timing.flops_per_step == pytest.approx(on_cpu.timing.flops_per_step)


def stopped_and_resumed():
    def stop_after_three(self):
        self.asked_to_stop = self.progress.step == 2

    with tempfile.TemporaryDirectory() as folder:
        with mock.patch.object(ResumableTraining, "before_step", stop_after_three):
            run_trial(context(MLP, TRAIN, device="npu", folder=Path(folder)))
        resumed = run_trial(context(MLP, TRAIN, device="npu", folder=Path(folder)))
    return resumed.details["resumed_at"], resumed.losses


def test_a_resumed_trial_reads_the_prefetched_batches_again():
    unbroken = simulated.trial(MLP, TRAIN).result
    assert simulated.call(stopped_and_resumed) == ([3], unbroken.losses)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_a_reference_workload_gives_standardised_images_and_the_device_the_same(dtype, tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(40, 6, 6, 3)).astype(dtype)
    np.savez(tmp_path / "data.npz", images=pixels, labels=np.arange(40) % 2)
    workload = reference.build("resnet", size="tiny", data=str(tmp_path / "data.npz"))
    rows = range(len(workload.train))
    images = workload.collate(workload.train.__getitems__(rows))[0]
    assert (images.dtype, round(images.std().item(), 1)) == (torch.float32, 1)
    stored = with_stored_images(workload).train
    if dtype == np.uint8:
        assert torch.equal(stored.standardized(stored.__getitems__(rows).batch[0]), images)
    else:
        assert stored is workload.train
    own = dataclasses.replace(workload, collate=torch.utils.data.default_collate)
    assert with_stored_images(own) is own


def test_a_copy_runs_on_a_second_stream_which_neither_stream_overtakes(monkeypatch):
    log = []

    class Stream:
        def __init__(self, name):
            self.name = "compute" if name == "compute" else "copy"

        def wait_stream(self, other):
            log.append(f"{self.name} waits for {other.name}")

    class Module(SimpleNamespace):
        __hash__ = object.__hash__

    @contextmanager
    def stream(chosen):
        log.append(f"on {chosen.name}")
        yield
        log.append("on compute")

    def note(name):
        return lambda tensor, *args, **options: (log.append((name, options)), tensor)[1]

    module = Module(Stream=Stream, stream=stream, current_stream=lambda device: Stream("compute"))
    monkeypatch.setattr(torch, "get_device_module", lambda device: module)
    for name in ("pin_memory", "to", "clone"):
        monkeypatch.setattr(torch.Tensor, name, note(name))
    Device(torch.device("cuda", 0)).upload([torch.ones(2)])
    assert log == [
        *("on copy", ("pin_memory", {}), ("to", {"non_blocking": True}), "on compute"),
        *("compute waits for copy", ("clone", {}), "copy waits for compute"),
    ]
