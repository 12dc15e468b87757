"""The simulated device's tensors, whose values lie in CPU memory, and its counting allocator."""

import math
import sys
from pathlib import Path

import torch

import optlab

NAME = "npu"
"""torch's one spare back end takes this name, which `--device` accepts."""
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_PACKAGE = str(Path(optlab.__file__).parent) + "/"
_SET = torch.ops.aten.set_.source_Storage_storage_offset


def caller():
    """The innermost line of optlab on the stack, as `file:line (function)`."""
    frame = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    if frame is None:
        return "outside optlab"
    code = frame.f_code
    return f"{code.co_filename.removeprefix(_PACKAGE)}:{frame.f_lineno} ({code.co_name})"


class Allocator:
    """Counts the exact bytes of live storages. It neither rounds, nor caches, nor sees the
    workspace inside an operator."""

    def __init__(self):
        self.epoch = 0
        self.restart()

    def restart(self, cap=None):
        """Start empty, as a new process would: libraries keep constants from earlier calls."""
        self.epoch, self.live = self.epoch + 1, 0
        self.cap = math.inf if cap is None else cap
        self.peak = 0
        """As torch's `max_memory_allocated`, which a meter resets."""
        self.highest, self.highest_at = 0, ""
        """The peak that no meter resets, and the line that reached it."""

    def take(self, size):
        level = self.live + size
        if level > self.cap and size > 0:
            raise torch.OutOfMemoryError(
                f"{NAME} out of memory: {caller()} asked for {size} bytes, with {self.live} of "
                f"{self.cap} in use"
            )
        self.live = level
        self.peak = max(self.peak, level)
        if level > self.highest:
            self.highest, self.highest_at = level, caller()


allocator = Allocator()


class Block:
    """The CPU storage behind a device storage, counted for as long as that one lives."""

    size = 0

    def __init__(self, storage):
        self.storage, self.allocator, self.epoch = storage, allocator, allocator.epoch
        self.count(storage.nbytes())

    def count(self, size):
        self.allocator.take(size - self.size)
        self.size = size

    def __del__(self):
        if self.epoch == self.allocator.epoch:
            self.allocator.live -= self.size


def _pointing_at(storage):
    where = torch.device(NAME, 0)
    return torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), where, storage.nbytes()
    )


def to_device(tensor):
    """A device tensor that takes over a CPU tensor's memory."""
    storage = _pointing_at(tensor.untyped_storage())
    storage.block = Block(tensor.untyped_storage())
    made = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    _SET.redispatch(
        CPU_KERNEL, made, storage, tensor.storage_offset(), tensor.shape, tensor.stride()
    )
    return made


def to_host(tensor):
    """A CPU tensor over a device tensor's memory."""
    storage = tensor.untyped_storage().block.storage
    if tensor.numel() and not storage.nbytes():
        raise RuntimeError(f"{caller()} used a tensor whose memory was released")
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def resize_storage(storage, size):
    storage.block.count(size)
    storage.block.storage.resize_(size)
    storage._swap_data_ptr_(_pointing_at(storage.block.storage))
    return storage


def follow(tensor, view):
    """Give a device tensor the size that an operator gave to its CPU view."""
    if tensor.shape != view.shape or tensor.stride() != view.stride():
        storage = resize_storage(tensor.untyped_storage(), view.untyped_storage().nbytes())
        _SET.redispatch(
            CPU_KERNEL, tensor, storage, view.storage_offset(), view.shape, view.stride()
        )
