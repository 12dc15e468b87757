import pytest
import torch

from optlab.worker.meters.clock import Clock


class QueuedDevice:
    """Work passes no time until someone waits for it."""

    def __init__(self):
        self.time = self.queued = 0.0
        self.clock = Clock(torch.device("xpu"), lambda: self.time, self.wait)

    def wait(self, device):
        self.time, self.queued = self.time + self.queued, 0.0

    def block(self, *seconds):
        self.clock.start()
        self.queued += sum(seconds)
        self.clock.stop(len(seconds))


def test_queued_work_counts_and_a_queued_warm_up_does_not():
    device = QueuedDevice()
    device.queued = 100.0
    device.block(1.0, 1.0, 1.0)
    assert device.clock.step_seconds() == 1.0


def test_a_pause_leaves_out_its_own_work_alone():
    device = QueuedDevice()
    device.clock.start()
    device.queued += 2.0
    with device.clock.paused():
        device.queued += 50.0
    device.clock.stop(1)
    assert device.clock.step_seconds() == 2.0


def test_speed_spans_whole_periods_of_a_recurring_cost():
    device = QueuedDevice()
    device.block(1, 1, 7)
    device.block(1, 1)
    assert device.clock.step_seconds(period=3) == 3.0
    assert device.clock.step_seconds(period=9) == pytest.approx(11 / 5)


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
