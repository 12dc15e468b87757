"""A results folder that is full, read-only, damaged or from a later release."""

import errno
import json
import os
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import pytest
from support.command import optlab

from optlab.api import write_report
from optlab.errors import InputError
from optlab.launch.launcher import Listener
from optlab.store import ResultFolder

KEPT = Path(__file__).parents[1] / "fixtures" / "format-1" / "results"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPTLAB_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def folder(tmp_path):
    return ResultFolder(shutil.copytree(KEPT, tmp_path / "results"))


@pytest.fixture
def finished():
    found = ResultFolder(KEPT).results(pytest.fail)
    return [each for each in found if (each.status, each.trial.purpose) == ("ok", "measure")]


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", disk]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield disk
    subprocess.run(["umount", disk], check=True)


def failing(code):
    return mock.patch.object(os, "fsync", side_effect=OSError(code, os.strerror(code)))


def test_a_disk_that_fills_during_a_trial_takes_its_result(small_disk, finished):
    folder, (first, second, *_) = ResultFolder(small_disk), finished
    with folder.reserve_space(first.trial):
        with pytest.raises(OSError, match="No space"):
            (small_disk / "filler").write_bytes(bytes(1 << 20))
        folder.write_result(first)
    assert folder.read_result(first.trial, pytest.fail) == first
    with (
        pytest.raises(InputError, match=r"No space.*make room"),
        folder.reserve_space(second.trial),
    ):
        pytest.fail("a trial began with no room for its result")
    assert os.listdir(small_disk / "trials") == [f"{first.trial.id}.json"]


def test_a_result_that_its_folder_refuses_joins_the_next_run(tmp_path, finished):
    folder, result = ResultFolder(tmp_path / "out"), finished[0]
    folder.prepare()
    # Permissions do not stop root, so a file stands where the folder was.
    (folder.path / "trials").rmdir()
    (folder.path / "trials").touch()
    with pytest.raises(InputError, match=r"make it writable.*The last result waits in"):
        folder.write_result(result)
    (folder.path / "trials").unlink()
    ResultFolder(tmp_path / "other").prepare()
    assert not os.listdir(tmp_path / "other" / "trials")
    folder.prepare()
    assert folder.read_result(result.trial, pytest.fail) == result
    assert not list((tmp_path / "cache").rglob("*.json"))


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_write_that_fails_is_a_message_and_keeps_the_earlier_file(folder, finished, code):
    before = {path: path.read_bytes() for path in folder.path.rglob("*.*")}
    for write in (
        folder.prepare,
        lambda: folder.write_result(finished[0].model_copy(update={"reason": "later"})),
        lambda: folder.write_run(folder.runs(pytest.fail)[0]),
        lambda: write_report(folder.path, Listener()),
    ):
        with failing(code), pytest.raises(InputError, match=os.strerror(code)):
            write()
    assert {path: path.read_bytes() for path in folder.path.rglob("*.*")} == before


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: b"",
        lambda whole: whole[:-1],
        lambda whole: bytes(len(whole)),
        lambda whole: whole[:99] + b"\xff" * 9 + whole[108:],
        lambda whole: whole.replace(b'"status":"ok"', b'"status":"oj"'),
    ],
)
def test_a_damaged_result_is_named_and_hides_no_other(folder, finished, damage):
    trial = finished[0].trial
    path, rows = folder.result_path(trial), ("report", folder.path, "--trials", "--format", "json")
    whole = len(json.loads(optlab(*rows)[1]))
    path.write_bytes(damage(path.read_bytes()))
    status, out, err = optlab(*rows)
    assert (status, len(json.loads(out))) == (0, whole - 1)
    assert path.name in err
    warnings = []
    assert folder.read_result(trial, warnings.append) is None
    assert path.name in warnings[0]
    assert path.with_suffix(".damaged").exists()


def test_a_result_under_another_trials_name_does_not_settle_it(folder, finished):
    first, second = (each.trial for each in finished[:2])
    shutil.copy(folder.result_path(first), folder.result_path(second))
    warnings = []
    assert folder.read_result(second, warnings.append) is None
    assert "holds the result of another trial" in warnings[0]


@pytest.mark.parametrize("part", ["runs", "trials"])
def test_a_newer_format_is_refused_and_left_as_it_is(folder, part):
    path, newer = min((folder.path / part).iterdir()), '{"format": 999, "all": "new"}'
    path.write_text(newer)
    status, out, err = optlab("report", folder.path)
    assert (status, out) == (2, "")
    assert f"{path}: has format 999" in err
    if part == "runs":
        with pytest.raises(InputError, match="Upgrade optlab"):
            folder.prepare()
    assert path.read_text() == newer
