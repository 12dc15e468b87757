import csv
import io
import json
import math
import re
from urllib.parse import unquote
from xml.etree import ElementTree

import pandas as pd
import pytest
from markdown_it import MarkdownIt
from rich.cells import cell_len
from rich.console import Console
from support import results
from support.results import AWKWARD_LABELS, cell, read, repeats, result
from support.trials import trial

from optlab.report.columns import columns_for
from optlab.report.formats import render, write
from optlab.report.terminal import print_table
from optlab.report.text import visible

FIGURES = {
    "compile_cold_seconds": 62.5,
    "compile_warm_seconds": 5.25,
    "skipped_steps": 17,
    "lost_update_share": 0.375,
    "fp8_matmul_share": 0.875,
    "latency_p99_seconds": 0.0123,
    "bandwidth_share": 0.815,
}


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    trials = [r for label in AWKWARD_LABELS for r in repeats(cell(label), notes=[label])]
    trials += repeats(cell("refused"), status="invalid", reason=AWKWARD_LABELS[6])
    folder = results.write(tmp_path_factory.mktemp("awkward"), trials, name="[b]<i>")
    return read(folder, whole_curves=True)


def shown(comparison, width, trials=False):
    out = io.StringIO()
    print_table(comparison, Console(file=out, width=width, color_system=None), trials)
    return out.getvalue()


@pytest.mark.parametrize("width", [40, 80, 120, 300])
def test_the_terminal_table_fits_and_cuts_no_figure(tmp_path, width):
    long = cell("schedulefree-adamw-fused bf16-master inductor in-backward 模型 " * 2)
    trials = repeats(cell("a")) + repeats(long, [1.0, 1.1, 1.2], 123.456, figures=FIGURES)
    comparison = read(results.write(tmp_path, trials))
    text = shown(comparison, width)
    assert max(map(cell_len, text.splitlines())) <= width
    assert "…" not in text
    assert (text.count("\ncell "), "1.100" in text) == (1, True)
    figures = {"62.5 s": "compile", "17": "skipped", "87.5%": "in fp8", "12.3 ms": "p99"}
    left_out = " ".join(text.split()).partition("No room for")[2]
    assert [figure for figure, title in figures.items() if figure in text] == [
        figure for figure, title in figures.items() if title not in left_out
    ]
    assert all(f"| {figure} |" in render(comparison, "markdown") for figure in figures)


def test_a_real_trials_fp8_share_and_perplexity_reach_the_table(tmp_path):
    pytest.importorskip("torchao")
    measured = trial(precision="fp8-ao", train={"steps": 2, "eval_every": 0, "eval_samples": 4})
    [row] = read(results.write(tmp_path, [measured])).rows
    written = {column.title: column.write(row) for column in columns_for([row])}
    assert written["in fp8"] == f"{measured.figures['fp8_matmul_share']:.1%}"
    assert float(written["ppl"]) == pytest.approx(math.exp(measured.val_loss), rel=0.01)


def test_the_terminal_shows_labels_and_refusals_as_text(awkward):
    text = shown(awkward, 200)
    assert all(visible(label) in text for label in AWKWARD_LABELS)
    assert r"invalid: refused: \x1b[31mred" in text
    assert not set(text) & {"\x1b", "\x07"}
    assert "a|b, seed 2" in shown(awkward, 200, trials=True)


def test_a_target_that_is_never_reached_is_not_a_number(tmp_path):
    folder = results.write(tmp_path, [result(cell("a")), result(cell("b"), loss=3.0)])
    assert re.search(r"^b .* never ", shown(read(folder), 200), re.MULTILINE)


def test_markdown_keeps_labels_as_plain_cells(awkward):
    tokens = MarkdownIt().enable("table").parse(render(awkward, "markdown"))
    inline = [token.children for token in tokens if token.type == "inline"]
    assert {part.type for parts in inline for part in parts} <= {
        "text",
        "strong_open",
        "strong_close",
    }
    texts = {"".join(part.content for part in parts) for parts in inline}
    assert {visible(label) for label in AWKWARD_LABELS} <= texts


def test_csv_keeps_numbers_exact_and_formulas_inert(awkward):
    lines = list(csv.DictReader(io.StringIO(render(awkward, "csv"))))
    assert [line["label"] for line in lines[2:4]] == ["'=1+1", "a|b"]
    assert float(lines[0]["val_loss"]) == awkward.rows[0]["val_loss"]
    assert (lines[-1]["val_loss"], lines[-1]["status"]) == ("", "invalid")


@pytest.mark.parametrize("trials", [False, True])
def test_json_and_parquet_hold_the_rows(awkward, tmp_path, trials):
    rows = awkward.trial_rows if trials else awkward.rows
    assert json.loads(render(awkward, "json", trials)) == rows
    write(awkward, "parquet", tmp_path / "rows.parquet", trials)
    frame = pd.read_parquet(tmp_path / "rows.parquet")
    assert list(frame["label"]) == [row["label"] for row in rows]
    assert frame["val_loss"][0] == rows[0]["val_loss"]


def test_tensorboard_reads_the_exported_curves(awkward, tmp_path):
    reading = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    for _ in range(2):
        write(awkward, "tensorboard", tmp_path / "board")
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert len(files) == 3 * len(AWKWARD_LABELS)
    assert all(len(path.relative_to(tmp_path / "board").parts) == 4 for path in files)
    run = reading.EventAccumulator(str(next(tmp_path.rglob("a-b")) / "seed-0")).Reload()
    last = run.Scalars("val_loss")[-1]
    assert (last.step, last.value, len(run.Scalars("train_loss"))) == (100, 2.0, 100)


def test_markdown_links_svg_charts_that_draw_the_right_front(tmp_path):
    points = {"<b>&small": (3.0, 1), "mid": (2.0, 2), "beaten": (2.5, 3), "equal": (2.0, 4)}
    points["best"] = (1.0, 5)
    trials = [result(cell(k), loss=loss, peak=gb * 10**9) for k, (loss, gb) in points.items()]
    page = tmp_path / "out" / "my report.md"
    write(read(results.write(tmp_path / "in", trials)), "markdown", page)
    charts = {}
    for link in re.findall(r"!\[.*]\((.*)\)", page.read_text()):
        svg = ElementTree.parse(page.parent / unquote(link))
        charts[link.rpartition("/1-")[2]] = {text.text for text in svg.iterfind(".//{*}text")}
    assert set(points) <= charts["loss-steps.svg"] & charts["memory.svg"] & charts["gaps.svg"]
    front = {text for text in charts["pareto-memory.svg"] if re.match(r"\d  ", text or "")}
    assert front == {"1  <b>&small", "2  mid", "3  best"}


def test_a_long_trial_keeps_the_page_light(tmp_path):
    def size(steps):
        trial = result(cell(steps=steps), curve=[4 - i / steps for i in range(0, steps, 10)])
        return len(render(read(results.write(tmp_path / str(steps), [trial])), "html"))

    assert size(100_000) - size(100) < 10_000
