"""The `optlab` command. Each command imports what it needs when it is called."""

import gc
import io
import sys
from typing import Annotated, NoReturn

import typer

from optlab import __version__
from optlab.cli.compare import compare
from optlab.cli.convert import convert
from optlab.cli.doctor import doctor
from optlab.cli.estimate import estimate
from optlab.cli.help import Command, Commands
from optlab.cli.init import init
from optlab.cli.listing import list_techniques
from optlab.cli.plan import plan
from optlab.cli.recommend import recommend
from optlab.cli.report import report
from optlab.cli.run import run
from optlab.cli.search import search
from optlab.cli.selftest import selftest
from optlab.errors import InputError

app = typer.Typer(
    cls=Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
for command in (run, search, plan, estimate, report, recommend, compare, doctor, init, convert):
    app.command(cls=Command)(command)
app.command(cls=Command)(selftest)
app.command("list", cls=Command)(list_techniques)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"optlab {__version__}")
        raise typer.Exit


@app.callback()
def _optlab(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Which optimizer, precision and compiler should I use, and can I trust the answer?"""


def main() -> None:
    gc.set_threshold(100_000)  # commands build many small objects, and few cycles
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for labels that its encoding lacks
    try:
        app(prog_name="optlab")
    except InputError as error:
        _refuse(str(error))
    except OSError as error:
        if error.filename is None:
            raise
        _refuse(f"{error.filename}: {error.strerror}")


def _refuse(message: str) -> NoReturn:
    from optlab.report.text import visible

    print("error:", "\n".join(map(visible, message.split("\n"))), file=sys.stderr)
    sys.exit(2)
