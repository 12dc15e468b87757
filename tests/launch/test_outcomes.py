"""Whatever happens to a trial's process is a result, and the suite goes on."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest
from support.toys import toy

import optlab
from optlab.store import ResultFolder

FAULTS = {
    "nan": ("diverged", "the loss was nan at step 3"),
    "raise": ("crashed", r"KeyError: 'no such column' \(at toys.py:\d+\)"),
    "memory": ("oom", "allocate memory"),
    "exit": ("crashed", r"called exit\(3\)"),
    "hard-exit": ("crashed", "exited with status 4 after step 2"),
    "SIGSEGV": ("crashed", "killed by SIGSEGV"),
    "SIGKILL": ("crashed", "killed by SIGKILL"),
    "flood": ("ok", None),
}


def stored(folder):
    results = ResultFolder(folder).results(pytest.fail)
    return {result.trial.cell.label: result for result in results}


def gone(pid):
    deadline = time.monotonic() + 90
    while time.monotonic() < deadline:
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


def test_failures_are_results_and_only_the_missing_run_again(tmp_path):
    workloads = [
        toy("faulty", fault=fault, marker=str(tmp_path / fault), label=fault) for fault in FAULTS
    ]
    suite = {"workload": workloads, "train": {"steps": 6}}
    out = tmp_path / "out"

    def run(**options):
        frame = optlab.run(suite, out, progress=False, **options)
        return {
            label.split(" / ")[0]: status
            for label, status in zip(frame.label, frame.status, strict=True)
        }

    assert run() == {fault: status for fault, (status, _) in FAULTS.items()}
    first = stored(out)
    for fault, (_, reason) in FAULTS.items():
        result = first[f"{fault} / adamw"]
        assert re.search(reason, result.reason) if reason else result.reason is None
        assert len(result.log) < 10_000
    assert len(first["nan / adamw"].losses) == 3
    assert "Traceback" in first["raise / adamw"].log

    run()
    rerun = {label for label, result in stored(out).items() if result != first[label]}
    assert rerun == {"SIGKILL / adamw"}

    assert set(run(retry=True).values()) == {"ok"}
    assert stored(out)["flood / adamw"] == first["flood / adamw"]


def test_a_hang_times_out_and_leaves_no_process(tmp_path):
    suite = {"workload": toy("faulty", fault="hang"), "train": {"steps": 6, "timeout": 5}}
    assert list(optlab.run(suite, tmp_path, progress=False).status) == ["timeout"]
    [result] = stored(tmp_path).values()
    assert gone(int(re.search(r"child (\d+)", result.log)[1]))


def test_processes_share_no_state_and_repeat_bit_for_bit(tmp_path):
    precisions = ["fp32", "bf16-mixed", "bf16-true", "fp32", "tf32"]
    suite = {
        "workload": toy("regression", dropout=0.2),
        "train": {"steps": 20},
        "matrix": {"precision": precisions},
    }
    frame = optlab.run(suite, tmp_path, device="cpu", progress=False)
    assert list(frame.status) == ["ok"] * 4 + ["unavailable"]
    results = stored(tmp_path)
    assert results["fp32 #2"].losses == results["fp32"].losses != results["bf16-mixed"].losses
    assert results["fp32"].host.packages["torch"]

    ResultFolder(tmp_path).result_path(results["fp32"].trial).write_text('{"format": 1, "tri')
    with pytest.warns(UserWarning, match="is not valid JSON"):
        optlab.run(suite, tmp_path, device="cpu", progress=False)
    again = stored(tmp_path)
    assert again["fp32"].losses == results["fp32"].losses
    assert again["bf16-mixed"] == results["bf16-mixed"]


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_stopping_the_command_keeps_finished_trials_and_leaves_no_process(tmp_path, sent, status):
    workloads = [toy("regression"), toy("sleeping", seconds=0.02)]
    (tmp_path / "s.json").write_text(json.dumps({"workload": workloads, "train": {"steps": 300}}))
    process = subprocess.Popen(
        [sys.executable, "-m", "optlab", "run", "s.json", "--out", "out"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stderr=subprocess.PIPE,
        text=True,
    )
    next(line for line in process.stderr if line.startswith("[1/2]"))
    time.sleep(1)
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(sent)
    assert process.wait() == status
    assert "Traceback" not in process.stderr.read()
    assert len(descendants) >= 2
    assert all(gone(each.pid) for each in descendants)
    assert [result.status for result in stored(tmp_path / "out").values()] == ["ok"]


READER = """
from pathlib import Path
from support import toys

def make(named, log):
    with open(log, "a") as file:
        file.write("built\\n")
    return toys.regression(width=int(Path(__file__).with_name("width.txt").read_text()))
"""


def test_editing_the_data_of_a_users_workload_reruns_it_and_its_log_does_not(tmp_path):
    workload = {"target": "reader.py:make", "named": "named.bin", "log": "log.txt"}
    suite = json.dumps({"workload": workload, "train": {"steps": 3}})
    files = {
        "s.json": suite,
        "reader.py": READER,
        "width.txt": "4",
        "named.bin": "a",
        "log.txt": "",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)

    def builds(**edits):
        for name, text in edits.items():
            next(tmp_path.glob(f"{name}.*")).write_text(text)
        assert list(optlab.run(tmp_path / "s.json", tmp_path / "out", progress=False).status) == [
            "ok"
        ]
        return (tmp_path / "log.txt").read_text().count("built")

    assert [builds(), builds(), builds(width="8"), builds(named="b")] == [1, 1, 2, 3]
