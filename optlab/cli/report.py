"""`optlab report`."""

import sys
from enum import StrEnum, auto
from pathlib import Path
from typing import Annotated

import typer

from optlab.errors import InputError


class ReportFormat(StrEnum):
    TABLE = auto()
    MARKDOWN = auto()
    HTML = auto()
    CSV = auto()
    JSON = auto()
    PARQUET = auto()
    TENSORBOARD = auto()
    LATEX = auto()
    PDF = auto()
    PNG = auto()
    SVG = auto()


_SUFFIXES = {
    ".md": ReportFormat.MARKDOWN,
    ".markdown": ReportFormat.MARKDOWN,
    ".html": ReportFormat.HTML,
    ".htm": ReportFormat.HTML,
    ".csv": ReportFormat.CSV,
    ".json": ReportFormat.JSON,
    ".parquet": ReportFormat.PARQUET,
    ".tex": ReportFormat.LATEX,
    ".pdf": ReportFormat.PDF,
    ".png": ReportFormat.PNG,
    ".svg": ReportFormat.SVG,
}


def report(
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="DIR...", help="Result folders, or pytest-benchmark JSON files."),
    ],
    format: Annotated[
        ReportFormat | None,
        typer.Option(
            case_sensitive=False,
            metavar="NAME",
            help=f"{', '.join(ReportFormat)}. By default what -o's suffix says, or a table.",
        ),
    ] = None,
    trials: Annotated[bool, typer.Option("--trials", help="One row for each trial.")] = False,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="Write here: report.html, charts.pdf, table.tex."
        ),
    ] = None,
    target_loss: Annotated[
        str | None,
        typer.Option(metavar="L", help="By default the baseline's final loss."),
    ] = None,
    chart: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="For pdf, png and svg: only this chart, such as loss-steps. May be repeated.",
        ),
    ] = None,
) -> None:
    """Show stored results as a table, a page, charts or data."""
    from rich.console import Console

    from optlab.analysis.comparison import read_comparison
    from optlab.analysis.units import read_amount
    from optlab.report.formats import PICTURE_FORMATS, TEXT_FORMATS, render, write
    from optlab.report.grid import warn
    from optlab.report.terminal import print_table

    if format is None:
        format = (
            _SUFFIXES.get(output.suffix.lower(), ReportFormat.TABLE)
            if output
            else ReportFormat.TABLE
        )
    if output is None and format not in TEXT_FORMATS:
        raise InputError(f"--format {format} is not printed. Name where to write it with -o.")
    if chart and format not in PICTURE_FORMATS:
        raise InputError("--chart chooses what a picture shows. Add -o with a .pdf, .png or .svg.")
    if output and output.resolve() in [path.resolve() for path in paths if path.is_file()]:
        raise InputError(f"{output}: is one of the inputs, which the report would overwrite.")
    target = None if target_loss is None else read_amount(target_loss, "--target-loss", None)
    whole_curves = trials or format is ReportFormat.TENSORBOARD
    comparison = read_comparison(paths, warn, whole_curves=whole_curves, target_loss=target)
    if output:
        write(comparison, format, output, trials, chart or ())
    elif format is ReportFormat.TABLE:
        print_table(comparison, Console(), trials)
    else:
        # As bytes, so that the output is UTF-8 whatever the locale.
        typer.echo(render(comparison, format, trials).encode(), file=sys.stdout.buffer, nl=False)
    if not any(group.ok for group in comparison.groups):
        raise typer.Exit(1)
