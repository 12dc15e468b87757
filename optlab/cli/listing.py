"""`optlab list`."""

from typing import Annotated

import typer

from optlab.errors import InputError, suggest


def list_techniques(
    axis: Annotated[
        str | None,
        typer.Argument(help="An axis, `workload`, `measure` or `suite`, shown with its options."),
    ] = None,
) -> None:
    """List the techniques, workloads and built-in suites."""
    from rich.console import Console

    from optlab.catalog import KINDS
    from optlab.report.catalog import print_listing

    kinds = (*KINDS, "suite")
    if axis is not None:
        word = axis.lower()
        axis = next((kind for kind in kinds if word in (kind, f"{kind}s")), None)
        if axis is None:
            raise InputError(f"unknown axis '{word}'. {suggest(word, kinds)}")
    for kind in [axis] if axis else kinds:
        print_listing(kind, Console(highlight=False), with_options=axis is not None)
