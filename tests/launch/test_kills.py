"""Signals at random moments, in every phase of a tuned suite, change none of its results."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from signal import SIGINT, SIGKILL, SIGTERM
from socket import AF_UNIX, socket

import psutil
import pytest

from optlab.store import ResultFolder

KILLS = 100
SUITE = {
    "workload": "support.killable:make",
    "train": {"steps": 8, "eval_every": 4, "eval_batch_size": 10, "save_every": 3},
    "matrix": {"optimizer": ["adamw", "sgd"]},
    "seeds": [0, 1, 2, 3],
    "tune": {"trials": 4},
}
IN_A_TRIAL = {"import": 0.1, "build": 0.1, "step": 0.02, "evaluation": 0.05, "checkpoint": 0.1}
IN_THE_COMMAND = {"start-up": 0.08, "run record": 0.04, "result": 0.08, "report": 0.25}
CHANCES = IN_A_TRIAL | IN_THE_COMMAND
"""Of a kill, each time that a phase is reached."""


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def finished(folder):
    """The files of the finished trials. Every other result must be one that runs again."""
    store, found = ResultFolder(folder), {}
    for result in store.results(pytest.fail):
        if not result.stopped_from_outside:
            assert result.status in ("ok", "diverged"), result.reason
            found[result.trial.id] = store.result_path(result.trial).read_bytes()
    return found


def figures(folder):
    store = ResultFolder(folder)
    [run] = store.runs(pytest.fail)
    curves = {r.trial.id: (r.status, r.losses, r.curves) for r in store.results(pytest.fail)}
    return run.tunings, curves


class Sitting:
    """One run of the command. Its victims are that process and its descendants alone."""

    def __init__(self, suite, out, address, log):
        self.out, self.log, self.family = out, log, set()
        self.stored, self.doomed, self.in_start_up = [], None, False
        with log.open("w") as stderr:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "support.killable", "run", suite, "--out", out],
                env=os.environ
                | {"PYTHONPATH": os.pathsep.join(sys.path), "KILLER_ADDRESS": address},
                stdout=subprocess.DEVNULL,
                stderr=stderr,
            )
        self.command = psutil.Process(self.process.pid)

    def phases(self, listener):
        """Each phase that is reached, until the command and all that it started have ended."""
        deadline = time.monotonic() + 300
        while self.process.poll() is None or not all(map(is_gone, self.family)):
            assert time.monotonic() < deadline, [x for x in self.family if not is_gone(x)]
            if not wait([listener], 0.1):
                continue
            with Connection(listener.accept()[0].detach()) as waiting:
                try:
                    phase, pid, detail = waiting.recv()
                except (EOFError, OSError):
                    continue
                if phase == "result" and detail:
                    self.stored.append(detail)
                if phase in ("build", "start-up"):
                    self.descendants()
                yield phase, pid, waiting

    def descendants(self):
        found = []
        with suppress(psutil.NoSuchProcess):
            found = self.command.children(recursive=True)
        self.family.update(found)
        return found

    def kill(self, rng, phase, pid, waiting):
        """The victim and the signal, if one was sent."""
        victim = "command"
        if phase in IN_A_TRIAL:
            victim = rng.choices(["trial", "command", "server", "all"], [10, 4, 2, 1])[0]
        sent = {"server": SIGKILL, "all": SIGTERM}.get(victim) or rng.choice(
            [SIGKILL, SIGKILL, SIGTERM, SIGINT]
        )
        descendants = self.descendants()
        trial = [each for each in descendants if each.pid == pid]
        try:
            targets = {
                "trial": trial,
                "command": [self.command],
                "server": [each for each in descendants if each.ppid() == self.command.pid],
                "all": [self.command, *descendants],
            }[victim]
            if phase == "start-up" or rng.random() < 0.4:  # somewhere after the phase's mark
                waiting.close()
                time.sleep(rng.uniform(0, 3 if phase == "start-up" else 0.01))
                self.descendants()
            if not targets or is_gone(targets[0]):
                return None
            targets[0].send_signal(sent)
        except psutil.NoSuchProcess:
            return None
        for target in targets[1:]:
            with suppress(psutil.NoSuchProcess):
                target.send_signal(sent)
        self.doomed = sent if victim in ("command", "all") else None
        self.in_start_up = phase == "start-up"
        return victim, sent.name

    def check(self, before, last_phase):
        now, said = finished(self.out), self.log.read_text()
        assert before.items() <= now.items(), "a finished trial was lost or ran again"
        # SIGKILL alone can come between a trial's end and its file.
        promised = self.stored[:-1] if self.doomed == SIGKILL else self.stored
        assert set(promised) <= set(now)
        assert said.count(": ok, ") <= len(now) - len(before)
        if not self.in_start_up:  # where Python itself may still be importing
            assert "Traceback" not in said
            late = [0, 1, -self.doomed] if self.doomed and last_phase == "report" else []
            expected = {None: [0, 1], SIGKILL: [-SIGKILL]}.get(self.doomed, [130])
            assert self.process.returncode in expected + late, said
        return now

    def end(self):
        for process in (self.command, *self.descendants(), *self.family):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()


def run_to_the_end(suite, out, listener, rng, kills, wanted):
    """Repeat the command until one run of it is left alone."""
    before = {}
    while True:
        sitting = Sitting(suite, out, listener.getsockname(), out.with_suffix(".log"))
        earlier, phase = len(kills), None
        try:
            for phase, pid, waiting in sitting.phases(listener):
                if len(kills) < wanted and not sitting.doomed and rng.random() < CHANCES[phase]:
                    tuned = any(run.tunings for run in ResultFolder(out).runs(pytest.fail))
                    if done := sitting.kill(rng, phase, pid, waiting):
                        kills.append((*done, phase, "measuring" if tuned else "tuning"))
                        print(len(kills), *kills[-1])
            before = sitting.check(before, phase)
        finally:
            sitting.end()
        if len(kills) == earlier:
            assert sitting.process.returncode == 0
            return


@pytest.mark.slow
def test_a_hundred_random_kills_lose_nothing(tmp_path):
    suite, rng, kills = tmp_path / "suite.json", random.Random(0), []
    suite.write_text(json.dumps(SUITE))
    # Not in tmp_path, which can be too long for a socket's name.
    with tempfile.TemporaryDirectory() as folder, socket(AF_UNIX) as listener:
        listener.bind(str(Path(folder, "killer")))
        listener.listen()
        run_to_the_end(suite, tmp_path / "undisturbed", listener, rng, [], 0)
        while len(kills) < KILLS:
            out = Path(tempfile.mkdtemp(dir=tmp_path))
            run_to_the_end(suite, out, listener, rng, kills, KILLS)
            assert figures(out) == figures(tmp_path / "undisturbed")
            assert not list(out.glob("checkpoints/*/step-*"))
    victims, signals, phases, stages = counts = [Counter(each) for each in zip(*kills, strict=True)]
    print(*map(dict, counts), sep="\n")
    assert set(phases) >= {*IN_A_TRIAL, "result"}
    assert phases["start-up"] < 15
    assert min(victims["command"], victims["trial"], stages["tuning"], stages["measuring"]) > 10
    assert len(signals) == 3
