"""Asking a worker for shapes, since the parent has no torch."""

from optlab.errors import InputError
from optlab.launch.workers import Workers
from optlab.schema.shapes import Refusal, Shapes, Tensors
from optlab.schema.trial import Cell


def take_shapes(workers: Workers, cells: list[Cell]) -> list[Shapes | str]:
    """A workload whose code kills or hangs its worker costs the plan only its own predictions."""
    payload = {"cells": [cell.model_dump(mode="json") for cell in cells]}
    try:
        timeout = cells[0].train.timeout
        reply = workers.call("optlab.worker.estimate.shapes:shapes", payload, timeout)
    except InputError as error:
        return [str(error).splitlines()[0]] * len(cells)
    return [
        (Refusal(answer) if refused else answer)
        if isinstance(answer, str)
        else Shapes([Tensors(tuple(shape), *rest) for shape, *rest in answer[0]], *answer[1:])
        for answer, refused in zip(reply["shapes"], reply["refused"], strict=True)
    ]
