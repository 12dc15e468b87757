"""Like the real recipes, these are pydantic dataclasses, and drop unknown keywords silently."""

from enum import Enum
from typing import ClassVar, Literal

from pydantic.dataclasses import dataclass


class Format(Enum):
    E4M3 = 1
    E5M2 = 2
    HYBRID = 3


@dataclass
class DelayedScaling:
    multiple: ClassVar[int] = 16
    margin: int = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024
    amax_compute_algo: Literal["max", "most_recent"] = "max"
    reduce_amax: bool = True


@dataclass
class Float8CurrentScaling:
    multiple: ClassVar[int] = 16
    fp8_format: Format = Format.HYBRID


@dataclass
class Float8BlockScaling:
    multiple: ClassVar[int] = 128
    fp8_format: Format = Format.E4M3


@dataclass
class MXFP8BlockScaling:
    multiple: ClassVar[int] = 32
    margin: int = 0
    fp8_format: Format = Format.E4M3
