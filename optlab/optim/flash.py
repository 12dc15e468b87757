"""Building FlashOptim's AdamW, which `create` offers as a peer of the compact one."""

from typing import Any

from torch.optim import Optimizer


def flash_adamw(groups: Any, *, master_weight_bits: int, **options: Any) -> Optimizer:
    """The library refuses a correction term that no weight can use, so that is left out."""
    from flashoptim import FlashAdamW

    groups = list(groups)
    bits = min(8 * param.element_size() for group in groups for param in group["params"])
    wider = master_weight_bits if master_weight_bits > bits else None
    return FlashAdamW(groups, master_weight_bits=wider, **options)
