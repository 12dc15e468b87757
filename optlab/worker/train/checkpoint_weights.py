"""Loading a trial's initial weights, and exporting its final ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from optlab.errors import InvalidError, UnavailableError
from optlab.files import file_digest
from optlab.nn import weights as saved
from optlab.optim.dtensors import gathered
from optlab.worker.train.dry_run import preserving_state
from optlab.worker.train.run import Run


def exported_weights(run: Run) -> dict[str, Any]:
    """The weights that evaluation sees, on the CPU: for schedule-free, the averaged ones."""
    with preserving_state(run), run.eagerly(), torch.no_grad(), run.entering("evaluation_context"):
        return tree_map_only(Tensor, _whole_copy, dict(run.updater.whole_weights()))


def _whole_copy(tensor: Tensor) -> Tensor:
    return gathered(tensor).detach().to("cpu", copy=True)


def load_initial_weights(run: Run) -> None:
    """Load `train.init_from` into the plain model, so that casts and swaps start from it.

    A checkpoint with adapters or quantized layers waits in `run.initial_weights` until this
    model has them too.
    """
    if run.cell.train.init_from is None:
        return
    path = Path(run.cell.train.init_from)
    if file_digest(path) != run.cell.train.init_digest:
        raise UnavailableError(f"train.init_from: {path} changed since the run began. Run again.")
    with _refusals():
        weights = saved.read_weights(path)
    if weights.needs_swaps(run.model):
        run.initial_weights = weights
    else:
        load_weights(run, weights)


def load_weights(run: Run, weights: dict[str, Any]) -> None:
    train = run.cell.train
    with _refusals():
        report = saved.load_weights(run.model, weights, strict=train.init_strict)
    run.recorder.details["init_from"] = asdict(report)
    if report.faults:
        name = Path(train.init_from or "").name
        run.recorder.notes.append(
            f"It took {report.loaded} tensors from {name}, which has {report.faults}."
        )


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        cause = str(error).replace(saved.NOT_STRICT, "train.init_strict: false loads the rest.")
        raise InvalidError(f"train.init_from: {cause}") from error
    except ImportError as error:
        raise UnavailableError(f"train.init_from: {error}") from error
