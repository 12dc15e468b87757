"""The resources that each Slurm job requests."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

from optlab.analysis.units import read_duration
from optlab.errors import InputError

_SET_BY_OPTLAB = {
    *("array", "chdir", "clusters", "dependency", "error", "job-name", "nodes", "ntasks"),
    *("ntasks-per-node", "open-mode", "output", "parsable", "signal", "test-only", "wait", "wrap"),
}


@dataclass(frozen=True)
class Resources:
    minutes: int = 60
    flags: dict[str, str | bool] = field(default_factory=dict)
    """sbatch's long options, without their dashes."""
    wants_gpu: bool = False

    @classmethod
    def parse(
        cls,
        *,
        partition: str | None = None,
        gpus: int | str | None = None,
        time_limit: int | str | None = None,
        cpus: int | None = None,
        memory: str | None = None,
        account: str | None = None,
        sbatch: Iterable[str] = (),
    ) -> Self:
        flags: dict[str, str | bool] = {}
        if partition is not None:
            flags["partition"] = _matching("--partition", partition, r"[\w.+,-]+", "a name")
        if account is not None:
            flags["account"] = _matching("--account", account, r"[\w.@:+/-]+", "a name")
        if cpus is not None:
            flags["cpus-per-task"] = _matching("--cpus", cpus, r"[1-9]\d*", "1 or more")
        if memory is not None:
            size = _matching("--memory", memory, r"(?i)\d+([KMGT]B?)?", "a size such as 32G")
            flags["mem"] = size.upper().removesuffix("B")
        if wants_gpu := gpus is not None and str(gpus) != "0":
            count = _matching("--gpus", gpus, r"([\w.-]+:)?[1-9]\d*", "such as 1 or a100:2")
            flags["gres"] = f"gpu:{count}"
        for option in [sbatch] if isinstance(sbatch, str) else sbatch:
            # A line break would end the #SBATCH line, and sbatch reads a backslash as an escape.
            pattern = r"(--)?[a-z][a-z-]+(=[^\\\x00-\x1f\x7f]+)?"
            expected = "a long option of sbatch on one line, such as qos=high"
            name, _, value = _matching("--sbatch", option, pattern, expected).partition("=")
            if (name := name.removeprefix("--")) == "time":
                raise InputError("--sbatch time: use --time-limit")
            if name in _SET_BY_OPTLAB or name in flags:
                raise InputError(f"--sbatch {name}: is set by optlab or by another option")
            flags[name] = value or True
        return cls(
            60 if time_limit is None else math.ceil(read_duration(time_limit, "--time-limit") / 60),
            flags,
            wants_gpu,
        )


def _matching(option: str, value: object, pattern: str, expected: str) -> str:
    if not re.fullmatch(pattern, str(value)):
        raise InputError(f"{option}: must be {expected}, not {value!r}")
    return str(value)
