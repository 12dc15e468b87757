"""What runs in the simulated device's process."""

import copyreg
import faulthandler
import importlib
import os
import runpy
import tempfile
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from unittest.mock import patch

import torch
import torch._dynamo
from support.compiling import clean_compiler
from support.simulated import Observed, kernels, runtime
from support.simulated.collectives import import_deepspeed, join_ranks
from support.simulated.memory import NAME, allocator
from support.simulated.runtime import state
from support.trials import host

from optlab.schema.result import Result
from optlab.schema.trial import Cell, Trial
from optlab.worker.meters.clock import Clock
from optlab.worker.process.outcome import run_trial
from optlab.worker.process.ranks import Ranks
from optlab.worker.process.recorder import TrialContext
from optlab.worker.train.loop import Training


@cache
def register():
    faulthandler.enable()
    os.environ["HF_HUB_OFFLINE"] = "1"
    with patch("torch.compile", lambda function, **_: function):  # It compiles as it is imported.
        importlib.import_module("bitsandbytes")
    copyreg.pickle(Result, lambda result: (Result.model_validate_json, (result.model_dump_json(),)))
    runtime.register()
    # Inductor can generate no code for this device, so its graphs run on eager kernels.
    traced = torch._dynamo.lookup_backend("aot_eager")
    torch._TorchCompileInductorWrapper.__call__ = lambda self, graph, inputs: traced(graph, inputs)
    return kernels.register()


_test_file = cache(runpy.run_path)


def call(module, path, name, args, kwargs, cap, mps):
    register()
    # pytest imports test files under names that no other process can.
    importable = module.partition(".")[0] in ("support", "optlab")
    function = (vars(importlib.import_module(module)) if importable else _test_file(path))[name]
    allocator.restart(cap)
    state.waits, state.timed_step = [], None
    with kernels.as_mps() if mps else nullcontext(), clean_compiler():
        return function(*args, **kwargs)


@contextmanager
def _marking_timed_steps():
    """Waits count for a step while it is being taken with the clock running."""
    step, paused, timed_steps = Training._step, Clock.paused, Training._timed_steps

    @contextmanager
    def within(number):
        before, state.timed_step = state.timed_step, number
        try:
            yield
        finally:
            state.timed_step = before

    def timed(self, *args):
        def marked(self, *args):
            with within(self.progress.step + 1):
                step(self, *args)

        with patch.object(Training, "_step", marked):
            timed_steps(self, *args)

    @contextmanager
    def unmarked(self):
        with within(None), paused(self):
            yield

    with patch.object(Training, "_timed_steps", timed), patch.object(Clock, "paused", unmarked):
        yield


def trial(made, folder=None, rank=None):
    """`made` is a cell as JSON. `rank` holds the rendezvous file and this process's number."""
    cell = Cell.model_validate_json(made)
    device, ranks = torch.device(NAME, 0), Ranks()
    if rank:
        ranks = join_ranks(*rank, cell.ranks)
    if cell.choices["parallel"].name == "deepspeed":
        import_deepspeed()
    with _marking_timed_steps(), tempfile.TemporaryDirectory() as scratch:
        places = {"folder": folder, "scratch": Path(scratch)}
        result = run_trial(
            TrialContext(Trial(cell=cell, seed=0), host(NAME), device, ranks=ranks, **places)
        )
    waits = {}
    for step, cause in state.waits:
        if step is not None:
            waits.setdefault(step, Counter())[cause] += 1
    return Observed(result, allocator.highest, allocator.highest_at, waits)
