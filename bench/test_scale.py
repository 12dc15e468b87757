"""Large plans, large result folders and long trials, each through the command as a user runs it."""

import json
import statistics
import subprocess
import sys
import time

from support import results
from support.resident import MEASURED

MB = 10**6
OPTIMIZERS = (
    "adamw sgd adagrad adafactor muon adamw-8bit lion-8bit schedulefree-adamw galore-adamw "
    "compact-adamw"
)
WATCHED_WORKLOAD = """
import itertools, psutil, torch, optlab

def make():
    inputs = torch.randn(256, 8)
    data = torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True) + torch.randn(256, 1))
    calls = itertools.count()

    def loss(model, batch):
        if next(calls) % 1000 == 0:
            with open("resident.txt", "a") as log:
                print(psutil.Process().memory_info().rss, file=log)
        return (model(batch[0]) - batch[1]).square().mean()

    return optlab.Workload(model=torch.nn.Linear(8, 1), train=data, val=data, loss=loss)
"""


def command(folder, *words):
    """Seconds, the largest resident size of any one process, and the output."""
    started = time.perf_counter()
    words = [*MEASURED, sys.executable, "-m", "optlab", *words]
    output = subprocess.check_output(words, cwd=folder, text=True)
    return time.perf_counter() - started, int(output.split()[-1]), output


def test_ten_thousand_cells_are_planned_in_six_seconds(tmp_path, capsys):
    matrix = {
        "optimizer": [{"name": x, "lr": k / 1e4} for x in OPTIMIZERS.split() for k in range(1, 26)],
        "precision": ["fp32", "bf16-mixed", "fp16-mixed", "bf16-true", "bf16-master"],
        "compile": ["eager", "inductor"],
        "checkpointing": ["none", "recompute"],
        "update": ["after-backward", "in-backward"],
    }
    (tmp_path / "suite.json").write_text(json.dumps({"workload": "gpt", "matrix": matrix}))
    runs = [command(tmp_path, "plan", "suite.json") for _ in range(5)]
    seconds = statistics.median(run[0] for run in runs)
    with capsys.disabled():
        print(f"\n10,000 cells are planned, with their memory, in {seconds:.2f} s")
    assert "10,000 cells" in runs[0][2]
    assert "not predicted" not in runs[0][2]
    assert seconds < 6


def test_a_report_grows_linearly_to_ten_thousand_trials(tmp_path, capsys):
    costs = {}
    for count in (1000, 10_000):
        trials = results.matrix(count // 20, seeds=5, steps=200, precisions=("fp32", "bf16-mixed"))
        folder = results.write(tmp_path / str(count), list(trials))
        assert len(list(folder.glob("trials/*.json"))) == count
        seconds, resident, _ = command(tmp_path, "report", str(folder), "--format", "html")
        costs[count] = seconds, resident
        with capsys.disabled():
            print(f"\n{count:,} trials are reported in {seconds:.1f} s and {resident / MB:.0f} MB")
    assert costs[10_000][0] < min(20, 10 * costs[1000][0])
    assert costs[10_000][1] < min(1000 * MB, 10 * costs[1000][1])


def test_a_long_trial_keeps_its_memory_flat_and_its_report_light(tmp_path, capsys):
    (tmp_path / "model.py").write_text(WATCHED_WORKLOAD)
    suite = {"workload": {"target": "model.py:make"}, "seeds": [0], "train": {"clip": 1.0}}
    (tmp_path / "suite.json").write_text(json.dumps(suite))
    pages = {}
    for steps in (1000, 100_000):
        (tmp_path / "resident.txt").write_text("")
        command(tmp_path, "run", "suite.json", f"train.steps={steps}", "--out", str(steps))
        pages[steps] = (tmp_path / str(steps) / "report.html").stat().st_size
    resident = [int(line) for line in (tmp_path / "resident.txt").read_text().split()]
    assert len(resident) > 100
    settled = resident[10]
    growth = max(resident[10:]) - settled
    with capsys.disabled():
        print(
            f"\nfrom step 10,000 to 100,000 the trial grows by {growth / MB:.1f} MB on "
            f"{settled / MB:.0f} MB; its report takes {pages[100_000] / MB:.2f} MB, and that of "
            f"1,000 steps {pages[1000] / MB:.2f} MB"
        )
    assert growth < 0.02 * settled
    assert pages[100_000] < 1.1 * pages[1000]
