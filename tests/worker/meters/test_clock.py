import pytest
import torch
from support.queued import CUDA, QueuedDevice

from optlab.analysis.bottlenecks import utilization
from optlab.analysis.sample import UTILIZATION_KEYS
from optlab.worker.meters.clock import Clock, seconds_of


@pytest.fixture
def gpu(monkeypatch):
    return QueuedDevice(monkeypatch)


def block(clock, gpu, *seconds):
    clock.start()
    for each in seconds:
        gpu.launch(each)
        clock.mark("forward")
    clock.stop(len(seconds))


@pytest.mark.parametrize("kind", ["cuda", "xpu", "mps"])
def test_queued_work_counts_and_a_queued_warm_up_does_not(gpu, kind):
    clock = Clock(torch.device(kind, 0), gpu.now)
    gpu.launch(100)
    block(clock, gpu, 1, 1, 1)
    assert clock.step_seconds() == 1
    assert clock.shares() == ({"forward": 1} if kind == "cuda" else {})


def test_a_cell_that_is_quicker_to_enqueue_is_not_taken_for_the_faster(gpu):
    slow = seconds_of(lambda: gpu.launch(16, host_seconds=1), CUDA)
    fast = seconds_of(lambda: gpu.launch(1, host_seconds=5), CUDA)
    assert (slow, fast) == (17, 6)


def test_phases_are_the_devices_and_nothing_waits_within_a_block(gpu):
    clock = Clock(CUDA, gpu.now)
    clock.start()
    waits = gpu.waits
    for _ in range(3):
        for phase, seconds in {"forward": 1, "backward": 2, "optimizer": 5}.items():
            gpu.launch(seconds)
            clock.mark(phase)
    assert gpu.waits == waits
    clock.stop(3)
    assert clock.shares() == {"forward": 1 / 8, "backward": 2 / 8, "optimizer": 5 / 8}


def test_a_pause_leaves_out_its_own_work_alone(gpu):
    clock = Clock(CUDA, gpu.now)
    clock.start()
    gpu.launch(2)
    clock.mark("backward")
    with clock.paused():
        gpu.launch(50)
    gpu.launch(1)
    clock.mark("optimizer")
    clock.stop(1)
    assert (clock.step_seconds(), clock.phases) == (3, {"backward": 2, "optimizer": 1})


def test_speed_spans_whole_periods_of_a_recurring_cost(gpu):
    clock = Clock(CUDA, gpu.now)
    block(clock, gpu, 1, 1, 7)
    block(clock, gpu, 1, 1)
    assert clock.step_seconds(period=3) == 3.0
    assert clock.step_seconds(period=9) == pytest.approx(11 / 5)


def test_shares_of_the_phases():
    times = iter([0, 0, 1, 4, 4])
    clock = Clock(torch.device("cpu"), lambda: next(times))
    clock.start()
    clock.mark("forward")
    clock.mark("backward")
    clock.stop(1)
    assert clock.shares() == {"forward": 0.25, "backward": 0.75}


@pytest.mark.gpu
def test_cuda_time_agrees_with_events():
    clock, matrix = Clock(torch.device("cuda", 0)), torch.randn(4096, 4096, device="cuda")
    matrix @ matrix
    clock.start()
    for _ in range(20):
        matrix @ matrix
        clock.mark("forward")
    clock.stop(20)
    assert clock.step_seconds() == pytest.approx(clock.phases["forward"] / 20, rel=0.2)


def host_figures(gpu, host_seconds, device_seconds, kernels=30, data=0, waits=False):
    """Of a block of 20 steps, in each phase of which the same kernels are launched."""
    clock = Clock(CUDA, gpu.now)
    clock.start()
    for _ in range(20):
        gpu.host_time += data
        clock.mark("data")
        for phase in ("forward", "backward", "optimizer"):
            for _ in range(kernels):
                gpu.launch(device_seconds, host_seconds)
            if waits and phase == "optimizer":
                gpu.synchronize()
            clock.mark(phase)
    clock.stop(20)
    stored = dict.fromkeys(UTILIZATION_KEYS) | clock.host_figures()
    return utilization(stored, clock.step_seconds(), clock.shares()["data"])


def test_enqueue_time_is_the_hosts_own_even_when_the_queue_fills(gpu):
    row = host_figures(gpu, host_seconds=1, device_seconds=10)
    assert (row["enqueue_seconds"], row["host_bound_share"], row["bound_by"]) == (90, 0, None)


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ({"host_seconds": 10, "device_seconds": 1}, "launches"),
        ({"host_seconds": 10, "device_seconds": 1, "waits": True}, "launches"),
        ({"host_seconds": 1, "device_seconds": 10, "waits": True}, None),
        ({"host_seconds": 1, "device_seconds": 10, "kernels": 3000}, None),
        ({"host_seconds": 1, "device_seconds": 10, "data": 2000}, "data"),
        ({"host_seconds": 1, "device_seconds": 10, "data": 500}, None),
    ],
)
def test_a_step_is_bound_by_what_the_device_waits_for(gpu, step, cause):
    assert host_figures(gpu, **step)["bound_by"] == cause
