"""`optlab init`."""

import shlex
from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from optlab.errors import InputError
from optlab.files import write_text

_FILES = ("suite.yaml", "my_model.py")


def init(folder: Annotated[Path, typer.Argument(help="Where to write them.")] = Path()) -> None:
    """Write a suite and a model to start from."""
    paths = [folder / name for name in _FILES]
    for path in paths:
        if path.exists():
            raise InputError(f"{path}: already exists. Name another folder: optlab init FOLDER")
    for path in paths:
        text = (resources.files("optlab") / "suites" / "starter" / path.name).read_text("utf-8")
        try:
            write_text(path, text)
        except OSError as error:
            raise InputError(f"{path}: cannot be written: {error.strerror}") from None
    typer.echo(f"Wrote {paths[0]} and {paths[1]}. Next: optlab run {shlex.quote(str(paths[0]))}")
