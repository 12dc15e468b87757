"""A simulated accelerator, `npu`: a PrivateUse1 back end that computes with the CPU's kernels.

It refuses tensors of two devices in one operator, counts its memory up to an optional cap, and
notes each line that would wait for a GPU. It has no graphs, Triton or code generation, and reaches
no branch on `"cuda"`. A back end cannot be unregistered, so it lives in a process of its own:

    seen = simulated.trial(optimizer="sgd", cap=2**24)   # the arguments of support.trials.trial
    seen.result.status, seen.highest_bytes, seen.timed_waits
    simulated.call(function, *args, mps=True)            # a top-level function that uses "npu"

Inside such a function, `memory.allocator` and `runtime.state.waits` of this package can be read.
"""

import inspect
import multiprocessing
import tempfile
from collections import Counter
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
from dataclasses import dataclass, replace
from functools import cache
from operator import attrgetter

import pytest
import torch
from support.trials import cell

from optlab.launch.attempt import merge_ranks
from optlab.schema.result import Result

_TIMEOUT_SECONDS = 900
_PRIVATE_API = (
    "utils.backend_registration._setup_privateuseone_for_python_backend",
    "_C._acc.create_empty_tensor",
    "_C._construct_storage_from_data_pointer",
    "_C._dispatch_get_all_op_names",
    "_C._dispatch_has_kernel_for_dispatch_key",
    "_C._ExcludeDispatchKeyGuard",
    "UntypedStorage._swap_data_ptr_",
    "library._scoped_library",
    "autograd._engine_run_backward",
)


@dataclass
class Observed:
    result: Result
    highest_bytes: int
    """The most that the device held at any time: building, checks and evaluation included."""
    highest_at: str
    waits_by_step: dict[int, Counter]

    @property
    def timed_waits(self):
        """The waits of the timed step that had the most, by cause and line."""
        return max(self.waits_by_step.values(), key=Counter.total, default=Counter())


def unsupported_reason():
    for name in _PRIVATE_API:
        try:
            attrgetter(name)(torch)
        except AttributeError:
            return f"the simulated device needs torch.{name}, which torch {torch.__version__} lacks"
    return None


@cache
def _process(rank=None):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


@cache
def _rendezvous():
    return tempfile.TemporaryDirectory()


def _submit(process, function, args, kwargs, cap, mps):
    if reason := unsupported_reason():
        pytest.skip(reason)
    from support.simulated import inside

    place = function.__module__, inspect.getfile(function), function.__name__
    return process.submit(inside.call, *place, args, kwargs, cap, mps)


def _forget_processes():
    """The next test gets new ones."""
    _process.cache_clear()
    _rendezvous.cache_clear()


def _answer(running):
    try:
        return running.result(_TIMEOUT_SECONDS)
    except BrokenExecutor:
        _forget_processes()
        raise


def call(function, *args, cap=None, mps=False, **kwargs):
    """What a function returns in the device's process. `cap` is the device's size in bytes."""
    return _answer(_submit(_process(), function, args, kwargs, cap, mps))


def trial(*args, cap=None, mps=False, folder=None, **settings):
    """Of a cell that `support.trials.cell` makes from these arguments."""
    return run(cell(*args, **settings), cap=cap, mps=mps, folder=folder)


def run(made, *, cap=None, mps=False, folder=None):
    """With two ranks, it has the first rank's waits, and the higher of their peaks."""
    made = made.replace(device="npu")
    if made.ranks == 1:
        return call(_trial, made.model_dump_json(), folder, cap=cap, mps=mps)
    assert made.ranks == 2
    text, file = made.model_dump_json(), f"{_rendezvous().name}/ranks"
    running = [
        _submit(_process(rank), _trial, (text, folder, (file, rank)), {}, cap, mps)
        for rank in (0, 1)
    ]
    for finished in as_completed(running, _TIMEOUT_SECONDS):
        if (seen := _answer(finished)).result.status not in ("ok", "inactive"):
            for rank in (0, 1):  # The other would wait for it in a collective.
                for process in _process(rank)._processes.values():
                    process.kill()
            _forget_processes()
            return seen
    both = [each.result() for each in running]
    merged = Result.model_validate(merge_ranks([x.result.model_dump(mode="json") for x in both]))
    return replace(both[0], result=merged, highest_bytes=max(x.highest_bytes for x in both))


def _trial(*args):
    from support.simulated import inside

    return inside.trial(*args)
