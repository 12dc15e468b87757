"""Launching the Triton kernels: two launches for a whole batch, and no wait for the device."""

import math
from array import array
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import triton
from torch import Tensor

from optlab.optim.fused.batch import Batch, Call, Kind, Sums
from optlab.optim.fused.cuda import kernel
from optlab.optim.fused.format import BLOCK, DTYPES, ROUNDINGS
from optlab.optim.fused.rules import COEFFICIENTS, RULES, Rule
from optlab.optim.fused.table import Table

WARPS = 4
# A captured graph reads these buffers at every replay, and nothing tells us when it is gone.
_CAPTURED: list[tuple[Tensor | None, ...]] = []
_NOT_WARM = "before each step that you capture in a CUDA graph, take one with the same arguments"


def is_interpreted() -> bool:
    """Triton decides this when it is imported, for its own functions and for ours."""
    return not any(isinstance(f, triton.JITFunction) for f in (kernel.update, triton.language.sum))


def constants(rule: Rule, kind: Kind) -> dict[str, Any]:
    """The compile-time arguments of `kernel.update`."""
    coded = {"momentum": 1, "adam": 2}.get(rule.storage, 0)
    return {
        "RULE": RULES.index(rule),
        "COUPLED": rule.coupled,
        "MOVES": rule.moves,
        "CODED": coded,
        "FLOATS": 0 if coded else len(rule.slots),
        "WEIGHT_TYPE": DTYPES.index(kind.weight_dtype),
        "GRAD_TYPE": DTYPES.index(kind.grad_dtype),
        "MODE": ROUNDINGS.index(kind.rounding),
        "BITS": kind.bits,
        "STRIDE": kind.stride if rule.sampled else 1,
        "FILTERS": kind.channels_last,
        # Sixteen 8-bit codes for each thread make one 16-byte access.
        "ROWS": 16 if coded else 8,
    }


def _log(beta: float) -> float:
    return math.log(beta) if beta else -1e30


def _as_tensor(values: array) -> Tensor:
    dtype = torch.int64 if values.itemsize == 8 else torch.int32
    if not values:  # frombuffer refuses an empty one.
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(values, dtype=dtype)


class TritonLauncher:
    """Runs one rule over one batch."""

    def __init__(self, rule: Rule, batch: Batch) -> None:
        self._device = device = batch.kind.device
        self._constants = constants(rule, batch.kind)
        self._counts_step = rule.counts_step
        self._table = table = Table(rule, batch, self._constants["ROWS"] * BLOCK)
        with self._on_device():
            # A captured upload does not run, and ordinary steps would follow the unwritten table.
            if self._capturing():
                raise RuntimeError(_NOT_WARM)
            self._owners = self._upload(table.owners)
            self._rows = self._upload(table.rows)
        floats: dict[str, Any] = {"dtype": torch.float32, "device": device}
        self._owns = torch.zeros(table.count, kernel.OWN.value, **floats)
        self._coefficients = torch.zeros(COEFFICIENTS + 1, **floats)
        self._sums = torch.zeros(len(table.owners), 2, **floats) if rule.sums else None
        self._spare: Tensor | None = None
        self._stale = True

    def _on_device(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()

    def _capturing(self) -> bool:
        return self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def _upload(self, values: array) -> Tensor:
        # From pinned memory the copy is queued. torch keeps that memory until it is done.
        host = _as_tensor(values)
        staged = host.pin_memory() if self._device.type == "cuda" else host.clone()
        return staged.to(self._device, non_blocking=True)

    def _current_rows(self, weights: Sequence[Tensor], grads: Sequence[Tensor]) -> Tensor:
        self._stale |= self._table.point_at(weights, grads)
        if self._capturing():
            return self._captured_rows()
        if self._device.type == "cuda" and self._spare is None:
            self._spare = _as_tensor(self._table.rows).pin_memory()
        if self._stale:
            self._rows, self._stale = self._upload(self._table.rows), False
        return self._rows

    def _captured_rows(self) -> Tensor:
        """The captured graph's address table, in a buffer that was pinned before capture."""
        host, self._spare = self._spare, None
        if host is None:
            raise RuntimeError(_NOT_WARM)
        host.copy_(_as_tensor(self._table.rows))
        rows = host.to(self._device, non_blocking=True)
        _CAPTURED.append((host, rows, self._owners, self._owns, self._coefficients, self._sums))
        return rows

    def __call__(self, weights: Sequence[Tensor], grads: Sequence[Tensor], call: Call) -> Sums:
        device, fixed = self._device, self._constants
        values, on_device = [0.0] * COEFFICIENTS, {}
        for i, value in enumerate(call.coefficients):
            if isinstance(value, Tensor) and value.device.type == device.type:
                on_device[i] = value
            else:
                values[i] = float(value)
        skip = None if call.skip is None else call.skip.to(device, non_blocking=True)
        count, tiles = self._table.count, len(self._table.owners)

        with self._on_device():
            rows = self._current_rows(weights, grads)
            kernel.advance[(triton.cdiv(count, kernel.ADVANCE_WIDTH.value),)](
                *(rows, count, self._owns, self._coefficients, tuple(values), skip),
                *map(_log, call.betas),
                RULE=fixed["RULE"],
                MOVES=self._counts_step,
            )
            for i, value in on_device.items():
                self._coefficients[i].copy_(value.reshape(()))
            if tiles:
                arguments = rows, self._owners, self._owns, self._coefficients, self._sums
                kernel.update[(tiles,)](*arguments, **fixed, num_warps=WARPS)
        if self._sums is None:
            return 0.0, 0.0
        # Each tile has its own entry: atomic additions would round differently from run to run.
        first, second = self._sums.sum(0, dtype=torch.float64)
        return first, second
