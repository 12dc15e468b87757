from types import SimpleNamespace

import pytest
import torch
from support.queued import CUDA, QueuedDevice
from support.toys import toy
from support.trials import trial

from optlab.worker.meters.devices import Device
from optlab.worker.meters.memory import CpuMeter, Peaks, memory_meter
from optlab.worker.meters.storage import paged_bytes, state_of, total_bytes
from optlab.worker.train.footprint import Footprint

WIDE = toy("regression", width=256, depth=4)
PARAMETERS = 8 * 256 + 256 + 2 * 256 + 4 * (256 * 256 + 256) + 256 + 1


@pytest.mark.parametrize(
    ("optimizer", "precision", "weight", "state"),
    [("adamw", "fp32", 4, 8), ("sgd", "fp32", 4, 4), ("adamw", "bf16-true", 2, 4)],
)
def test_components_match_the_closed_form(optimizer, precision, weight, state):
    memory = trial(WIDE, {"steps": 3}, optimizer=optimizer, precision=precision).memory
    assert memory.parameters == PARAMETERS
    assert memory.weight_bytes == memory.grad_bytes == weight * PARAMETERS
    assert memory.state_bytes == state * PARAMETERS
    held = (2 * weight + state) * PARAMETERS
    assert held <= memory.peak_bytes <= held + 4 * weight * 256 * 256  # one layer's temporaries


def test_8_bit_state_takes_about_two_bytes():
    memory = trial(WIDE, {"steps": 3}, optimizer="adamw-8bit").memory
    assert memory.state_bytes / PARAMETERS == pytest.approx(2, abs=0.15)
    assert memory.state_bytes_by_dtype["uint8"] == 2 * 4 * 256 * 256


def test_activations_are_what_the_forward_pass_keeps():
    result = trial(toy("regression", width=64, depth=3), {"steps": 3, "batch_size": 512})
    # The input of the norm, and the output of each of the four tanh layers.
    assert result.memory.activation_bytes == pytest.approx(5 * 512 * 64 * 4, rel=0.02)


def test_the_order_of_cells_changes_no_figure():
    def peaks(*names):
        return {name: trial(WIDE, {"steps": 3}, optimizer=name).memory.peak_bytes for name in names}

    assert peaks("adamw", "sgd") == peaks("sgd", "adamw")


def test_the_cpu_meter_sees_a_temporary():
    meter = CpuMeter()
    with meter.watching(lambda: 1000):
        torch.empty(4000, dtype=torch.uint8)
        torch.empty(3000, dtype=torch.uint8)
    assert meter.peaks.peak_bytes == 5000


def test_an_accelerators_peak_covers_timed_steps_but_not_evaluation(monkeypatch):
    gpu = QueuedDevice(monkeypatch)
    gpu.temporary(999)
    meter = memory_meter(CUDA)
    with meter.watching(lambda: 0):
        gpu.temporary(10)
    for training_peak in (20, 15):
        gpu.temporary(training_peak)
        with meter.paused():
            gpu.temporary(500)
    assert meter.peaks.peak_bytes == 20


def test_shared_storage_counts_once():
    tensor = torch.zeros(100)
    assert total_bytes([tensor, tensor[:10], {"again": tensor.view(10, 10)}]) == 400
    assert total_bytes([tensor[:10]], without=[tensor]) == 0


def test_paged_tensors_count_as_state():
    param, paged = torch.zeros(4, requires_grad=True), torch.zeros(1000, dtype=torch.uint8)
    paged.is_paged = True
    optimizer = torch.optim.SGD([param])
    optimizer.state[param] = {"step": torch.tensor(3.0), "state1": paged, "absmax": torch.zeros(4)}
    assert (total_bytes(state_of(optimizer)), paged_bytes(state_of(optimizer))) == (1016, 1000)


def test_reserved_memory_is_that_of_training(monkeypatch):
    gpu = QueuedDevice(monkeypatch, context_bytes=400)
    gpu.allocate(100)
    gpu.temporary(9000)  # a dry run, or autotuning
    meter = memory_meter(CUDA)
    for last in (False, False, True):
        with meter.watching(lambda: 0):
            gpu.temporary(50)
            with meter.paused():  # an inspected update
                gpu.temporary(70)
            gpu.temporary(50)
        with meter.evaluating(lambda: 0, last=last):
            gpu.temporary(600)
        with meter.paused():  # a checkpoint
            gpu.temporary(2000)
    assert meter.peaks == Peaks(
        peak_bytes=150,
        reserved_bytes=150,
        eval_peak_bytes=700,
        eval_reserved_bytes=700,
        context_bytes=400,
    )


def test_a_cuda_graphs_pool_is_reserved_and_no_step_refills_the_cache(monkeypatch):
    gpu, emptied = QueuedDevice(monkeypatch), []
    meter = memory_meter(CUDA)
    monkeypatch.setattr(gpu, "empty_cache", lambda: emptied.append(True))
    with meter.watching(lambda: 0):
        gpu.allocate(100)
        gpu.reserved = gpu.peak_reserved = 1000
    with meter.evaluating(lambda: 0, last=False):
        pass
    with meter.watching(lambda: 0):
        pass
    assert (meter.peaks.peak_bytes, meter.peaks.reserved_bytes, len(emptied)) == (100, 1000, 1)


@pytest.mark.parametrize(
    ("before", "during", "context"),  # the MiB of other processes, and the least and most reported
    [
        (0, 0, (700, 700)),
        (3_000, 3_000, (700, 1_000)),
        (30_000, 30_000, (700, 1_000)),
        (0, 30_000, None),
        (30_000, 0, None),
    ],
)
def test_another_process_is_not_taken_for_the_context(before, during, context, monkeypatch):
    gpu, notes = QueuedDevice(monkeypatch, context_bytes=(500 + before) * 2**20), []
    run = SimpleNamespace(
        device=CUDA,
        treatments={},
        build_peaks={},
        recorder=SimpleNamespace(notes=notes),
        other_processes_bytes=Device(CUDA).bytes_of_other_processes(),
    )
    footprint = Footprint(run)
    with footprint.watching():
        gpu.context_bytes = (700 + during) * 2**20
    found = footprint.metered(0)["context_bytes"]
    assert context[0] <= found / 2**20 <= context[1] if context else found is None
    assert len(notes) == bool(before or during)
