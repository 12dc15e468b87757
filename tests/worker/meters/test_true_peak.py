"""A CPU's peak covers every step, all that the workload holds, and evaluation beside it."""

import gc
import threading
from collections import deque

import pytest
import torch
from support.hoarding import SIZE
from support.ranked import run_ranked
from support.toys import toy
from support.trials import GPT, cell, context, trial

from optlab.worker.meters.memory import CpuMeter
from optlab.worker.meters.reachable import reachable_tensors
from optlab.worker.process.outcome import run_trial
from optlab.worker.train.loop import Training

TRAIN = {"steps": 24, "eval_every": 0}


def hoarding(how):
    return {"target": "support.hoarding:workload", "how": how}


def memory(workload, train=TRAIN, measure=None, **axes):
    result = trial(workload, train, measure, **axes)
    assert result.status == "ok", result.reason
    return result.memory


@pytest.fixture(scope="module")
def plain():
    return memory(hoarding("nothing"))


@pytest.mark.parametrize(
    "how",
    [
        *("one-long-sample", "one-large-step", "large-by-value", "growing-queue"),
        *("teacher-in-closure", "teacher-in-global", "teacher-in-object", "model-attribute"),
    ],
)
def test_the_peak_includes_it_once(how, plain):
    assert memory(hoarding(how)).peak_bytes - plain.peak_bytes == pytest.approx(SIZE, rel=0.05)


@pytest.mark.parametrize("how", ["one-large-step", "teacher-in-closure"])
def test_so_does_the_peak_of_inference(how):
    found = memory(hoarding(how), measure="inference")
    assert found.peak_bytes == pytest.approx(SIZE, rel=0.05)


@pytest.mark.parametrize("measure", [None, "optimizer-step"])
def test_an_optimizers_late_temporary_counts(measure):
    optimizer = {"target": "support.hoarding:LateSGD", "lr": 0.01}
    found = memory(hoarding("nothing"), measure=measure, optimizer=optimizer)
    assert found.peak_bytes == pytest.approx(SIZE, rel=0.05)


def test_a_later_refresh_of_galore_counts():
    """The first refresh comes before most of the state exists."""

    def peak(gap):
        optimizer = {"name": "galore-adamw", "rank": 32, "update_proj_gap": gap}
        workload = {"name": "mlp", "depth": 1, "width": 128}
        return memory(workload, {"steps": 12, "batch_size": 1}, optimizer=optimizer).peak_bytes

    assert peak(8) > peak(100)


def test_earlier_garbage_that_a_step_frees_does_not_lower_its_peak(plain, monkeypatch):
    def collect_and_allocate(self, mark, inspect, step=Training._step):
        gc.collect()
        torch.empty(SIZE * (self.progress.step == 0), dtype=torch.uint8)
        step(self, mark, inspect)

    monkeypatch.setattr(Training, "_step", collect_and_allocate)
    with CpuMeter().watching(lambda: 0):  # as in an earlier trial
        cycle = [torch.empty(SIZE, dtype=torch.uint8)]
    cycle.append(cycle)
    gc.collect()  # which makes it old
    del cycle
    assert memory(hoarding("nothing"), {"steps": 1}).peak_bytes > SIZE > plain.peak_bytes


def test_the_data_does_not_count(plain):
    assert memory(hoarding("large-dataset")).peak_bytes == plain.peak_bytes


def test_evaluation_has_a_peak_of_its_own(plain):
    found = memory(hoarding("large-evaluation"))
    assert found.peak_bytes == plain.peak_bytes
    assert found.eval_peak_bytes - plain.eval_peak_bytes == pytest.approx(SIZE, rel=0.05)
    assert plain.eval_peak_bytes > plain.weight_bytes + plain.state_bytes


def test_a_reference_workloads_evaluation_is_measured_too():
    found = memory(GPT, {"steps": 3, "batch_size": 1, "eval_samples": 200, "eval_batch_size": 200})
    assert found.eval_peak_bytes > 200 * 32 * 4 * 64 * 4 > found.peak_bytes  # an MLP's hidden layer


def test_many_steps_of_a_steady_workload_have_the_peak_of_three(plain):
    assert memory(hoarding("nothing"), {"steps": 3}).peak_bytes == plain.peak_bytes


def test_timed_steps_of_a_reference_workload_are_not_logged(monkeypatch):
    logged = []
    monkeypatch.setattr(
        Training, "before_step", lambda self: logged.append(torch.autograd._profiler_enabled())
    )
    memory(GPT, {"steps": 8})
    assert logged == [False] * 8


@pytest.mark.parametrize("stop", [3, 21])
def test_a_resumed_trial_has_the_unbroken_peaks(stop, tmp_path, monkeypatch):
    """The long sample comes between the two stops."""
    workload = hoarding("one-long-sample")
    unbroken = trial(workload, TRAIN)

    def sitting():
        return run_trial(context(workload, TRAIN, folder=tmp_path))

    with monkeypatch.context() as patch:
        patch.setattr(
            "optlab.worker.train.checkpoint.ResumableTraining.before_step",
            lambda self: setattr(self, "asked_to_stop", self.progress.step + 1 == stop),
        )
        first = sitting()
    assert (first.memory.peak_bytes > SIZE) == (stop == 21)
    resumed = sitting()
    assert (resumed.details["resumed_at"], resumed.losses) == ([stop], unbroken.losses)
    assert resumed.memory.peak_bytes == pytest.approx(unbroken.memory.peak_bytes, abs=64)
    assert resumed.memory.eval_peak_bytes == unbroken.memory.eval_peak_bytes


def test_the_search_runs_no_code_of_the_objects_and_ends_on_cycles():
    class Touchy:
        __slots__ = ("queue",)

        def __getattribute__(self, name):
            raise AssertionError(name)

    tensor, touchy = torch.zeros(3, requires_grad=True), Touchy()
    tensor.sum().backward()
    touchy.queue = deque([tensor, touchy])
    found = list(reachable_tensors([touchy], [], ""))
    assert list(map(id, found)) == [id(tensor), id(tensor.grad)]


@pytest.mark.slow
def test_buffers_that_gloos_threads_free_do_not_add_up_over_a_block():
    def sharded(steps):
        return cell(toy("regression", width=128, depth=2), {"steps": steps}, parallel="fsdp2")

    results = run_ranked({"short": sharded(3), "long": sharded(60)})
    short, long = (result.memory.peak_bytes for result in results.values())
    assert long == pytest.approx(short, rel=0.25)


def test_a_rebased_log_forgets_what_another_thread_freed():
    meter, kept = CpuMeter(), []
    with meter.watching(lambda: 100):
        for _ in range(5):
            meter.rebase()
            kept.append(torch.empty(1000, dtype=torch.uint8))
            thread = threading.Thread(target=kept.clear)
            thread.start()
            thread.join()
    assert meter.peaks.peak_bytes == 1100
