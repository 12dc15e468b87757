"""The self-test's page: Markdown that can be pasted into a public bug report."""

import getpass
import os
import platform
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import optlab
from optlab.analysis.units import as_bytes, counted
from optlab.catalog.host import Host
from optlab.launch.selftest.machine import nvidia_driver
from optlab.launch.selftest.session import Findings
from optlab.plan.selftest import TrialCheck
from optlab.report.text import for_markdown, visible

_LOG_LINES, _MOST_LOGS, _LONGEST_LINE = 15, 10, 400
_ADDRESS = re.compile(r"(?<![\w.])\d{1,3}(\.\d{1,3}){3}(?=\]?:\d)")


def verdict(findings: Findings) -> str:
    counts = findings.counts
    word = "Failed" if counts["failed"] else "Incomplete" if counts["not run"] else "Passed"
    order = ("failed", "passed", "measured", "skipped", "not run")
    return f"{word}: {', '.join(f'{counts[each]} {each}' for each in order if counts[each])}."


def render_page(findings: Findings) -> str:
    reused = f", and reused {counted(findings.reused, 'earlier result')}" * bool(findings.reused)
    blocks = [
        "# optlab self-test",
        f"**{verdict(findings)}** It took {findings.seconds:.0f} s{reused}.",
        "\n".join(f"- {name}: {_cell(fact)}" for name, fact in _facts(findings) if fact),
    ]
    failed = [pair for pair in findings.outcomes if pair[1].status == "failed"]
    if failed:
        blocks.append("## Failures")
    for number, (check, outcome) in enumerate(failed):
        blocks.append(f"**{for_markdown(check.title)}**: {_cell(outcome.detail)}")
        if number < _MOST_LOGS and (lines := anonymous(outcome.log).strip().splitlines()):
            tail = (f"    {visible(line)[:_LONGEST_LINE]}" for line in lines[-_LOG_LINES:])
            blocks.append("\n".join(tail))
    rows = [
        (for_markdown(check.title), outcome.status, _cell(outcome.detail))
        for check, outcome in findings.outcomes
    ]
    blocks += ["## Checks", _table([("check", "result", "seen"), *rows])]
    for check, outcome in findings.outcomes:
        if outcome.table:
            blocks += [f"## {for_markdown(check.title.capitalize())}", _table(outcome.table)]
    return "\n\n".join(blocks) + "\n"


def _facts(findings: Findings) -> Iterator[tuple[str, str | None]]:
    yield "optlab", f"{optlab.__version__}, code {findings.code[:12]}"
    if not (host := findings.host):
        yield "device", "unknown, as the run ended before torch had opened it"
        return
    yield "device", _device(host)
    yield "processor", f"{host.cpu}, {host.threads} of {host.cores} cores"
    yield "python", f"{host.python} on {host.platform}"
    yield "CUDA", host.cuda and f"{host.cuda}, driver {nvidia_driver() or 'unknown'}"
    cells = [check.cell for check, _ in findings.outcomes if isinstance(check, TrialCheck)]
    used = {"triton", "numpy", *(name for cell in cells for name in cell.versions)}
    names = sorted(used & host.packages.keys() - {"torch-optlab"})
    yield "libraries", ", ".join(f"{name} {host.packages[name]}" for name in names)


def _device(host: Host) -> str:
    parts = [f"{host.device}, {host.device_count} x {host.device_name}"]
    parts += [as_bytes(host.memory_bytes)] if host.memory_bytes else []
    parts += ["capability {}.{}".format(*host.capability)] if host.capability else []
    return ", ".join(parts)


def _cell(text: str) -> str:
    return for_markdown(anonymous(text)[: 2 * _LONGEST_LINE])


def _table(rows: Iterable[Sequence[str]]) -> str:
    titles, *rest = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in [titles, ["---"] * len(titles), *rest])


def anonymous(text: str) -> str:
    """Without the folders, names and addresses that would identify the user or the machine."""
    home = os.path.expanduser("~")
    folders = {
        os.getcwd(): ".",
        sys.base_prefix: "PYTHON",
        sys.prefix: "PYTHON",
        sysconfig.get_path("purelib"): "site-packages",
        str(Path(optlab.__file__).parent): "optlab",
        home: "~",
    }
    folders |= {os.path.realpath(folder): short for folder, short in folders.items()}
    for folder in sorted(folders.keys() - {"/"}, key=len, reverse=True):
        text = re.sub(rf"{re.escape(folder)}(?![\w-])", folders[folder], text)
    node = platform.node()
    names = {node: "HOST", node.partition(".")[0]: "HOST", Path(home).name: "USER"}
    with suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "USER"
    for name in sorted(filter(None, names), key=len, reverse=True):
        text = re.sub(rf"(?i)(?<![^\W_]){re.escape(name)}(?![^\W_])", names[name], text)
    return _ADDRESS.sub("ADDRESS", text)
