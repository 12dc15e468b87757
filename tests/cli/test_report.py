import json
import os
import subprocess
import sys

import pytest
from support.command import optlab
from support.results import cell, repeats, write


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "in", [*repeats(cell("é")), *repeats(cell("b"), [1.0, 1.1, 1.2])])


def test_the_table_ends_in_the_verdict(folder):
    status, out, err = optlab("report", folder)
    assert (status, err) == (0, "")
    assert "-1.000 better" in out
    assert out.split("\n\n")[-1].startswith("b reaches a loss of 2.100 soonest")


def test_json_goes_to_standard_output_and_warnings_do_not(folder):
    (folder / "trials" / "cut.json").write_text("{")
    status, out, err = optlab("report", folder, "--format", "json", "--trials")
    assert (status, "cut.json" in err) == (0, True)
    assert [(row["label"], row["seed"]) for row in json.loads(out)][2:4] == [("é", 2), ("b", 0)]


def test_the_output_files_suffix_chooses_the_format(folder, tmp_path):
    assert optlab("report", folder, "-o", tmp_path / "new" / "rows.CSV")[:2] == (0, "")
    assert (tmp_path / "new" / "rows.CSV").read_text("utf-8").startswith("label,workload,")


def test_the_output_replaces_no_link_and_no_pipe(folder, tmp_path):
    (tmp_path / "link.csv").symlink_to(tmp_path / "real.csv")
    os.mkfifo(tmp_path / "pipe")
    assert optlab("report", folder, "-o", tmp_path / "link.csv")[0] == 0
    assert optlab("report", folder, "-o", tmp_path / "pipe")[0] == 2
    assert (tmp_path / "real.csv").is_file()
    assert (tmp_path / "pipe").is_fifo()


def test_no_ok_cell_is_status_1_with_the_reason(tmp_path):
    write(tmp_path, repeats(cell(), status="unavailable", reason="needs a CUDA device"))
    status, out, _ = optlab("report", tmp_path)
    assert (status, "unavailable: adamw: needs a CUDA device" in out) == (1, True)


def test_bad_input_is_status_2_with_the_cause(folder, tmp_path):
    (tmp_path / "file").write_text("kept")
    for arguments, cause in [
        ([tmp_path / "absent"], "does not exist"),
        ([folder, "--format", "parquet"], "-o"),
        ([folder, "--format", "pdf"], "-o"),
        ([folder, "--chart", "memory"], ".pdf"),
        ([folder, "--chart", "memori", "-o", tmp_path / "x.png"], "Did you mean 'memory'"),
        ([folder, "-o", tmp_path], "is a folder"),
        ([folder, "-o", tmp_path / "file" / "x.csv"], "cannot be written"),
        ([tmp_path / "file", "-o", tmp_path / "file"], "overwrite"),
        ([folder, "--target-loss", "nan"], "--target-loss"),
    ]:
        status, out, err = optlab("report", *arguments)
        assert (status, out, cause in " ".join(err.split())) == (2, "", True), err
    assert (tmp_path / "file").read_text() == "kept"


def test_reporting_never_imports_torch(folder):
    script = """
import sys
from optlab.cli import main
for extra in (["report", "--format", "html"], ["recommend"], ["compare", sys.argv[-1]]):
    sys.argv = ["optlab", *extra, sys.argv[-1]]
    try:
        main()
    except SystemExit as stop:
        assert not stop.code, extra
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, folder], check=True, stdout=subprocess.DEVNULL)
