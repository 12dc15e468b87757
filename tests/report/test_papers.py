import math
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from pypdf import PdfReader
from support import suites_shown
from support.command import optlab as command
from support.results import AWKWARD_LABELS, cell, repeats, result, write

import optlab
from optlab.report.latex import for_latex
from optlab.schema.result import Result
from optlab.store.formats import read_stored

RELEASED = Path(__file__).parents[1] / "fixtures" / "format-1" / "results"
TEX_LABELS = [r"\input{x} 100% a_b #1 $x^2$ & ~", "[2mm] a--b", "* β2=0.95 été 模型"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return suites_shown.tuned_with_metrics(tmp_path_factory.mktemp("results"))


def written(folder, path, *options):
    assert command("report", folder, "-o", path, *options) == (0, "", "")
    return path


def test_a_pdf_has_a_page_for_each_chart_with_its_title_and_legend(folder, tmp_path):
    path = written(folder, tmp_path / "charts.PDF", "--chart", "memory", "--chart", "loss-steps")
    memory, loss = (page.extract_text() for page in PdfReader(path).pages)
    assert "Memory by component" in memory
    assert all(text in loss for text in ("against steps", "100 steps", *suites_shown.NAMES))


def test_a_png_is_opaque_and_sharp(folder, tmp_path):
    picture = Image.open(written(folder, tmp_path / "chart.png", "--chart", "loss-steps"))
    pixels = np.array(picture.convert("RGBA"))
    assert (picture.format, picture.width > 1500, pixels[..., 3].min()) == ("PNG", True, 255)
    assert 0.5 < (pixels == 255).all(axis=2).mean() < 0.99


def test_a_sheet_holds_every_chart_and_none_covers_another(folder, tmp_path):
    sheet = ElementTree.parse(written(folder, tmp_path / "charts.svg")).getroot()
    sides = ("x", "y", "width", "height")
    boxes = [[float(part.get(key)) for key in sides] for part in sheet.findall("{*}svg")]
    assert len(boxes) > 6
    for index, (x, y, width, height) in enumerate(boxes):
        assert x + width <= float(sheet.get("width"))
        assert y + height <= float(sheet.get("height"))
        assert all(a >= x + width or b >= y + height for a, b, *_ in boxes[index + 1 :])


def test_a_folder_with_no_ok_cell_gives_no_picture(tmp_path):
    write(tmp_path, repeats(cell(), status="unavailable", reason="needs a CUDA device"))
    status, _, err = command("report", tmp_path, "-o", tmp_path / "charts.pdf")
    assert (status, "no chart" in err, (tmp_path / "charts.pdf").exists()) == (2, True, False)


def test_an_unknown_suffix_gets_the_table(folder, tmp_path):
    assert "\ncell  " in written(folder, tmp_path / "table.out").read_text("utf-8")


def test_a_tex_file_is_a_booktabs_table(folder, tmp_path):
    lines = written(folder, tmp_path / "table.tex").read_text("utf-8").splitlines()
    head, first, second, _ = (line.split(" & ") for line in lines if line.endswith(r" \\"))
    assert {r"\toprule", r"\midrule", r"\bottomrule"} <= set(lines)
    assert first[head.index(r"f1\_macro")] == "0.8125"
    assert first[head.index("loss")] == r"2.310{\scriptsize$\pm$0.010}"  # of 2.30, 2.31 and 2.32
    assert r"\textbf{compact-muon / bf16-mixed}" in second[0]
    assert second[head.index("loss gap")].startswith("$-$0.190")


def test_users_text_is_no_latex():
    assert for_latex(r"\a{b}_%$&#") == r"\textbackslash{}a\{b\}\_\%\$\&\#"
    assert for_latex("[x] a--b\né β") == r"{[}x{]} a-{}-b é $\beta$"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_the_tables_compile_and_fit_the_page(folder, tmp_path):
    trials = [x for label in AWKWARD_LABELS + TEX_LABELS for x in repeats(cell(label))]
    awkward = write(tmp_path / "awkward", trials, name="50% of_it")
    many = suites_shown.forty_cells(tmp_path / "many")
    timed = suites_shown.equal_time(tmp_path / "timed")
    sources = [(awkward,), (folder,), (timed,), (many,), (many, "--trials"), (RELEASED,)]
    for index, (source, *options) in enumerate(sources):
        written(source, tmp_path / f"{index}.tex", *options)
    body = "".join(rf"\input{{{index}}}\clearpage" for index in range(len(sources)))
    start = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "paper.tex").write_text(start + body + r"\end{document}")
    arguments = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "paper"]
    done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, errors="replace")
    assert done.returncode == 0, done.stdout
    assert [fault for fault in ("Overfull", "too large") if fault in done.stdout] == []
    text = "".join(PdfReader(tmp_path / "paper.pdf").pages[0].extract_text().split())
    assert all(part in text for part in ("input{x}100%", "[2mm]a--b", "[U+6A21]", "</script>"))


def test_curves_have_every_point_with_its_time(tmp_path):
    compiled = {"figures": {"compile_cold_seconds": 5.0}}
    trials = [result(cell("a"), 7, seconds=0.5, curve=[4.0, 3.0, 2.0], **compiled)]
    trials += repeats(cell("b"), status="unavailable", reason="no")
    frame = optlab.curves(write(tmp_path, trials))
    assert list(frame) == ["label", "seed", "curve", "step", "seconds", "value"]
    assert frame[frame.curve == "val_loss"].to_numpy().tolist() == [
        ["a", 7, "val_loss", 0, 5.0, 4.0],
        ["a", 7, "val_loss", 50, 30.0, 3.0],
        ["a", 7, "val_loss", 100, 55.0, 2.0],
    ]
    assert list(frame[frame.curve == "train_loss"].value) == trials[0].losses


def test_curves_keep_the_cells_of_different_tables_apart(tmp_path):
    frame = optlab.curves(write(tmp_path, [result(cell(steps=steps)) for steps in (10, 20)]))
    assert frame.groupby("label").step.max().to_dict() == {
        "gpt, train, 10 steps, cpu: adamw": 10,
        "gpt, train, 20 steps, cpu: adamw": 20,
    }


def test_a_folder_without_curves_gives_the_columns(tmp_path):
    frame = optlab.curves(write(tmp_path, repeats(cell(), status="invalid", reason="no")))
    assert frame.shape == (0, 6)


def test_curves_of_a_released_folder_are_those_of_its_files():
    frame = optlab.curves(RELEASED)
    stored = [read_stored(path, Result) for path in RELEASED.glob("trials/*.json")]
    trained = [each for each in stored if each.trial.purpose == "measure" and each.losses]
    assert {each.status for each in trained} == {"ok", "diverged", "inactive"}
    for each in trained:
        own = frame[(frame.label == each.trial.cell.label) & (frame.seed == each.trial.seed)]
        values = own[own.curve == "train_loss"].value
        assert [None if math.isnan(x) else x for x in values] == each.losses
        assert set(own.curve) == {"train_loss", *(k for k, v in each.curves.items() if v.steps)}
