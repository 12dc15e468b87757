"""Capturing and restoring a run's state, as tensors and plain values."""

import random
from array import array

import numpy as np
import torch

from optlab.worker.meters.devices import random_state, set_random_state
from optlab.worker.train.checkpoint_files import CheckpointState
from optlab.worker.train.run import Run


def generators(device: torch.device) -> CheckpointState:
    return {"torch": random_state(device), **_host_generators()}


def _host_generators() -> CheckpointState:
    kind, keys, *rest = np.random.get_state()
    return {"python": random.getstate(), "numpy": (kind, keys.tolist(), *rest)}  # type: ignore[attr-defined]


class StepStart:
    """The RNG state before a step, in case the step fails. Saving it counts in the step time.

    Python's and NumPy's states are slow to read, so they are left out until the workload is seen to
    use them.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._step = device, -1
        self._state: CheckpointState = {}
        self._untouched: CheckpointState | None = _host_generators()

    def note(self, step: int) -> None:
        self._step = step
        whole = self._untouched is None
        self._state = generators(self._device) if whole else {"torch": random_state(self._device)}

    def review(self) -> None:
        """Check whether Python's or NumPy's RNG was used. Call it while the clock is stopped."""
        if self._untouched != _host_generators():
            self._untouched = None

    def before(self, step: int) -> CheckpointState:
        """The saved RNG state, if it was taken after exactly `step` steps."""
        return self._state if step == self._step else {}


def capture(run: Run, drawn: CheckpointState) -> CheckpointState:
    """The run's state. `drawn` holds RNG states to save in place of the current ones."""
    recorder = run.recorder
    return {
        "layers": run.cell.choices["layers"].name,
        "adapter": run.cell.choices["adapter"].name,
        "model": run.updater.model_state(),
        "updater": run.updater.state_dict(),
        "treatments": {axis: each.state_dict() for axis, each in run.treatments.items()},
        "random": generators(run.device) | drawn,
        "recorder": {
            "losses": torch.from_numpy(np.array(recorder.losses, dtype=np.float64)),
            "curves": recorder.curves,
            "figures": recorder.figures,
            "notes": recorder.notes,
            "details": recorder.details,
        },
    }


def restore(run: Run, state: CheckpointState) -> None:
    """Restore all but the RNG state. That comes last, since seeking in the data may use the RNG."""
    run.updater.load_model_state(state["model"])
    run.updater.load_state_dict(state["updater"])
    for axis, treatment in run.treatments.items():
        if axis in state["treatments"]:  # an older checkpoint lacks the axes added since
            treatment.load_state_dict(state["treatments"][axis])
    recorder, saved = run.recorder, state["recorder"]
    recorder.losses = array("d", saved["losses"].tolist())
    recorder.curves = saved["curves"]
    recorder.figures |= saved["figures"]
    recorder.details |= saved["details"]
    recorder.notes[:] = dict.fromkeys([*saved["notes"], *recorder.notes])


def restore_generators(device: torch.device, state: CheckpointState) -> None:
    saved = state["random"]
    set_random_state(device, saved["torch"])
    random.setstate(saved["python"])
    np.random.set_state(saved["numpy"])
