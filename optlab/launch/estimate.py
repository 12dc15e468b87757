"""Asking a worker for estimates. `estimate_cells` serves any command that has cells."""

import tempfile
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from optlab.catalog.gpus import find_gpu
from optlab.catalog.host import Host
from optlab.catalog.traits import Trait
from optlab.errors import InputError
from optlab.launch.shapes import take_shapes
from optlab.launch.workers import Workers, describe_exit
from optlab.plan.ladder import cells_to_estimate
from optlab.plan.memory import predict_all
from optlab.plan.rows import plan_row
from optlab.schema.estimate import Estimate
from optlab.schema.trial import Cell, Choice, digest

_CAPABILITY = (8, 9)
"""Of a card that is known only by its memory."""
_JOB = "optlab.worker.estimate.peaks:estimates"
_MOST_PROCESSES = 4
_MANY_DEVICES = 2**20
_COMPILES = {Trait.COMPILED, Trait.COMPILES_ITSELF}
_CUDA_KERNELS = ("fp8-te", "flash-adamw")


def estimate_source(
    source: Any, overrides: Sequence[str], device: str, gpu: str | None, memory: int | None
) -> tuple[str, list[Cell], Host, list[dict[str, Any]]]:
    """The title, cells, device and rows of a suite or a model."""
    with Workers() as workers, tempfile.TemporaryDirectory(prefix="optlab-") as scratch:
        host = cache(partial(target_host, workers, device.lower(), gpu, memory))
        title, cells = cells_to_estimate(source, overrides, host, Path(scratch), workers.backends)
        rows = estimate_cells(workers, cells, host())
    if not any(row["parameters"] for row in rows) and len({x["memory_reason"] for x in rows}) == 1:
        raise InputError(f"{title}: {rows[0]['memory_reason'] or rows[0]['reason']}")
    return title, cells, host(), rows


def target_host(workers: Workers, device: str, gpu: str | None, memory: int | None) -> Host:
    """This machine's packages, on the device that is asked about."""
    if device not in ("cuda", "cpu"):
        raise InputError(f"--device: an estimate is for cuda or cpu, not '{device}'")
    if gpu and (memory or device == "cpu"):
        other = "--memory" if memory else "--device cpu"
        raise InputError(f"--gpu sets the device and its memory, so it cannot go with {other}")
    card = find_gpu(gpu) if gpu else None
    here = workers.host("cpu" if device == "cpu" or card else "auto")
    if here.device != device:
        capability = card.capability if card else _CAPABILITY
        here = replace(
            here,
            device="cuda",
            device_name=f"{card.name} ({card.gibibytes} GiB)" if card else "a CUDA device",
            capability=capability,
            memory_bytes=card.memory_bytes if card else None,
            native_dtypes=("bfloat16", "float16") if capability >= (8, 0) else ("float16",),
        )
    return replace(here, memory_bytes=memory or here.memory_bytes, device_count=_MANY_DEVICES)


def estimate_cells(
    workers: Workers, cells: list[Cell], host: Host, *, largest_batch: bool = True
) -> list[dict[str, Any]]:
    """A row for each cell: `plan`'s keys and those of `Estimate`, against `host.memory_bytes`.

    Cells that differ only in lr or compiler share one trace. `largest_batch` takes a few more.
    """
    rows = [plan_row(cell, host) | Estimate().model_dump() for cell in cells]
    valid = [
        (cell, row) for cell, row in zip(cells, rows, strict=True) if row["status"] != "invalid"
    ]
    keys = [_trace_key(cell) for cell, _ in valid]
    distinct = {key: cell for key, (cell, _) in zip(keys, valid, strict=True)}
    found = {
        key: Estimate(memory_reason=why) for key, x in distinct.items() if (why := _no_trace(x))
    }
    wanted = {key: cell for key, cell in distinct.items() if key not in found}
    found |= _ask(workers, wanted, host, largest_batch)
    for key, (cell, row) in zip(keys, valid, strict=True):
        row |= found[key].model_dump()
        if row["basis"] == "traced" and any(map(_is_traced_eagerly, cell.choices.values())):
            row["basis"] = "upper bound"
    # Shapes alone still give a floor.
    failed = [(cell, row) for cell, row in valid if row["memory_reason"]]
    floors = predict_all([cell for cell, _ in failed], partial(take_shapes, workers))
    for (_, row), floor in zip(failed, floors, strict=True):
        row |= vars(floor) | {"memory_reason": row["memory_reason"]}
        least = sum(row[key] or 0 for key in ("weight_bytes", "grad_bytes", "state_bytes"))
        if host.memory_bytes and least > host.memory_bytes:
            row["fits"], row["max_batch_size"] = False, 0 if largest_batch else None
    return rows


def _is_traced_eagerly(choice: Choice) -> bool:
    """The trace has a stand-in for torchao's 8-bit step, and for no other compiled code."""
    return bool(_COMPILES & choice.traits) and choice.name != "torchao-adamw-8bit"


def _trace_key(cell: Cell) -> str:
    choices = {
        axis: [choice.name, choice.options | choice.digests | {"lr": None}]
        for axis, choice in cell.choices.items()
        if axis != "compile"
    }
    return digest([cell.workload.id, cell.measure.id, cell.train.identity(), choices])


def _no_trace(cell: Cell) -> str | None:
    for choice in cell.choices.values():
        if choice.name in _CUDA_KERNELS:
            return f"{choice.name} runs only on a GPU, so only a run there shows its peak"
        if Trait.ENGINE in choice.traits and choice.options.get("offload", "none") != "none":
            return f"{choice.name} offloads, and only a run shows what stays on the device"
    return None


def _runs_alone(cell: Cell) -> bool:
    """A timeout is for one cell, and distributed libraries keep their groups for good."""
    return bool(cell.train.timeout) or Trait.DISTRIBUTED in cell.choices["parallel"].traits


def _ask(
    workers: Workers, cells: dict[str, Cell], host: Host, largest_batch: bool
) -> dict[str, Estimate]:
    """A cell whose code kills or hangs its process loses only its own estimate."""
    found: dict[str, Estimate] = {}
    started: dict[int, str] = {}

    def collect(progress: dict[str, Any]) -> None:
        started[progress["rank"]] = progress["key"]
        if "estimate" in progress:
            found[progress["key"]] = Estimate.model_validate(progress["estimate"])

    while rest := [key for key in cells if key not in found]:
        rest = [key for key in rest if not _runs_alone(cells[key])] or rest[:1]
        timeout = cells[rest[0]].train.timeout
        ranks = max(1, min(len(rest) // 2, host.cores, _MOST_PROCESSES))
        started.update(enumerate(rest[:ranks]))
        payload = {
            "cells": {key: cells[key].model_dump(mode="json") for key in rest},
            "host": asdict(host),
            "largest_batch": largest_batch,
        }
        ended = workers.run(_JOB, payload, timeout=timeout, ranks=ranks, progress=collect)
        if ended["stopped"] == "timeout":
            found.setdefault(rest[0], Estimate(memory_reason="Its trace outlasted train.timeout."))
        elif ended["stopped"]:
            raise KeyboardInterrupt
        for answer in ended["ranks"]:
            if cause := "exit_code" in answer and f"it {describe_exit(answer['exit_code'])}":
                failure = Estimate(memory_reason=f"Its trace failed: {cause}")
                found.setdefault(started[answer["rank"]], failure)
            elif answer.get("failed"):
                raise InputError(f"A worker failed: {answer.get('error') or answer['input_error']}")
    return found
