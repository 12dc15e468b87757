"""A trial's result goes stale when something that it read changes, and only then."""

import os
import sqlite3
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from support.trials import trial

from optlab.data import inputs
from optlab.data.inputs import changed
from optlab.worker.process.input_watch import InputWatch


@pytest.fixture
def home(tmp_path):
    for name in ("project/data/a.txt", "project/data/b.txt", "elsewhere/c.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("1")
    return tmp_path / "project"


def watched(home, act, options=()):
    """A function that names the first input of `act` that has changed since."""
    watch = InputWatch()
    with watch.watching(str(home), options):
        time.sleep(0.02)  # longer than a tick of the file system's clock
        act()
    return lambda: changed(watch.digests(), [str(home)])


def attempt(function, path):
    with pytest.raises(FileNotFoundError):
        function(path)


def write(path):
    path.parent.mkdir(exist_ok=True)
    path.write_text("22")


@pytest.mark.parametrize(
    ("read", "edit", "edited", "named"),
    [
        (lambda p: (p / "data/a.txt").read_text(), write, "data/a.txt", "data/a.txt"),
        (lambda p: (p / "data/a.txt").read_text(), Path.unlink, "data/a.txt", "data/a.txt"),
        (lambda p: np.loadtxt(p / "../elsewhere/c.txt"), write, "../elsewhere/c.txt", None),
        (lambda p: np.memmap(p / "data/a.txt"), write, "data/a.txt", None),  # opened as r+
        (lambda p: os.close(os.open(p / "data/a.txt", os.O_RDONLY)), write, "data/a.txt", None),
        (lambda p: sqlite3.connect(p / "data/a.txt").close(), write, "data/a.txt", None),
        (lambda p: attempt(open, p / "data/new.txt"), write, "data/new.txt", None),
        (lambda p: attempt(os.listdir, p / "more"), write, "more/new.txt", "more"),
        (lambda p: list(p.rglob("*.txt")), write, "data/new.txt", "data"),
        (lambda p: os.listdir(p / "data"), Path.unlink, "data/b.txt", "data"),
    ],
)
def test_a_change_to_what_was_read_is_seen(home, read, edit, edited, named):
    first_change = watched(home, lambda: read(home))
    assert first_change() is None
    edit(home / edited)
    assert first_change() == (named or edited)


def test_a_file_that_a_native_library_keeps_mapped_is_seen(home):
    watch = InputWatch()
    with watch.watching(str(home)):
        mapped = torch.from_file(str(home / "data/a.txt"), size=1, dtype=torch.uint8)
        watch.note_open_files()
    assert (mapped.item(), list(watch.digests())) == (ord("1"), ["data/a.txt"])


def test_a_name_that_is_not_utf8_is_stored_and_followed(home):
    path, watch = home / os.fsdecode(b"caf\xe9.txt"), InputWatch()
    path.write_text("1")
    with watch.watching(str(home)):
        path.read_text()
    assert [name.encode() for name in watch.digests()] == [rb"caf\xe9.txt"]
    assert changed(watch.digests(), [str(home)]) is None
    write(path)
    assert changed(watch.digests(), [str(home)])


def test_what_trials_write_or_the_system_makes_up_is_no_input(home):
    def act(seed):
        data = home / "data"
        for path in data.glob("*.txt"):
            path.read_text()
        os.listdir(home)
        with open(home / "log.txt", "a+") as log:
            log.write("step\n")
        (data / f"loss-{seed}.txt").write_text("1")
        torch.save(torch.tensor(seed), data / "scratch.pt")  # which raises no audit event
        torch.load(data / "scratch.pt")
        (home / f"run{seed}").mkdir()
        os.listdir(home / f"run{seed}")
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "x").write_text("1")
            Path(scratch, "x").read_text()
        for system in (Path("/proc/self/stat"), Path("/proc/uptime")):
            if system.exists():
                system.read_text()
        (data / f"loss-{seed}.txt").rename(data / f"done-{seed}.log")

    trials = [
        watched(home, lambda seed=seed: act(seed), [str(home / "log.txt")]) for seed in (0, 1)
    ]
    for name in ("__pycache__", "out/trials", "out/runs"):
        (home / name).mkdir(parents=True)
    assert [first_change() for first_change in trials] == [None, None]
    write(home / "data/c.txt")
    assert [first_change() for first_change in trials] == ["data", "data"]


def test_data_that_someone_edits_during_the_trial_is_stale(home):
    def act():
        (home / "data/a.txt").read_text()
        assert os.system(f"echo edited > '{home}/data/a.txt'") == 0

    assert watched(home, act)() == "data/a.txt"


def test_data_on_another_machine_does_not_count_as_changed(home):
    assert changed({"/no/such/disk/data.bin": "0" * 64}, [str(home)]) is None


def test_very_many_files_are_known_by_a_pattern(home, monkeypatch):
    monkeypatch.setattr(inputs, "_MOST_DIGESTS", 50)
    paths = [home / f"images/{label}/{number}.jpg" for label in range(30) for number in range(3)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("1")
    watch = InputWatch()
    with watch.watching(str(home)):
        for path in paths:
            path.read_text()
    assert list(watch.digests()) == ["images/*/*.jpg"]
    assert changed(watch.digests(), [str(home)]) is None
    write(paths[-1])
    assert changed(watch.digests(), [str(home)]) == "images/*/*.jpg"


LAZY = """
import os, torch, optlab
from pathlib import Path
HERE = Path(__file__).parent

class Files:
    def __init__(self, folder): self.folder = folder
    def __len__(self): return 24
    def __getitem__(self, index):
        return torch.tensor([float((HERE / self.folder / str(index)).read_text())])

def loss(model, batch):
    value = model(batch).square().mean()
    torch._dynamo.graph_break()
    id(batch)
    return value * float((HERE / "data/a.txt").read_text())

def make():
    return optlab.Workload(torch.nn.Linear(1, 1), loss, Files("train"), Files("val"))
"""


@pytest.mark.parametrize(
    ("train", "axes"), [({"workers": 1}, {}), ({}, {"compile": "aot_eager"})], ids=str
)
def test_a_trial_records_all_that_it_reads_and_nothing_else(home, train, axes):
    data = {f"{folder}/{number}" for folder in ("train", "val") for number in range(24)}
    for name in data:
        write(home / name)
    (home / "lazy.py").write_text(LAZY)
    result = trial(f"{home}/lazy.py:make", {"steps": 6, "eval_samples": 24, **train}, **axes)
    assert result.status == "ok", result.reason
    assert result.inputs.keys() == data | {"data/a.txt", "lazy.py"}
