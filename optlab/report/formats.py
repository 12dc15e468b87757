"""Choosing a format, and writing it to a file."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console

from optlab.analysis.comparison import Comparison
from optlab.errors import InputError, suggest
from optlab.files import replacing, write_text
from optlab.report import exports
from optlab.report.latex import render_latex
from optlab.report.markdown import render_markdown, write_pictures
from optlab.report.terminal import print_table

TEXT_FORMATS = ("table", "markdown", "html", "csv", "json", "latex")
PICTURE_FORMATS = ("pdf", "png", "svg")
_FILE_WIDTH = 160


class NoChartsError(InputError):
    """The libraries that draw charts cannot be imported."""


@contextmanager
def drawing_charts() -> Iterator[None]:
    """Around code that imports them. Some machines have torch and little else."""
    try:
        yield
    except ImportError as error:
        remedy = "Run: pip install altair vl-convert-python jinja2 pypdf"
        raise NoChartsError(f"Charts need a library that is missing ({error}). {remedy}") from None


def render(comparison: Comparison, format: str, trials: bool = False) -> str:
    """The report as text. With `trials`, tables and data have a row for each trial."""
    if format == "table":
        out = io.StringIO()
        print_table(comparison, Console(file=out, width=_FILE_WIDTH, color_system=None), trials)
        return out.getvalue()
    if format == "markdown":
        return render_markdown(comparison, trials)
    if format == "latex":
        return render_latex(comparison, trials)
    if format == "html":
        with drawing_charts():
            from optlab.report.html import render_html

            return render_html(comparison)
    rows = comparison.trial_rows if trials else comparison.rows
    if format == "csv":
        return exports.rows_as_csv(comparison.keys(trials), rows)
    if format == "json":
        return exports.rows_as_json(rows)
    raise InputError(f"unknown format '{format}'. {suggest(format, TEXT_FORMATS)}")


def write(
    comparison: Comparison,
    format: str,
    path: Path,
    trials: bool = False,
    charts: Sequence[str] = (),
) -> None:
    """Write the report. Markdown gets a folder of SVG charts beside it.

    `charts` names those that a picture shows, by default all.
    """
    try:
        # The file is renamed into place, which must not replace a link, a pipe or a device.
        path = path.resolve() if path.is_symlink() else path
        if format == "tensorboard":
            exports.write_tensorboard(comparison, path)
        elif path.is_dir():
            raise InputError(f"{path}: is a folder. Name a file for the report.")
        elif path.exists() and not path.is_file():
            raise InputError(f"{path}: is not a regular file. Without -o, the report is printed.")
        elif format == "parquet":
            rows = comparison.trial_rows if trials else comparison.rows
            exports.write_parquet(comparison.keys(trials), rows, path)
        elif format in PICTURE_FORMATS:
            with drawing_charts():
                from optlab.report.pictures import draw

                picture = draw(comparison, format, charts)
            with replacing(path) as temporary:
                temporary.write_bytes(picture)
        elif format == "markdown":
            with drawing_charts():
                pictures = write_pictures(comparison, path)
            write_text(path, render_markdown(comparison, trials, pictures))
        else:
            write_text(path, render(comparison, format, trials))
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror or error}") from None
