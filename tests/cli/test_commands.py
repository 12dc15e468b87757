import json
import subprocess
import sys
from pathlib import Path

import pytest
from support.command import optlab

from optlab.report.catalog import manual_page


def python(*arguments, cwd=None):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


def git(folder, *arguments):
    command = ["git", "-c", "user.name=t", "-c", "user.email=t@example.invalid", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The starter project in a dirty git checkout, and what running it printed."""
    folder = tmp_path_factory.mktemp("my projét")
    assert optlab("init", folder)[0] == 0
    for command in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        git(folder, *command)
    with (folder / "suite.yaml").open("a") as file:
        file.write("# edited\n")
    overrides = ["train.steps=30", "seeds=0", "matrix.precision=[fp32, tf32]", "--device=cpu"]
    return folder, python("-m", "optlab", "run", "suite.yaml", *overrides, cwd=folder)


def test_the_starter_project_ends_in_a_table_and_a_report(project):
    folder, done = project
    assert done.returncode == 0, done.stderr
    assert "schedulefree-adamw / fp32" in done.stdout
    assert "needs a CUDA device" in " ".join(done.stdout.split())
    assert "[3/3]" in done.stderr
    assert "[3/3]" not in done.stdout
    assert "<html" in (folder / "results/suite/report.html").read_text()


def test_results_record_the_commit_and_the_resolved_suite(project):
    folder, _ = project
    result = json.loads(next((folder / "results/suite/trials").glob("*.json")).read_text())
    assert result["provenance"]["git_commit"] == git(folder, "rev-parse", "HEAD").strip()
    assert result["provenance"]["git_dirty"] is True
    run = json.loads(next((folder / "results/suite/runs").glob("*.json")).read_text())
    assert run["suite"]["train"]["steps"] == 30
    assert run["suite"]["matrix"]["optimizer"][1]["lr"] == 1


@pytest.mark.parametrize("arguments", [["--help"], ["list"], ["report", "results/suite"]])
def test_light_commands_never_import_torch(project, arguments):
    done = python("-X", "importtime", "-m", "optlab", *arguments, cwd=project[0])
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "typer" in imported
    assert "torch" not in imported


def test_init_overwrites_nothing(project):
    status, _, error = optlab("init", project[0])
    assert (status, "already exists" in error) == (2, True)
    assert (project[0] / "suite.yaml").read_text().endswith("# edited\n")


def test_a_misspelling_exits_2_before_anything_is_written(tmp_path):
    (tmp_path / "s.yaml").write_text("workload: gpt\nmatrix:\n  optimizer: [adamw, prodgy]\n")
    status, out, error = optlab("run", tmp_path / "s.yaml", "--out", tmp_path / "out")
    assert (status, out) == (2, "")
    assert (
        "s.yaml:3: matrix.optimizer.1: unknown optimizer 'prodgy'. Did you mean 'prodigy'?" in error
    )
    assert not (tmp_path / "out").exists()


def test_no_ok_cell_exits_1(tmp_path):
    overrides = ["matrix.precision=tf32", "--device=cpu"]
    status, out, _ = optlab("run", *overrides, "--out", tmp_path)
    assert (status, "unavailable" in out) == (1, True)


def test_a_missing_device_is_bad_input(tmp_path):
    status, _, error = optlab("run", "--device", "cuda:99", "--out", tmp_path)
    assert (status, "--device cuda:99" in error) == (2, True)


def test_doctor_says_what_cannot_run_and_why():
    status, out, _ = optlab("doctor", "--device", "cpu")
    assert status == 0
    assert "tf32 needs a CUDA device" in out


def test_list_shows_options_for_one_axis():
    status, out, _ = optlab("list", "optimizers")
    assert (status, "prodigy" in out, "lr=1.0" in out, "bf16" in out.split()) == (
        0,
        True,
        True,
        False,
    )
    assert "Did you mean 'precision'" in optlab("list", "precison")[2]


def test_the_page_of_techniques_is_the_catalog():
    page = Path(__file__).parents[2] / "docs/techniques.md"
    assert page.read_text().strip() == manual_page()
