"""`optlab estimate` on a 7B model, through the command as a user runs it."""

import json
import sys
import time
from contextlib import suppress

import psutil
import pytest

LLAMA_7B = {"model_type": "llama", "max_position_embeddings": 4096}  # its defaults are the 7B's
QLORA = ("matrix.layers=nf4", "matrix.adapter=lora", "matrix.checkpointing=recompute")


def estimate(folder, *overrides):
    """Seconds, the largest resident size of any one process, and the rows."""
    (folder / "config.json").write_text(json.dumps(LLAMA_7B))
    words = ["estimate", "config.json", *overrides, "--gpu", "h100", "--format", "json"]
    started, resident = time.perf_counter(), 0
    with (folder / "rows.json").open("w") as file:
        child = psutil.Popen([sys.executable, "-m", "optlab", *words], cwd=folder, stdout=file)
        while child.poll() is None:
            for process in (child, *child.children(recursive=True)):
                with suppress(psutil.Error):
                    resident = max(resident, process.memory_info().rss)
            time.sleep(0.1)
    seconds = time.perf_counter() - started
    rows = json.loads((folder / "rows.json").read_text())
    assert all(row["parameters"] > 6.7e9 and row["max_batch_size"] is not None for row in rows)
    return seconds, resident, rows


@pytest.mark.parametrize(
    "overrides", [("matrix.precision=bf16-true",), QLORA], ids=["full", "qlora"]
)
def test_one_cell_takes_fifteen_seconds_and_little_memory(tmp_path, capsys, overrides):
    seconds, resident, _ = estimate(tmp_path, *overrides)
    with capsys.disabled():
        print(f"\none cell of a 7B model takes {seconds:.1f} s and {resident / 1e6:.0f} MB")
    assert resident < 1.5e9
    assert seconds < 15


def test_the_ladder_takes_ninety_seconds(tmp_path, capsys):
    seconds, _, rows = estimate(tmp_path)
    with capsys.disabled():
        print(f"\nits ladder of {len(rows)} set-ups is estimated in {seconds:.1f} s")
    assert len(rows) == 8
    assert seconds < 90
