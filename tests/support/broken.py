"""Deliberate faults for the self-test to find. `check_with` runs in a worker, as a check."""

import os
import signal
import time
from pathlib import Path
from unittest.mock import patch

from optlab.optim.fused import plan
from optlab.optim.fused.cpu import polar
from optlab.schema.selftest import judged
from optlab.targets import load_target
from optlab.worker.meters.clock import Clock
from optlab.worker.meters.memory import CpuMeter


def kernel(spoil):
    """`spoil(weights, before)` follows every launch of a native kernel."""
    run = plan._Part.run

    def spoiled(self, rule, tensors, call):
        before = [each.clone() for each in tensors.weights]
        sums = run(self, rule, tensors, call)
        for pair in zip(tensors.weights, before, strict=True):
            if self.backend.name != "torch":
                spoil(*pair)
        return sums

    return patch.object(plan._Part, "run", spoiled)


FAULTS = {
    "a step 1% too long": lambda: kernel(lambda w, old: w.copy_(old.lerp(w, 1.01))),
    "a last value left out": lambda: kernel(lambda w, old: w.view(-1)[-1].copy_(old.view(-1)[-1])),
    "one NaN": lambda: kernel(lambda w, old: w.view(-1)[0].fill_(float("nan"))),
    "no orthogonalising": lambda: patch.object(polar, "orthogonalize", lambda x, *_, **__: x),
    "a clock 20% fast": lambda: patch.object(
        Clock.__init__, "__defaults__", (lambda: 1.2 * time.perf_counter(),)
    ),
    "processor time": lambda: patch.object(Clock.__init__, "__defaults__", (time.process_time,)),
    "a meter that counts pauses": lambda: patch.object(
        CpuMeter, "paused", CpuMeter.__base__.paused
    ),
    "a meter without marks": lambda: patch.object(CpuMeter, "mark", CpuMeter.__base__.mark),
}


def check_with(device, fault, target, *arguments):
    with FAULTS[fault]():
        return load_target(target)(device, *arguments)


def crash(device):
    os.kill(os.getpid(), signal.SIGSEGV)


def kill_server(device):
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(60)


def note(device, file):
    """Adds a character to the file. It hangs or fails if a file beside it says so."""
    with open(file, "a") as log:
        log.write("x")
    if Path(f"{file}.hang").exists():
        time.sleep(600)
    return judged(["it was told to fail"] * Path(f"{file}.fail").exists(), "fine")
