"""Running one trial in this process, and turning whatever happens into a Result."""

import dataclasses
import random
import re
import sys
import sysconfig
import time
import traceback
from pathlib import Path

import numpy as np
import torch

from optlab.errors import InputError, InvalidError, UnavailableError
from optlab.files import is_full_disk
from optlab.schema.result import Evidence, Result, Status
from optlab.targets import ScriptError, load_target, partly_imported, saved_sources
from optlab.worker.process.recorder import TrialContext

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed")
_ALWAYS_RECORDED = ("torch", "torch-optlab", "numpy", "triton")
_LOADER_KILLED = re.compile(r"DataLoader worker .* is killed by signal: (Killed|Terminated|Hangup)")
_PRELIMINARY = {
    "calibrate": "optlab.worker.train.calibration:time_steps",
    "count": "optlab.worker.train.calibration:count_samples",
    "estimate": "optlab.worker.estimate.peaks:record_estimate",
}
_LIBRARIES = (
    Path(torch.__file__).parents[1],
    Path(__file__).parents[2],
    Path(sysconfig.get_path("stdlib")),
)


class StoppedError(Exception):
    """The trial was asked to stop, and did. The message says when."""


def run_trial(context: TrialContext) -> Result:
    trial, started = context.trial, time.perf_counter()
    measure = trial.cell.measure
    status: Status = "ok"
    reason, stopped = None, False
    try:
        for choice in (trial.cell.workload, *trial.cell.choices.values()):
            sys.path[:0] = [folder for folder in choice.search_path if folder not in sys.path]
        with context.watching_inputs():
            load_target(_PRELIMINARY.get(trial.purpose, measure.technique.target))(context)
    except StoppedError as stop:
        status, reason, stopped = "crashed", f"interrupted {stop}", True
    except (Exception, SystemExit) as error:
        status, reason = classify(error)
        if is_full_disk(error) or _LOADER_KILLED.search(reason):
            status, stopped = "crashed", True  # not the cell's fault, so the next run repeats it
        if status == "crashed":
            traceback.print_exc()
    else:
        if trial.purpose != "estimate":
            context.recorder.evidence += _never_applied(context)
        if failed := [each for each in context.recorder.evidence if not each.holds]:
            status = "inactive"
            reason = " ".join(
                f"{e.technique}: expected {e.claim}; saw {e.observed}." for e in failed
            )
    context.recorder.notes += [
        f"{path.name} has no main guard, so trials saw it as it is at its first call of optlab.run."
        for path in partly_imported
    ]
    recorded = (*_ALWAYS_RECORDED, *trial.cell.versions)
    packages = {
        name: version for name, version in context.host.packages.items() if name in recorded
    }
    host = dataclasses.replace(context.host, packages=packages, threads=context.ranks.threads)
    return Result(
        trial=trial,
        status=status,
        reason=reason,
        stopped_from_outside=stopped,
        host=host,
        inputs=context.inputs.digests(),
        wall_seconds=time.perf_counter() - started,
        **context.recorder.fields(),
    )


def _never_applied(context: TrialContext) -> list[Evidence]:
    """A value that no treatment was applied for would pass the default's result off as its own."""
    return [
        Evidence(
            technique=choice.name,
            claim="it to be applied",
            observed=f"no treatment for the axis {axis}",
            holds=False,
        )
        for axis, choice in context.trial.cell.choices.items()
        if not choice.is_default and axis not in context.applied
    ]


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(x in str(error).lower() for x in _OUT_OF_MEMORY)


def classify(error: BaseException) -> tuple[Status, str]:
    """The status for an exception, and a one-line reason."""
    message = " ".join(str(error).strip().split("\n\n")[0].split())[:600]
    message = message.encode(errors="backslashreplace").decode()  # a file's name need not be UTF-8
    if isinstance(error, InvalidError | InputError | ScriptError):
        return "invalid", message
    if isinstance(error, UnavailableError):
        return "unavailable", message
    if isinstance(error, FloatingPointError):
        return "diverged", message
    if is_out_of_memory(error):
        return "oom", message or "out of memory"
    if isinstance(error, SystemExit):
        return "crashed", f"the trial's code called exit({message}){_place(error)}"
    return "crashed", f"{type(error).__name__}: {message}{_place(error)}"


def _place(error: BaseException) -> str:
    """The last line of the user's own code that the error passed through."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        if frame.filename in saved_sources and frame.line:  # a cell's file name would say nothing
            return f" (in {frame.name}, at `{frame.line[:120]}`)"
        if path.is_file() and not any(path.is_relative_to(folder) for folder in _LIBRARIES):
            return f" (at {path.name}:{frame.lineno})"
    return ""
