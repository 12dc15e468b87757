"""Starting ranks, by the harness and by torchrun, and what is left when one dies."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from support.toys import toy
from support.trials import cell

from optlab.launch.attempt import attempt, merge_ranks
from optlab.launch.workers import Workers
from optlab.schema.result import Result
from optlab.schema.trial import Trial

TRAIN = {"steps": 8, "eval_every": 0}


@pytest.fixture(scope="module")
def workers():
    with Workers() as workers:
        yield workers


def run(workers, folder, workload, train=TRAIN, **axes):
    trial = Trial(cell=cell(workload, train, **axes), seed=0)
    return attempt(workers, trial, "cpu", folder, lambda update: None)


def dying(folder, how):
    return {"target": "support.rank_faults:dying", "folder": str(folder), "how": how}


def processes(folder, pattern="*"):
    return [int(path.stem.split("-")[-1]) for path in folder.glob(f"{pattern}.pid")]


@pytest.mark.parametrize(
    ("how", "way", "words"),
    [("killed", "ddp", "rank 1 was killed by SIGKILL"), ("raises", "fsdp2", "no such column")],
)
def test_one_dead_rank_ends_the_trial_and_leaves_no_process(workers, tmp_path, how, way, words):
    result = run(workers, tmp_path, dying(tmp_path, how), parallel=way)
    assert result.status == "crashed"
    assert words in result.reason
    assert len(processes(tmp_path)) == 2
    assert not any(map(psutil.pid_exists, processes(tmp_path)))


def test_ranks_divide_the_threads_and_count_as_the_same_hardware(workers, tmp_path):
    drawing = {"target": "support.rank_faults:drawing", "folder": str(tmp_path)}
    train = TRAIN | {"threads": 2, "steps": 2}
    together = run(workers, tmp_path, drawing, train, parallel="ddp")
    assert [torch.load(tmp_path / f"rank-{rank}.pt")["threads"] for rank in range(2)] == [1, 1]
    assert together.host.hardware == run(workers, tmp_path, toy("regression"), train).host.hardware
    assert together.host.threads == 2


@pytest.mark.parametrize("ranks", [1, 3])
def test_other_numbers_of_ranks_follow_one_process(workers, tmp_path, ranks):
    way = {"name": "fsdp2", "ranks": ranks}
    together = run(workers, tmp_path, toy("regression"), parallel=way)
    alone = run(workers, tmp_path, toy("regression"), TRAIN | {"batch_size": 4 * ranks})
    assert together.status == "ok", together.reason
    assert together.losses == pytest.approx(alone.losses, abs=1e-5)


def test_the_slowest_rank_gives_the_speed_and_the_largest_the_memory():
    def of(seconds, weights, peak):
        memory = {"weight_bytes": weights, "peak_bytes": peak, "state_bytes": None}
        timing = {"step_seconds": seconds}
        return {"status": "ok", "timing": timing, "memory": memory, "notes": [], "inputs": {}}

    merged = merge_ranks([of(1.0, 20, 50), of(3.0, 10, 60), of(2.0, 10, 70)])
    assert merged["timing"] == {"step_seconds": 3.0}
    assert merged["memory"] == {"weight_bytes": 20, "peak_bytes": 70, "state_bytes": None}


def test_under_torchrun_each_process_takes_its_rank_and_rank_0_reports(workers, tmp_path):
    suite = {
        "workload": [dying(tmp_path, how) | {"label": how} for how in ("killed", "lives")],
        "train": TRAIN | {"batch_size": 4, "eval_samples": 16},
        "matrix": {"parallel": ["single", "ddp", {"name": "fsdp2", "ranks": 3}]},
    }
    (tmp_path / "suite.yaml").write_text(json.dumps(suite))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--standalone", "--local-addr", "127.0.0.1"]
    done = subprocess.run(
        [*torchrun, "-m", "optlab", "run", "suite.yaml", "--out", "out", "--device", "cpu"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Report:") == 1
    files = (json.loads(path.read_text()) for path in (tmp_path / "out").rglob("*.json"))
    results = {
        (each.trial.cell.workload.label, each.trial.cell.choices["parallel"].name): each
        for each in (Result.model_validate(file) for file in files if "trial" in file)
    }
    assert results["killed", "single"].status == "ok"
    assert results["killed", "ddp"].status == "crashed"
    assert "rank 1 was killed by SIGKILL" in results["killed", "ddp"].reason
    assert results["lives", "fsdp2"].status == "unavailable"
    assert "ranks: 3, and torchrun started 2" in results["lives", "fsdp2"].reason
    assert len(processes(tmp_path, "lives-0-*")) == len(processes(tmp_path, "lives-1-*")) == 1
    assert not any(map(psutil.pid_exists, processes(tmp_path)))
    by_harness = run(workers, tmp_path, dying(tmp_path, "lives"), parallel="ddp")
    assert results["lives", "ddp"].losses == by_harness.losses
