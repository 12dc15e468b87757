"""What `torch.cuda` is to a GPU. Registering this module makes it `torch.npu`.

Work is done as it is issued, so streams and events order nothing. Waits are only written down.
"""

import contextlib
import math
import sys
import time
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import torch
from support.simulated.memory import NAME, allocator, caller, resize_storage


@dataclass
class State:
    mps: bool = False
    waits: list = field(default_factory=list)
    """Each time that the host would have waited for the device: (timed step or None, cause)."""
    timed_step: int | None = None


state = State()


def wait(kind):
    state.waits.append((state.timed_step, f"{kind} at {caller()}"))


def synchronize(device=None):
    wait("synchronize")


def is_available():
    return True


is_initialized = is_bf16_supported = is_available


def _is_in_bad_fork():
    return False


def device_count():
    return 1


def current_device():
    return 0


def get_device_properties(device=None):
    size = 2**34 if math.isinf(allocator.cap) else int(allocator.cap)
    return SimpleNamespace(name="Simulated device", total_memory=size)


def _nothing(*args, **kwargs):
    pass


set_device = empty_cache = _nothing


def device(which):
    return contextlib.nullcontext()


stream = device


def get_amp_supported_dtype():
    return [torch.bfloat16, torch.float16]


def memory_allocated(device=None):
    return allocator.live


def max_memory_allocated(device=None):
    return allocator.peak


memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated


def memory_stats(device=None):
    return {}


def reset_peak_memory_stats(device=None):
    allocator.peak = allocator.live


# It draws from the CPU's generator, so that a technique that draws has the CPU's loss.
manual_seed_all = _nothing


def get_rng_state(device=None):
    return torch.get_rng_state()


def set_rng_state(new_state, device=None):
    torch.set_rng_state(new_state)


class _AnyGenerator(type(torch.Generator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, torch._C.Generator)


class Generator(metaclass=_AnyGenerator):
    """Takes the place of torch.Generator, which a back end in Python cannot supply."""

    def __new__(cls, device="cpu"):
        return torch._C.Generator("cpu" if torch.device(device).type == NAME else device)


class Event:
    wait = _nothing
    synchronize = synchronize

    def __init__(self, *args, **kwargs):
        self.time = None

    def record(self, stream=None):
        self.time = time.perf_counter()

    def query(self):
        return True

    def elapsed_time(self, end):
        return 1e3 * (end.time - self.time)


class Stream:
    __init__ = wait_event = wait_stream = _nothing
    synchronize = synchronize

    def record_event(self, event=None):
        event = event or Event()
        event.record()
        return event


def current_stream(device=None):
    return Stream()


default_stream = current_stream


def _pin_memory(tensor, device=None):
    pinned = tensor if tensor.is_pinned() else tensor.clone()
    pinned.untyped_storage().pinned = True
    return pinned


def _defer_errors_of_hooks():
    """Under a back end in Python, an error in a gradient's hook would abort the process."""
    errors, add_hook = [], torch.Tensor.register_post_accumulate_grad_hook
    run_backward = torch.autograd._engine_run_backward

    def guarded(hook, param):
        try:
            return None if errors else hook(param)
        except Exception as error:
            errors.append(error)

    def backward(*args, **kwargs):
        gradients = run_backward(*args, **kwargs)
        if errors:
            raise errors.pop()
        return gradients

    torch.autograd._engine_run_backward = backward
    torch.Tensor.register_post_accumulate_grad_hook = lambda tensor, hook: add_hook(
        tensor, partial(guarded, hook)
    )


def register():
    """Name the back end, and fill in what torch only lets one in C++ provide."""
    module = sys.modules[__name__]
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(NAME, module)
    for name in (
        *("synchronize", "empty_cache", "reset_peak_memory_stats", "memory_allocated"),
        *("max_memory_allocated", "memory_reserved", "max_memory_reserved"),
    ):
        setattr(torch.accelerator, name, getattr(module, name))
    torch.Generator = Generator
    torch.Tensor.record_stream = _nothing
    torch.Tensor.pin_memory = _pin_memory
    torch.Tensor.is_pinned = lambda tensor: hasattr(tensor.untyped_storage(), "pinned")
    resize = torch.UntypedStorage.resize_
    torch.UntypedStorage.resize_ = lambda storage, size: (
        resize_storage if hasattr(storage, "block") else resize
    )(storage, size)
    _defer_errors_of_hooks()
    # Backward passes stay on the calling thread, whose stack says who waits or allocates.
    torch.autograd.set_multithreading_enabled(False)
