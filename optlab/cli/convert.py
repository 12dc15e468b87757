"""`optlab convert`."""

from pathlib import Path
from typing import Annotated

import typer

from optlab.errors import InputError
from optlab.files import write_text


def convert(
    file: Annotated[Path, typer.Argument(help="JSON, YAML, a command line or a shell script.")],
    kind: Annotated[
        str | None,
        typer.Option(
            "--from",
            metavar="KIND",
            help="deepspeed, hf, trl, axolotl, llama-factory, swift, fairseq or vall-e; "
            "by default detected from the keys.",
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write the suite here.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an existing output.")] = False,
    strict: Annotated[
        bool,
        typer.Option("--strict", help="Exit with 1 if the suite trains otherwise than the config."),
    ] = False,
) -> None:
    """Turn another tool's config into a suite, and list every key that does not carry over."""
    from optlab.convert import convert_file

    conversion = convert_file(file, kind)
    if output is None:
        typer.echo(conversion.text().encode(), nl=False)
    else:
        _write(output, conversion.text(), file, force)
    typer.echo("\n".join(conversion.remarks()), err=True)
    if strict and conversion.warnings:
        raise typer.Exit(1)


def _write(output: Path, text: str, source: Path, force: bool) -> None:
    try:
        if output.exists():
            if output.samefile(source):
                raise InputError(f"{output}: is the config itself. Name another file.")
            if not force and output.read_bytes() != text.encode():
                raise InputError(f"{output}: already exists. Name another file, or add --force.")
        write_text(output, text)
    except OSError as error:
        raise InputError(f"{output}: cannot be written: {error.strerror}") from None
