"""Running the `gated` workload in other processes, and watching it."""

import json
import subprocess
import sys
import time
from collections import namedtuple
from contextlib import contextmanager
from pathlib import Path

from optlab.store import ResultFolder

STEPS = 200
Start = namedtuple("Start", "seed pid job threads")


def until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)
    return value


def results(folder, purpose="measure"):
    def fail(message):
        raise AssertionError(message)

    found = ResultFolder(folder).results(fail)
    return {(r.trial.cell.label, r.trial.seed): r for r in found if r.trial.purpose == purpose}


def losses(folder):
    found = results(folder)
    assert all(len(result.losses) == STEPS for result in found.values()), found
    return {key: (result.losses, result.val_loss) for key, result in found.items()}


class Gate:
    """A test's side of the workload. Trials that start from now on report to this folder."""

    def __init__(self, folder, monkeypatch):
        self.folder = folder
        (folder / "book").touch()
        monkeypatch.setenv("GATED_FOLDER", str(folder))

    def suite(self, name="suite", **keys):
        workload = {"target": f"{Path(__file__).with_name('gated.py')}:make"}
        suite = {"name": name, "workload": workload, "train": {"steps": STEPS, "batch_size": 4}}
        path = self.folder / "suite.json"
        path.write_text(json.dumps(suite | {"seeds": [0, 1]} | keys))
        return path

    def starts(self):
        lines = map(str.split, (self.folder / "book").read_text().splitlines())
        return [Start(int(seed), int(pid), job, int(n)) for seed, pid, job, n in lines]

    def steps(self, start):
        return int((self.folder / f"steps-{start.pid}").read_text())

    def hold(self, *seeds):
        for seed in seeds:
            (self.folder / f"hold-{seed}").touch()

    def held(self, seed):
        """Wait until the seed's trial crawls."""
        until((self.folder / f"held-{seed}").exists)
        return [start for start in self.starts() if start.seed == seed][-1]

    def release(self, *seeds):
        for seed in seeds:
            (self.folder / f"hold-{seed}").unlink()

    @contextmanager
    def command(self, *arguments):
        """`optlab run` in the background. Its `said()` is its standard error so far."""
        log = self.folder / f"stderr-{time.monotonic_ns()}"
        command = [sys.executable, "-m", "optlab", "run", *map(str, arguments)]
        with log.open("w") as stderr:
            process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=stderr)
        process.said = log.read_text
        try:
            yield process
        finally:
            process.kill()
            process.wait()
            print(process.said())
