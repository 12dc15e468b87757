"""Common NVIDIA cards, so that `optlab estimate` can be asked about one by name."""

import re
from typing import NamedTuple

from optlab.errors import InputError


class Gpu(NamedTuple):
    name: str
    gibibytes: int
    capability: tuple[int, int]
    ecc: bool = False
    """GDDR memory with error correction on by default, which takes a sixteenth of it."""

    @property
    def memory_bytes(self) -> int:
        """The total that torch sees. The driver keeps up to 2% of a card."""
        return int(self.gibibytes * 2**30 * (15 / 16 if self.ecc else 1) * 0.98)


# Sizes and capabilities are from Hugging Face's table (huggingface.js, hardware-nvidia.ts), but for
# the B200, of which a DGX has 1,440 GB in eight. A name's first entry is its default size.
GPUS = (
    Gpu("T4", 16, (7, 5), ecc=True),
    *(Gpu("V100", size, (7, 0)) for size in (16, 32)),
    Gpu("A10", 24, (8, 6), ecc=True),
    Gpu("A10G", 24, (8, 6), ecc=True),
    Gpu("A30", 24, (8, 0)),
    Gpu("A40", 48, (8, 6), ecc=True),
    *(Gpu("A100", size, (8, 0)) for size in (80, 40)),
    Gpu("L4", 24, (8, 9), ecc=True),
    Gpu("L40", 48, (8, 9), ecc=True),
    Gpu("L40S", 48, (8, 9), ecc=True),
    Gpu("H100", 80, (9, 0)),
    Gpu("H200", 141, (9, 0)),
    Gpu("B200", 180, (10, 0)),
    Gpu("RTX A4000", 16, (8, 6)),
    Gpu("RTX A5000", 24, (8, 6)),
    Gpu("RTX A6000", 48, (8, 6)),
    Gpu("RTX 6000 Ada", 48, (8, 9)),
    Gpu("RTX PRO 6000", 96, (12, 0)),
    Gpu("RTX 2080 Ti", 11, (7, 5)),
    *(Gpu("RTX 3060", size, (8, 6)) for size in (12, 8)),
    Gpu("RTX 3070", 8, (8, 6)),
    *(Gpu("RTX 3080", size, (8, 6)) for size in (10, 12)),
    Gpu("RTX 3090", 24, (8, 6)),
    Gpu("RTX 4060", 8, (8, 9)),
    *(Gpu("RTX 4060 Ti", size, (8, 9)) for size in (8, 16)),
    Gpu("RTX 4070", 12, (8, 9)),
    Gpu("RTX 4070 Ti", 12, (8, 9)),
    Gpu("RTX 4080", 16, (8, 9)),
    Gpu("RTX 4090", 24, (8, 9)),
    Gpu("RTX 5060", 8, (12, 0)),
    *(Gpu("RTX 5060 Ti", size, (12, 0)) for size in (8, 16)),
    Gpu("RTX 5070", 12, (12, 0)),
    Gpu("RTX 5070 Ti", 16, (12, 0)),
    Gpu("RTX 5080", 16, (12, 0)),
    Gpu("RTX 5090", 32, (12, 0)),
)


def find_gpu(name: str) -> Gpu:
    """Takes `4090`, `a100-40gb`, or a name as nvidia-smi prints it."""
    for gpu in GPUS:
        if _plain(name) in (_plain(gpu.name), _plain(f"{gpu.name}{gpu.gibibytes}")):
            return gpu
    names = ", ".join(dict.fromkeys(gpu.name for gpu in GPUS))
    raise InputError(f"--gpu: unknown card '{name}'. Give its --memory, or one of {names}.")


def _plain(name: str) -> str:
    return re.sub(
        r"nvidia|geforce|tesla|rtx|generation|sxm\d?|pcie|hbm\de?|gi?b|[\W_]", "", name.lower()
    )
