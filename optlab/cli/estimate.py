"""`optlab estimate`."""

import json
from typing import Annotated

import typer

from optlab.cli.arguments import Format


def estimate(
    source: Annotated[
        str,
        typer.Argument(
            metavar="MODEL|SUITE",
            help="A name on the Hugging Face hub, a folder, a config.json, a workload or a suite.",
        ),
    ],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=VALUE]...",
            help="Such as train.batch_size=4, workload.context=4096 or matrix.adapter=lora.",
        ),
    ] = None,
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The device's memory: 24GB or 24GiB.")
    ] = None,
    gpu: Annotated[
        str | None, typer.Option(metavar="NAME", help="A card: 4090, t4, a100-40gb, h100.")
    ] = None,
    device: Annotated[
        str, typer.Option(metavar="NAME", help="cuda or cpu. This machine needs no GPU.")
    ] = "cuda",
    format: Annotated[Format, typer.Option(case_sensitive=False)] = Format.TABLE,
) -> None:
    """Predict peak memory and the largest batch that fits, without weights or a GPU."""
    from rich.console import Console

    from optlab.analysis.units import read_bytes
    from optlab.launch.estimate import estimate_source
    from optlab.report.estimate import print_estimate

    limit = None if memory is None else read_bytes(memory, "--memory")
    with Console(stderr=True).status("Tracing"):
        title, cells, host, rows = estimate_source(source, overrides or [], device, gpu, limit)
    if format is Format.JSON:
        typer.echo(json.dumps(rows, indent=2))
    else:
        print_estimate(title, cells, host, rows, Console())
