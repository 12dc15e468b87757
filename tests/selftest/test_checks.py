"""Each check passes on what is sound, and fails on what is broken."""

import time
from types import SimpleNamespace

import pytest
import torch
from support import broken, simulated
from support.fused import require_backend
from support.queued import CUDA, QueuedDevice

from optlab.optim.fused.muon.polar import choose_method
from optlab.worker.meters.clock import Clock
from optlab.worker.meters.devices import Device
from optlab.worker.selftest import clock, kernels, memory, speed

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("check", "fault"),
    [
        (clock.check_clock, "a clock 20% fast"),
        (clock.check_clock, "processor time"),
        (memory.check_memory_meter, "a meter that counts pauses"),
        (memory.check_memory_meter, "a meter without marks"),
    ],
)
def test_the_cpus_meters(check, fault):
    assert check(CPU).status == "passed"
    with broken.FAULTS[fault]():
        assert check(CPU).status == "failed"


@pytest.mark.parametrize("name", ["compact-adamw", "compact-muon", "prodigy-fused"])
def test_kernels(name):
    require_backend("cpu")
    assert kernels.check_kernels(CPU, name).status == "passed"
    for fault in ("a step 1% too long", "a last value left out", "one NaN"):
        with broken.FAULTS[fault]():
            assert kernels.check_kernels(CPU, name).status == "failed", fault


def test_muons_own_kernel():
    if not choose_method("auto", CPU, kernels.native_backend(CPU)).kernel:
        pytest.skip("this processor orthogonalises with torch's products")
    with broken.FAULTS["no orthogonalising"]():
        assert "bfloat16 weights" in kernels.check_kernels(CPU, "compact-muon").detail


def test_speeds_stand_beside_their_references(monkeypatch):
    require_backend("cpu")
    monkeypatch.setattr(speed, "_CPU_TENSORS", 2)
    monkeypatch.setattr(speed, "copy_bytes_per_second", lambda device: 1e7)
    monkeypatch.setattr(speed, "seconds_of", lambda work, device: 0.5)
    outcome = speed.measure_steps(CPU, "schedulefree-adamw-fused")
    # Seven passes over 2 x 256 x 256 floats in half a second.
    row = ["schedulefree-adamw-fused", "float32", "500.00", "1.00x", "0.0", "73%"]
    assert (outcome.status, outcome.table[2]) == ("measured", row)


@pytest.fixture
def gpu(monkeypatch):
    gpu = QueuedDevice(monkeypatch, context_bytes=500_000_000)

    def spend(seconds):
        gpu.host_time += seconds

    class Block:
        def __init__(self, size, device):
            self.size = size
            gpu.allocate(size)

        def __del__(self):
            gpu.allocate(-self.size)

    work = SimpleNamespace(launch=lambda: gpu.launch(0.04, 1e-4), read_back=gpu.synchronize)
    monkeypatch.setattr(clock, "MatrixWork", lambda device: work)
    monkeypatch.setattr(clock, "monotonic", gpu.now)
    monkeypatch.setattr(clock, "sleep", spend)
    monkeypatch.setattr(Clock.__init__, "__defaults__", (time.perf_counter,))
    monkeypatch.setattr(memory, "allocate", Block)
    return gpu


@pytest.mark.parametrize(
    ("check", "method", "fault"),
    [
        (clock.check_clock, "synchronize", lambda self: None),
        (clock.check_clock, "seconds_between", lambda self, a, b: a.elapsed_time(b)),
        (memory.check_memory_meter, "reset_peaks", lambda self: None),
        (memory.check_memory_meter, "empty_cache", lambda self: None),
    ],
)
def test_cudas_meters_on_a_queue(gpu, monkeypatch, check, method, fault):
    assert check(CUDA).status == "passed"
    monkeypatch.setattr(Device, method, fault)
    if method == "synchronize":  # or CUDA's events would give it away by raising
        monkeypatch.setattr(Device, "seconds_between", lambda self, a, b: b.time - a.time)
    assert check(CUDA).status == "failed"


@pytest.mark.parametrize("left_out", range(5))
def test_the_clock_fails_without_any_one_of_its_waits(gpu, monkeypatch, left_out):
    """At a start, on entering and leaving a pause, at a stop, and after a single call."""
    calls = iter(range(100))
    lost = (0, 1, 2, 3, 7)[left_out]
    monkeypatch.setattr(clock, "_ATTEMPTS", 1)
    monkeypatch.setattr(
        Device, "synchronize", lambda self: next(calls) == lost or gpu.synchronize()
    )
    assert clock.check_clock(torch.device("xpu", 0)).status == "failed"


def on_the_simulated_device():
    device = torch.device("npu", 0)
    found = [clock.check_clock(device), memory.check_memory_meter(device)]
    found += [kernels.check_kernels(device, "compact-adamw"), speed.measure_steps(device)]
    return [(each.status, each.detail) for each in found]


def test_a_device_without_kernels_checks_its_meters_and_skips_the_rest():
    found = simulated.call(on_the_simulated_device)
    assert [status for status, _ in found] == ["passed", "passed", "skipped", "skipped"], found
    assert "no kernels for npu" in found[2][1]
