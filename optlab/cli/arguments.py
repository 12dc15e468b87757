"""Arguments that several commands share."""

from enum import StrEnum, auto
from typing import Annotated, Any

import typer

from optlab.launch.flags import LaunchFlag

SuiteAndOverrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[SUITE] [KEY=VALUE]...",
        help="A file or a built-in name (quickstart by default), then overrides: train.steps=50.",
    ),
]
DeviceOption = Annotated[
    str, typer.Option(metavar="NAME", help="auto, cpu, cuda, cuda:N, mps or xpu.")
]


class Format(StrEnum):
    TABLE = auto()
    JSON = auto()


def split_suite(words: list[str] | None, default: str = "quickstart") -> tuple[str, list[str]]:
    first = words[0] if words else "="
    if "=" in first and not first.lower().endswith((".yaml", ".yml", ".json")):
        return default, words or []
    return first, (words or [])[1:]


def launch_option(flag: LaunchFlag) -> Any:
    option = typer.Option(
        "--" + flag.name.replace("_", "-"),
        *flag.aliases,
        metavar=flag.metavar,
        help=flag.help,
        rich_help_panel="For each Slurm job" if flag.for_slurm else None,
    )
    return Annotated[flag.kind | None, option]
