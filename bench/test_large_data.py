"""Preparing a large JSON Lines file takes little memory, and shows a progress bar."""

import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest
from support import tiny_hub
from support.resident import MEASURED

TEXT = "The quick brown fox jumps over the lazy dog. " * 10
FORMS = {
    "text": ({"text": TEXT * 2}, {"tokenizer": "byte"}, 1000),
    "pairs": ({"prompt": TEXT, "completion": TEXT}, {"tokenizer": "byte", "loss_on": "all"}, 1000),
    # The model's own tokenizer, and its template, are far slower than bytes.
    "chats": ({"messages": tiny_hub.chat(TEXT, TEXT)}, {}, 20),
}
LOAD = """
import json, sys
from optlab.config.suite import load_suite

load_suite({"workload": json.loads(sys.argv[1])})
"""


def prepare(folder, workload, record, megabytes):
    """The most memory that any process held, and what a terminal showed."""
    path, line = folder / "large.jsonl", json.dumps(record) + "\n"
    with path.open("w") as file:
        file.writelines(line for _ in range(megabytes * 10**6 // len(line)))
    words = [*MEASURED, sys.executable, "-c", LOAD]
    words.append(json.dumps(workload | {"data": str(path)}))
    environment = os.environ | {"OPTLAB_CACHE": str(folder / "cache"), "TERM": "xterm"}
    screen, terminal = pty.openpty()
    with subprocess.Popen(words, env=environment, stdout=subprocess.PIPE, stderr=terminal) as run:
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # which is how Linux ends a terminal
            while more := os.read(screen, 1 << 16):
                shown += more
        output = run.stdout.read()
    os.close(screen)
    path.unlink()
    assert run.returncode == 0, shown[-2000:]
    return int(output.split()[-1]), shown


@pytest.mark.parametrize("form", FORMS)
def test_memory_does_not_grow_with_the_file(tmp_path, capsys, form):
    record, options, megabytes = FORMS[form]
    workload = {"name": "hf", "model": tiny_hub.llama(tmp_path / "model"), "context": 1024}
    small, _ = prepare(tmp_path, workload | options, record, 1)
    large, shown = prepare(tmp_path, workload | options, record, megabytes)
    with capsys.disabled():
        print(f"\n{form}: {small / 1e6:.0f} MB for 1 MB, {large / 1e6:.0f} MB for {megabytes} MB")
    assert b"Preparing large.jsonl" in shown
    assert large - small < (20 + 0.05 * megabytes) * 10**6
