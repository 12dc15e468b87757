"""How fast a device moves memory."""

import torch

from optlab.worker.meters.clock import seconds_of

_CPU_BYTES, _ACCELERATOR_BYTES = 2**27, 2**29
"""Of each buffer: the two together outgrow most caches."""
_COPIES = 5


def copy_bytes_per_second(device: torch.device) -> float:
    """Bytes read plus bytes written in the fastest of a few copies of a large tensor."""
    size = _CPU_BYTES if device.type == "cpu" else _ACCELERATOR_BYTES
    source = torch.ones(size // 4, dtype=torch.float32, device=device)
    target = source.clone()  # so that no timed copy is the first to touch a page
    return 2 * size / min(seconds_of(lambda: target.copy_(source), device) for _ in range(_COPIES))
