"""Input past a stated limit is refused within 2 s and 200 MB, by the command as a user runs it."""

import subprocess
import sys
import time

import pytest
from support.resident import MEASURED

from optlab.config.limits import MAX_BYTES, MAX_WRITTEN

SUITE = "workload: gpt\n"
# Parsing is the slow part, so the worst file has its fault after as many values as may be written.
PADDING = f"x-padding: [{'1, ' * (MAX_WRITTEN - 1000)}]\n"


def laughs(form):
    lines = ["x-0: &a0 {x: 1}"]
    for level in range(12):
        aliases = form.format(", ".join([f"*a{level}"] * 9))
        lines.append(f"x-{level + 1}: &a{level + 1} {aliases}")
    return "\n".join(lines)


DOCUMENTS = {
    "size": ("# padding\n" * MAX_BYTES, "larger than the limit"),
    "brackets": ("x-a: " + "[" * 100_000, "nested deeper"),
    "dashes": ("x-a:\n" + "- " * 50_000, "nested deeper"),
    "cycle": ("x-a: &a [*a]", "nested deeper"),
    "values": (f"x-a: [{'1,' * 60_000}]", "keys and values"),
    "nested-values": (f"x-a: [{('[' * 30 + ']' * 30 + ',') * 2000}]", "keys and values"),
    "aliases": (laughs("[{}]"), "expands to more"),
    "merges": (laughs("{{<<: [{}]}}"), "expands to more"),
    "late-aliases": (PADDING + laughs("[{}]"), "expands to more"),
    "long-aliases": (f"x-a: &a {'x' * 60_000}\nx-b: [{'*a, ' * 9000}]", "characters"),
}
AXES = f"x-a: &a [{'off, ' * 300}]\nmatrix: {{compile: *a, layers: *a"
SUITES = {
    "cells": (PADDING + AXES + ", update: *a, adapter: *a}", "cells, and the limit"),
    "trials": (f"{AXES}}}\nseeds: {[*range(MAX_WRITTEN - 1000)]}", "trials, and the limit"),
    "tuning": ("tune: {trials: 1e9}", "less than or equal to 10000"),
}
SCRIPTS = {
    "doubling": ("A=xx\n" + "A=$A$A\n" * 60 + "train --a $A", "a word is over"),
    "long-word": (f"A={'x' * 9000}\ntrain --a {'$A' * 4000}", "a word is over"),
    "long-words": (f"A={'x' * 9000}\ntrain --a {'$A ' * 35_000}", "characters"),
    "many-words": (f"A='{'x ' * 4000}'\ntrain --a {'$A ' * 35_000}", "keys and values"),
    "substitutions": ("train --a " + "$(" * 60_000, "keys and values"),
}
CASES = {
    **{f"run-{k}": ("run", "a.yaml", SUITE + v[0], v[1]) for k, v in (DOCUMENTS | SUITES).items()},
    **{f"plan-{k}": ("plan", "a.yaml", SUITE + v[0], v[1]) for k, v in SUITES.items()},
    **{f"convert-{k}": ("convert", "a.yaml", *v) for k, v in DOCUMENTS.items()},
    **{f"convert-{k}": ("convert", "a.sh", *v) for k, v in SCRIPTS.items()},
}


@pytest.mark.parametrize("case", CASES)
def test_input_past_a_limit_is_refused_at_once(tmp_path, capsys, case):
    command, name, text, cause = CASES[case]
    (tmp_path / name).write_text(text)
    started = time.perf_counter()
    done = subprocess.run(
        [*MEASURED, sys.executable, "-m", "optlab", command, name],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    seconds = time.perf_counter() - started
    cpu_seconds, peak_bytes = map(float, done.stdout.split())
    with capsys.disabled():
        print(f"\n{case}: {seconds:.2f} s ({cpu_seconds:.2f} s of CPU), {peak_bytes / 1e6:.0f} MB")
    assert done.returncode == 2
    assert done.stderr.startswith(f"error: {name}")
    assert cause in done.stderr
    assert peak_bytes < 200e6
    assert seconds < 2
