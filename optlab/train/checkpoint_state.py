"""What a checkpoint holds of a run, as tensors and plain values."""

import random
from array import array
from typing import Any

import numpy as np
import torch

from optlab.measure.devices import random_state, set_random_state
from optlab.train.checkpoint_files import State
from optlab.train.run import Run

Generators = tuple[list[torch.Tensor], Any, Any]
"""The states of torch's generators, Python's and NumPy's."""


def generators(device: torch.device) -> Generators:
    return random_state(device), random.getstate(), np.random.get_state()


def capture(run: Run, drawn: Generators | None = None) -> State:
    """`drawn` is the random state to go on from, where that is not the present one."""
    torch_state, python_state, (kind, keys, *rest) = drawn or generators(run.device)
    recorder = run.recorder
    return {
        "layers": run.cell.choices["layers"].name,
        "adapter": run.cell.choices["adapter"].name,
        "model": run.updater.model_state(),
        "updater": run.updater.state_dict(),
        "treatments": {axis: each.state_dict() for axis, each in run.treatments.items()},
        "random": {
            "torch": torch_state,
            "python": python_state,
            "numpy": (kind, keys.tolist(), *rest),
        },
        "recorder": {
            "losses": torch.from_numpy(np.array(recorder.losses, dtype=np.float64)),
            "curves": recorder.curves,
            "figures": recorder.figures,
            "notes": recorder.notes,
            "details": recorder.details,
        },
    }


def restore(run: Run, state: State) -> None:
    """All but the random state, which comes last: finding the place in the data may draw on it."""
    run.updater.load_model_state(state["model"])
    run.updater.load_state_dict(state["updater"])
    for axis, treatment in run.treatments.items():
        treatment.load_state_dict(state["treatments"][axis])
    recorder, saved = run.recorder, state["recorder"]
    recorder.losses = array("d", saved["losses"].tolist())
    recorder.curves = saved["curves"]
    recorder.figures |= saved["figures"]
    recorder.details |= saved["details"]
    recorder.notes[:] = dict.fromkeys([*saved["notes"], *recorder.notes])


def restore_generators(device: torch.device, state: State) -> None:
    saved = state["random"]
    set_random_state(device, saved["torch"])
    random.setstate(saved["python"])
    np.random.set_state(saved["numpy"])
