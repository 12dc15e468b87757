"""One way to treat every type of device."""

import importlib
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from optlab.errors import InputError, suggest

ACCELERATORS = ("cuda", "mps", "xpu", "npu", "mlu")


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


def synchronize(device: torch.device) -> None:
    """Wait for the work that is queued on the device."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def release_cached_memory(device: torch.device) -> None:
    """Give back what the allocator holds unused, so that it counts in no later reserved peak."""
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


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
