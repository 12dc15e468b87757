"""The options that say where trials run, listed once for the commands and the Python API."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class LaunchFlag:
    name: str
    metavar: str
    help: str
    kind: Any = str
    """Its type on the command line."""
    for_slurm: bool = True
    default: Any = None
    aliases: tuple[str, ...] = ()


FLAGS = (
    LaunchFlag(
        "devices", "LIST", "One trial at a time on each: 0,1 or all or cpu,cpu.", for_slurm=False
    ),
    LaunchFlag("shard", "I/N", "Run only part I of N, counted from 1.", for_slurm=False),
    LaunchFlag("launcher", "NAME", "local or slurm.", for_slurm=False, default="local"),
    LaunchFlag("partition", "NAME", "The partition."),
    LaunchFlag("gpus", "N", "GPUs: 1, or a100:2. None by default."),
    LaunchFlag("time_limit", "TIME", "90, 4h or 04:00:00. 1h by default."),
    LaunchFlag("cpus", "N", "Cores.", int),
    LaunchFlag("memory", "SIZE", "Main memory, such as 32G.", aliases=("--job-memory",)),
    LaunchFlag("account", "NAME", "The account to charge."),
    LaunchFlag("sbatch", "KEY=VALUE", "Another option of sbatch. May be repeated.", list[str]),
)
SEARCH_FLAGS = tuple(
    replace(flag, name="job_memory", aliases=()) if flag.name == "memory" else flag
    for flag in FLAGS
    if flag.name != "shard"
)
"""A search's own `--memory` is the device's, and each of its rounds needs all of the last."""


def with_flags(
    annotation: Callable[[LaunchFlag], Any], flags: tuple[LaunchFlag, ...] = FLAGS
) -> Callable[[Function], Function]:
    """Show the flags in a function's signature, in place of the `**keywords` that takes them."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *own, _ = signature.parameters.values()
        keyword = inspect.Parameter.KEYWORD_ONLY
        added = [
            inspect.Parameter(flag.name, keyword, default=flag.default, annotation=annotation(flag))
            for flag in flags
        ]
        function.__signature__ = signature.replace(parameters=own + added)  # type: ignore[attr-defined]
        return function

    return decorate
