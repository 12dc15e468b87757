"""Choosing a device, and one interface to every type of device."""

import importlib
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from optlab.errors import InputError, suggest

ACCELERATORS = ("cuda", "mps", "xpu", "npu", "mlu")
CONTEXT_BYTES = 768 * 2**20
"""Enough for CUDA's context, kernels and library handles. NCCL takes about as much again."""
_WITHOUT_EVENTS = ("cpu", "mps", "xpu")
"""Timing events can stall the queues of MPS and XPU, so their steps are not split into phases."""


def _count(kind: str) -> int:
    # Ascend and Cambricon devices register with torch when their packages are imported.
    if not hasattr(torch, kind) and importlib.util.find_spec(f"torch_{kind}"):
        importlib.import_module(f"torch_{kind}")
    module = getattr(torch, kind, None)
    return module.device_count() if module is not None and module.is_available() else 0


def choose_device(name: str) -> torch.device:
    """The device that `--device` names. `auto` is CUDA, then other accelerators, then the CPU."""
    kind, colon, index = name.lower().partition(":")
    if kind == "auto" and not colon:
        kind = next((each for each in ACCELERATORS if _count(each)), "cpu")
    if kind == "cpu":
        return torch.device("cpu")
    if kind not in ACCELERATORS or (colon and not index.isdecimal()):
        hint = suggest(name, ("auto", "cpu", *ACCELERATORS))
        raise InputError(f"--device: unknown device '{name}'. {hint}")
    if int(index or 0) >= (count := _count(kind)):
        raise InputError(
            f"--device {name}: torch {torch.__version__} finds {count} {kind} devices here. "
            "Use --device auto or --device cpu."
        )
    return torch.device(kind, int(index or 0))


class Device:
    """The queue, events, streams and allocator of a device. The meters use nothing else of it.

    It calls the device's torch module by `torch.cuda`'s names. A CPU has no queue, events or
    allocator counters, and an accelerator may lack events or counters.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._module = torch.get_device_module(device)
        self.has_queue = device.type != "cpu"
        self.has_events = hasattr(self._module, "Event") and device.type not in _WITHOUT_EVENTS
        self.has_streams = self.has_queue and hasattr(self._module, "Stream")
        self.has_counters = hasattr(self._module, "max_memory_allocated")

    def synchronize(self) -> None:
        """Wait for the queued work."""
        if self._device.type == "mps":  # of which there is only one
            self._module.synchronize()
        elif self.has_queue:
            self._module.synchronize(self._device)

    def record_event(self) -> Any:
        """Queue a timing event on the current stream, without waiting."""
        event = self._module.Event(enable_timing=True)
        event.record()
        return event

    def seconds_between(self, first: Any, second: Any) -> float:
        """Between two events that the device has passed."""
        return first.elapsed_time(second) / 1e3

    def allocated_bytes(self) -> int:
        return self._module.memory_allocated(self._device)

    def peak_bytes(self) -> tuple[int, int]:
        """The most that was allocated, and the most that was reserved, since `reset_peaks`."""
        module, device = self._module, self._device
        return module.max_memory_allocated(device), module.max_memory_reserved(device)

    def reset_peaks(self) -> None:
        self._module.reset_peak_memory_stats(self._device)

    def empty_cache(self) -> None:
        """Give back what the allocator holds unused, so that no later reserved peak includes it."""
        if self.has_queue:
            self._module.empty_cache()

    def bytes_outside_allocator(self) -> int | None:
        """Device memory in use that torch's allocator does not hold, other processes' included."""
        if not hasattr(self._module, "mem_get_info"):
            return None
        free, total = self._module.mem_get_info(self._device)
        return total - free - self._module.memory_reserved(self._device)

    def bytes_of_other_processes(self) -> int:
        """The least that they hold. Ask before any work, while this process has a bare context."""
        return max(0, (self.bytes_outside_allocator() or 0) - CONTEXT_BYTES)

    def pinned(self, tensor: Tensor) -> Tensor:
        """A host tensor in page-locked memory, from which a copy does not hold up the host."""
        if not (self.has_streams and _is_dense_on_host(tensor)):
            return tensor
        return (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()

    def upload(self, tensors: list[Tensor]) -> list[Tensor]:
        """Copy tensors to a device that has streams, while it still computes what is queued.

        They arrive on a second stream, and are cloned on the first. The second stream then waits
        for the clones before it reuses its memory, so it holds one batch however far ahead the
        host is; with `record_stream` it would hold every batch in the queue.
        """
        module, device = self._module, self._device
        copying, computing = _copy_stream(module, device), module.current_stream(device)
        with module.stream(copying):
            staged = {
                place: self.pinned(tensor).to(device, non_blocking=True)
                for place, tensor in enumerate(tensors)
                if _is_dense_on_host(tensor)
            }
        computing.wait_stream(copying)
        placed = [
            staged[place].clone() if place in staged else tensor.to(device)
            for place, tensor in enumerate(tensors)
        ]
        copying.wait_stream(computing)
        return placed


@cache
def _copy_stream(module: Any, device: torch.device) -> Any:
    return module.Stream(device)


def _is_dense_on_host(tensor: Tensor) -> bool:
    plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    return plain and tensor.is_cpu and not tensor.requires_grad


def random_state(device: torch.device) -> list[Tensor]:
    """The states of torch's generators on the CPU and on the device."""
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return states


def set_random_state(device: torch.device, states: list[Tensor]) -> None:
    torch.set_rng_state(states[0])
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(states[1], device)


@contextmanager
def keeping_random_state(device: torch.device) -> Iterator[None]:
    states = random_state(device)
    try:
        yield
    finally:
        set_random_state(device, states)
