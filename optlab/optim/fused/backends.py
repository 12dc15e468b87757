"""Choosing a back end. Nothing is imported or compiled before it is needed."""

import importlib.util
import os
import warnings
from functools import partial

import torch

from optlab.optim.fused.batch import Backend
from optlab.optim.fused.cpu.backend import CpuLauncher, instruction_sets
from optlab.optim.fused.cpu.build import library_or_reason
from optlab.optim.fused.reference import ReferenceLauncher

NAMES = ("auto", "triton", "cpu", "cpu-avx512", "cpu-avx2", "cpu-portable", "torch")
#: What "auto" tries on each type of device.
NATIVE = {"cpu": "cpu", "cuda": "triton"}
_REFERENCE = Backend("torch", ReferenceLauncher)


def _cpu(name: str, device: torch.device) -> Backend | str:
    if device.type != "cpu":
        return "it updates tensors on the CPU only"
    if isinstance(reason := library_or_reason(), str):
        return reason
    available = instruction_sets()
    wanted = name.partition("-")[2] or available[-1]
    if wanted not in available:
        return f"this processor has no {wanted} instructions"
    return Backend(f"cpu-{wanted}", partial(CpuLauncher, wanted))


def _triton(device: torch.device) -> Backend | str:
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if interpreted and device.type != "cpu":
        return "with TRITON_INTERPRET=1 it updates tensors on the CPU only"
    if not interpreted and device.type != "cuda":
        return "it needs a CUDA device, or TRITON_INTERPRET=1"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed (pip install triton)"
    if not interpreted and torch.cuda.get_device_capability(device) < (7, 0):
        return "Triton needs compute capability 7.0 or later"
    from optlab.optim.fused.cuda.backend import TritonLauncher, is_interpreted

    if interpreted != is_interpreted():
        return "TRITON_INTERPRET was changed after Triton was imported"
    return Backend("triton", TritonLauncher)


def choose_backend(name: str, device: torch.device) -> Backend:
    """The back end called `name`, for tensors on `device`. Only "auto" ever falls back."""
    if name not in NAMES:
        raise ValueError(f"backend must be one of {', '.join(NAMES)}; got {name!r}")
    wanted = NATIVE.get(device.type, "torch") if name == "auto" else name
    if wanted == "torch":
        return _REFERENCE
    found = _triton(device) if wanted == "triton" else _cpu(wanted, device)
    if isinstance(found, Backend):
        return found
    problem = f"backend {wanted!r} cannot run on {device}: {found}"
    if name != "auto":
        raise ValueError(problem)
    warnings.warn(f"{problem}. Using the much slower backend 'torch'.", stacklevel=2)
    return _REFERENCE
