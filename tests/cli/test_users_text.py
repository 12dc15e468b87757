"""What users wrote, in a folder or an argument, stays text in the commands."""

import io
import os
import subprocess
import sys

import pytest
from support import results
from support.command import optlab
from support.results import AWKWARD_LABELS, cell, repeats

from optlab.cli import main
from optlab.schema.trial import Choice

READERS = [("report",), ("report", "--format=html"), ("recommend",), ("compare", ".")]


@pytest.mark.parametrize("command", READERS, ids=" ".join)
def test_reading_a_folder_runs_none_of_the_code_that_it_names(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "planted.py").write_text("open('ran', 'w').close()")
    cells = []
    for label, target in (("file", f"{tmp_path}/planted.py:x"), ("module", "planted:x")):
        own = {
            axis: Choice(axis=axis, name="x", label=label, target=target, search_path=(".",))
            for axis in ("workload", "optimizer", "compile")
        }
        workload = own.pop("workload")
        cells.append(cell(label, **own).replace(workload=workload))
    results.write(tmp_path, [result for one in cells for result in repeats(one)])
    status, out, _ = optlab(*command, ".")
    assert (status, "module" in out) == (0, True)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("command", ["recommend", "compare"])
def test_no_label_reaches_the_terminal_as_an_escape_or_as_markup(tmp_path, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "300")
    results.write(tmp_path, [r for label in AWKWARD_LABELS for r in repeats(cell(label))])
    _, out, err = optlab(command, *[tmp_path] * (2 if command == "compare" else 1))
    assert "[red]x[/red]" in out
    assert r"\x1b[31mred" in out
    assert "\x1b" not in out + err


@pytest.mark.parametrize("errors", ["strict", "surrogateescape"])  # the latter under LC_ALL=C
def test_a_label_that_the_terminal_cannot_encode_is_escaped(tmp_path, monkeypatch, errors):
    results.write(tmp_path, repeats(cell("été")))
    monkeypatch.setattr(sys, "argv", ["optlab", "report", str(tmp_path)])
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii", errors))
    with pytest.raises(SystemExit, match=r"^0$"):
        main()
    assert rb"\xe9t\xe9" in out.buffer.getvalue()


def test_a_suites_folder_has_the_same_name_under_an_ascii_locale():
    code = "import os, optlab.store.folder as f; print(os.fsencode(f.slug('Zo\\xeb')))"
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    out = subprocess.check_output([sys.executable, "-c", code], env=os.environ | ascii_only)
    assert out.strip() == repr("zoë".encode()).encode()


@pytest.mark.parametrize("command", ["report", "recommend", "init", "convert"])
def test_an_impossible_path_is_named(command):
    status, _, err = optlab(command, "\x1b" + "x" * 300)
    assert status == 2
    assert err.startswith(r"error: \x1bxxx")
    assert "too long" in err
