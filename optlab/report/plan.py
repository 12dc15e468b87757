"""A plan in the terminal."""

from typing import Any

from rich.console import Console

from optlab.catalog.host import Host
from optlab.report.text import visible
from optlab.spec.suite import Suite


def print_plan(suite: Suite, host: Host, rows: list[dict[str, Any]], console: Console) -> None:
    for row in rows:
        line = f"{row['status']:<12}{row['label']}  {row['reason'] or ''}"
        console.print(visible(line), markup=False, highlight=False)
