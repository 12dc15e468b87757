"""The catalog in the terminal, and as the manual's page of techniques."""

from collections.abc import Iterator

from rich.console import Console
from rich.table import Table
from rich.text import Text

from optlab import catalog
from optlab.catalog import Technique
from optlab.config.document import read_document
from optlab.config.suite import built_in_suites
from optlab.report.text import visible


def print_listing(kind: str, console: Console, with_options: bool) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True, style="cyan")
    table.add_column(overflow="fold")
    for name, summary, options in _entries(kind):
        table.add_row(Text(f"  {visible(name)}"), Text(visible(summary)))
        if with_options and options:
            table.add_row("", Text(visible(", ".join(options)), "dim"))
    console.print(kind, style="bold")
    console.print(table)


def manual_page() -> str:
    """The text of docs/techniques.md."""
    lines = [
        "# Techniques",
        "",
        "Each axis's first value is its default. Options show their defaults; one without",
        "a default is left to the library. `optlab list AXIS` prints the same, with any plug-ins.",
        "`python -m optlab.report.catalog > docs/techniques.md` writes this page from the catalog.",
    ]
    for kind in (*catalog.AXES, "measure", "suite"):
        columns = ["Name", "What it is", "Options"][: 2 if kind == "suite" else 3]
        lines += ["", f"## {'Built-in suites' if kind == 'suite' else kind}", ""]
        lines += [f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"]
        for name, summary, options in _entries(kind):
            cells = [f"`{name}`", summary, ", ".join(f"`{option}`" for option in options)]
            lines.append(f"| {' | '.join(cells[: len(columns)])} |")
    return "\n".join(lines)


def _entries(kind: str) -> Iterator[tuple[str, str, list[str]]]:
    if kind == "suite":
        for name, path in built_in_suites().items():
            yield name, " ".join(read_document(path).value.get("description", "").split()), []
    else:
        for entry in catalog.techniques(kind).values():
            yield entry.name, entry.summary, _options(entry)


def _options(entry: Technique) -> list[str]:
    words = []
    for name, option in entry.options.items():
        default = str(option.default).lower() if option.kind == "bool" else option.default
        word = name if option.default is None else f"{name}={default}"
        others = [str(choice) for choice in option.choices if choice != option.default]
        words.append(f"{word} (or {', '.join(others)})" if others else word)
    return words


if __name__ == "__main__":
    print(manual_page())
