"""A stand-in for `torch.cuda` that has a queue, timing events and a caching allocator."""

import time

import torch

CUDA = torch.device("cuda", 0)


class QueuedDevice:
    """The host's time passes only as it launches, works or waits. No tensors are involved."""

    def __init__(self, monkeypatch, depth=1024, context_bytes=0):
        self.host_time = 0.0
        self.waits = 0
        self.allocated = self.reserved = self.peak_allocated = self.peak_reserved = 0
        self.context_bytes = context_bytes
        self._depth, self._ends = depth, [0.0]
        real = torch.get_device_module
        monkeypatch.setattr(
            torch, "get_device_module", lambda device: real("cpu") if device.type == "cpu" else self
        )
        monkeypatch.setattr(time, "perf_counter", self.now)

    def now(self):
        return self.host_time

    def launch(self, seconds, host_seconds=0.0):
        """Queue a kernel. As with CUDA, a launch blocks while the queue is full."""
        if len(self._ends) >= self._depth:
            self.host_time = max(self.host_time, self._ends[-self._depth])
        self.host_time += host_seconds
        self._ends.append(self.idle_at() + seconds)

    def idle_at(self):
        return max(self.host_time, self._ends[-1])

    def allocate(self, size):
        self.allocated += size
        self.reserved = max(self.reserved, self.allocated)
        self.peak_allocated = max(self.peak_allocated, self.allocated)
        self.peak_reserved = max(self.peak_reserved, self.reserved)

    def temporary(self, size):
        self.allocate(size)
        self.allocate(-size)

    # The rest is torch.cuda's interface.

    def synchronize(self, device=None):
        self.waits += 1
        self.host_time = self.idle_at()

    def Event(self, enable_timing):
        assert enable_timing
        return _Event(self)

    def memory_allocated(self, device):
        return self.allocated

    def memory_reserved(self, device):
        return self.reserved

    def max_memory_allocated(self, device):
        return self.peak_allocated

    def max_memory_reserved(self, device):
        return self.peak_reserved

    def reset_peak_memory_stats(self, device):
        self.peak_allocated, self.peak_reserved = self.allocated, self.reserved

    def empty_cache(self):
        self.reserved = self.allocated

    def mem_get_info(self, device):
        return 2**40 - self.reserved - self.context_bytes, 2**40


class _Event:
    def __init__(self, device):
        self.device = device

    def record(self):
        self.time = self.device.idle_at()

    def elapsed_time(self, later):
        if later.time > self.device.host_time:
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return (later.time - self.time) * 1e3
