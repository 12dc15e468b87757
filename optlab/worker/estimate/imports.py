"""Importing transformers and bitsandbytes without the slow parts that no trace uses."""

import importlib
from contextlib import suppress

import torch

from optlab.schema.trial import Cell
from optlab.worker.estimate.patching import patched


def import_libraries(cells: list[Cell]) -> None:
    """The libraries stay changed, so this process must do nothing but trace these cells."""
    workloads = [cell.workload for cell in cells]
    choices = [choice for cell in cells for choice in cell.choices.values()]
    with suppress(Exception):  # A broken library fails again in each trace, which reports it.
        if all(
            x.name == "hf" and not (x.target or x.options["trust_remote_code"]) for x in workloads
        ):
            _import_transformers()
        if any(need.package == "bitsandbytes" for x in choices for need in x.technique.needs):
            # Its decorators would import Inductor, though a trace runs all code eagerly.
            with patched(torch, "compile", lambda function, **_: function):
                importlib.import_module("bitsandbytes")


def _import_transformers() -> None:
    """It would import SciPy for the losses of object detection, and torchao to load weights."""
    utils = importlib.import_module("transformers.utils")
    with (
        patched(utils, "is_scipy_available", lambda: False),
        patched(utils, "is_torchao_available", lambda: False),
    ):
        importlib.import_module("transformers.modeling_utils")
