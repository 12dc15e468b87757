"""The page in a real browser, with no network."""

from pathlib import Path
from string import ascii_lowercase
from xml.etree import ElementTree

import pytest
import vl_convert
from PIL import Image
from support import results
from support.browser import DESKTOP, DRAWN, LABELS, PHONE, chart_text, chromium, opened, overflowing
from support.results import AWKWARD_LABELS, cell, read, repeats

from optlab.analysis.recommend import recommend
from optlab.report.advice import code_for
from optlab.report.formats import write
from optlab.report.html import vega_script
from optlab.report.text import visible

STUDY = Path(__file__).parents[2] / "results/reference/study/report.html"
WORDS = "input[type=search]"


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


def report(folder):
    write(read(folder), "html", folder / "report.html")
    return folder / "report.html"


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Tuned cells, among them emulated, diverged and refused ones, and two with equal curves."""
    losses = {"adamw": 2.0, "adamw-fused": 2.0, "muon": 1.8, "sgd": 2.6}
    trials, tunings = [], []
    for index, (name, loss) in enumerate(losses.items()):
        own = {p: cell(f"{name} {p}", optimizer=name, precision=p) for p in ("fp32", "bf16-mixed")}
        for precision, one in own.items():
            fields = {"emulated": precision != "fp32", "peak": (1 + index) * 10**9}
            if name == "sgd":
                status = "diverged" if precision == "fp32" else "unavailable"
                fields |= {"status": status, "reason": "a long reason, " * 12}
            trials += repeats(one, [loss, loss + 0.1, loss + 0.2], **fields)
        points = [({"lr": 1e-4}, loss + 0.5), ({"lr": 1e-3}, loss), ({"lr": 0.1}, None)]
        tunings.append(
            {"group": one.group, "optimizer": name, "cells": [c.id for c in own.values()]}
            | {"points": points, "best": {"lr": 1e-3}, "at_edge": False}
        )
    folder = tmp_path_factory.mktemp("mixed")
    return report(results.write(folder, trials, name="language", tunings=tunings))


@pytest.fixture(scope="module")
def shared_page(browser, mixed):
    with opened(browser, mixed, viewport=DESKTOP, permissions=["clipboard-read"]) as page:
        yield page


@pytest.fixture
def page(shared_page):
    shared_page.set_viewport_size(DESKTOP)
    yield shared_page
    shared_page.click(".clear")


def listed(page):
    return page.locator(LABELS).all_text_contents()


def find(page, words):
    page.fill(WORDS, words)
    page.press(WORDS, "Enter")
    return set(listed(page))


def try_every_filter_and_sort(page):
    for section in page.locator(".group").all():
        everything = set(section.locator(LABELS).all_text_contents())
        for axis in section.locator("select.axis").all():
            seen = []
            for index in range(1, axis.locator("option").count()):
                axis.select_option(index=index)
                assert overflowing(page) == []
                shown = section.locator(LABELS).all_text_contents()
                charted = section.locator("figure:not(.map) :is(text, .legend > *):visible")
                assert set(charted.all_text_contents()) & everything <= set(shown)
                seen += shown
            assert sorted(seen) == sorted(everything)
            axis.select_option(index=0)
        for column, heading in enumerate(section.locator("thead button").all(), 1):
            for descending in (False, True):
                heading.dispatch_event("click")
                assert overflowing(page) == []
                cells = section.locator(f"td[data-value]:nth-child({column})")
                values = cells.evaluate_all("cells => cells.map(cell => cell.dataset.value)")
                known = [float(value) for value in values if value]
                assert known == sorted(known, reverse=descending)
                assert all(values[: len(known)])
        section.locator(".clear").click()


def test_every_filter_and_sort_of_a_report_with_failed_cells(page):
    try_every_filter_and_sort(page)


@pytest.mark.slow
def test_every_filter_and_sort_of_a_report_with_failed_cells_on_a_phone(browser, mixed):
    with opened(browser, mixed, viewport=PHONE, color_scheme="dark") as page:
        try_every_filter_and_sort(page)


@pytest.mark.slow
@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_every_filter_and_sort_of_the_stored_study(browser, viewport):
    with opened(browser, STUDY, viewport=viewport) as page:
        assert page.text_content("#language h2").startswith("language")
        try_every_filter_and_sort(page)


def test_words_find_either_value_of_one_axis_and_both_of_two(page):
    assert {label.split()[0] for label in find(page, "muon adamw")} == {
        "muon",
        "adamw",
        "adamw-fused",
    }
    assert find(page, "muon, sgd fp32") == {"muon fp32", "sgd fp32"}
    assert find(page, "adamw fused bf16") == {"adamw-fused bf16-mixed"}
    assert find(page, "lion") == set()


def test_emulated_cells_leave_the_time_chart_empty_and_the_lr_chart_follows(page):
    page.select_option("[aria-label=precision]", label="bf16-mixed")
    assert chart_text(page, "loss-time") == []
    assert page.is_visible("[data-figure=loss-time] .empty")
    find(page, "muon")
    assert [text for text in chart_text(page, "lr") if "16" in text] == ["muon bf16-mixed"]
    assert page.text_content("[data-figure=lr] figcaption b") == "Showing 1 of 4 tunings."


def colors(page, name):
    page.wait_for_selector(DRAWN)
    lines = page.locator(f"[data-figure={name}] .mark-line path")
    return dict(lines.evaluate_all("x => x.map(y => [y.__data__.datum.label, y.__data__.stroke])"))


def test_a_cell_keeps_its_colour_and_the_baseline_sorts_at_zero(page):
    before = colors(page, "loss-steps")
    assert len(set(before.values())) == 6
    for _ in range(2):
        page.click("thead button:text-is('loss gap')")
    assert listed(page).index("adamw fp32") < listed(page).index("muon fp32")
    find(page, "fp32")
    for name in ("loss-steps", "loss-time", "gap-steps", "train-loss"):
        assert colors(page, name) == {k: v for k, v in before.items() if "fp32" in k}


def test_a_point_names_every_cell_under_it_and_the_legend_highlights_one(page):
    points = page.locator("[data-figure=loss-time] .mark-symbol").first.locator("path")
    own = points.evaluate_all("points => points.map(point => point.__data__.datum.label)")
    points.nth(len(own) - 1 - own[::-1].index("adamw fp32")).hover(force=True)
    rows = [row.split("\t") for row in page.locator(".tooltip tr").all_inner_texts()]
    assert rows[0][:4] == ["cell", "step", "seconds", "loss"]
    assert sorted(row[:4] for row in rows[1:]) == [
        [label, "100", "1.00", "2.100"] for label in ("adamw fp32", "adamw-fused fp32")
    ]
    page.click("[data-figure=loss-time] .legend button:text-is('adamw fp32')")
    page.wait_for_selector(DRAWN)
    strong = page.locator("[data-figure=loss-steps] .mark-line path[opacity='1']")
    assert strong.evaluate_all("x => x.map(y => y.__data__.datum.label)") == ["adamw fp32"]


def test_ticked_cells_are_charted_alone_and_survive_leaving_the_page(page):
    page.check("[aria-label='Compare muon fp32']")
    find(page, "fused")
    page.check("[aria-label='Compare adamw-fused fp32']")
    page.select_option("[aria-label=precision]", label="fp32")
    page.wait_for_selector(DRAWN)
    page.goto("about:blank")
    page.go_back()
    assert set(colors(page, "gap-steps")) == {"muon fp32", "adamw-fused fp32"}
    assert (page.input_value(WORDS), listed(page)) == ("fused", ["adamw-fused fp32"])


def test_a_memory_limit_hides_what_does_not_fit_and_names_the_best_that_does(page, mixed):
    [group] = read(mixed.parent).groups
    for gigabytes, fitting in ((3, 6), (2.9, 4), (1, 2), (0.9, 0)):
        page.fill("[name=memory]", str(gigabytes))
        page.wait_for_selector(f"output:text-is('{fitting} of 8 cells')")
        winner = recommend(group, memory_bytes=int(gigabytes * 1e9)).winner
        assert (f", {winner.label} " if winner else "none fits") in page.text_content(".within")


def test_a_saved_chart_has_a_title_a_legend_and_a_background(page):
    find(page, "muon")
    page.wait_for_selector(DRAWN)
    files = {}
    for kind in ("png", "svg"):
        with page.expect_download() as download:
            page.click(f"[data-figure=loss-steps] [value={kind}]")
        assert download.value.suggested_filename == f"language-loss-steps.{kind}"
        files[kind] = download.value.path()
    assert Image.open(files["png"]).getpixel((0, 0)) == (255, 255, 255, 255)
    texts = {text.text for text in ElementTree.parse(files["svg"]).iterfind(".//{*}text")}
    assert {"language: Validation loss against steps", "muon fp32"} <= texts
    assert "adamw fp32" not in texts
    keys = ElementTree.parse(files["svg"]).iterfind(
        ".//*[@class='mark-symbol role-legend-symbol']/*"
    )
    drawn = {(color, "1") for color in colors(page, "loss-steps").values()}
    assert {(key.get("stroke"), key.get("opacity", "1")) for key in keys} == drawn


def test_a_button_copies_the_winners_code(page, mixed):
    page.click("summary:has-text('in your own code')")
    page.click(".copy:visible")
    code = code_for(recommend(read(mixed.parent).groups[0]))
    assert page.evaluate("navigator.clipboard.readText()").strip() == code.strip()


def test_printing_keeps_every_column(page):
    wide = page.add_style_tag(content="thead th { min-width: 200px } body { width: 980px }")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    page.emulate_media(media="print")
    last = page.locator("thead th").last.bounding_box()
    body = page.locator("body").bounding_box()
    page.emulate_media(media="screen")
    wide.evaluate("style => style.remove()")
    assert last["x"] + last["width"] <= body["x"] + body["width"]


@pytest.mark.slow
def test_200_cells_sort_and_filter_and_the_charts_follow(browser, tmp_path):
    precisions = ("fp32", "tf32", "bf16-mixed", "fp16-mixed")
    results.write(tmp_path, list(results.matrix(25, seeds=2, precisions=precisions)))
    rows = read(tmp_path).rows
    ok = [row for row in rows if row["status"] == "ok"]
    with opened(browser, report(tmp_path), color_scheme="dark") as page:
        winner = page.locator(LABELS).first.text_content()
        assert f"{winner} reaches the baseline's final loss" in page.text_content(".headline")
        assert page.get_attribute("html", "data-theme") == "dark"
        assert page.locator(LABELS).count() == 200
        assert chart_text(page, "map-loss").count("unavailable") == 50
        lines = set(chart_text(page, "loss-steps")) & {row["label"] for row in rows}
        assert len(lines) == 10
        assert {winner, rows[0]["label"]} <= lines

        page.select_option("select[aria-label=optimizer]", label="sgd")
        page.click("thead button:text-is('peak')")
        own = sorted((r for r in ok if r["optimizer"] == "sgd"), key=lambda r: r["peak_bytes"])
        peaks = {row["label"]: row["peak_bytes"] for row in own}
        listed = page.locator(LABELS).all_text_contents()
        assert [peaks[label] for label in listed[: len(own)]] == list(peaks.values())
        assert set(chart_text(page, "memory")) & {row["label"] for row in rows} == set(peaks)

        page.click(LABELS)
        about = page.locator(".about:visible").text_content()
        assert "expected moves; saw moved" in about
        assert "torch: 2.13.0" in about

        page.fill(WORDS, "lamb")
        page.wait_for_selector("output:text-is('0 of 200 cells')")


def test_labels_stay_text_and_in_view_on_a_phone(browser, tmp_path):
    cells = [cell(label) for label in AWKWARD_LABELS]
    trials = [r for one in cells for r in repeats(one, notes=[one.label])]
    results.write(tmp_path, trials, name=AWKWARD_LABELS[0])
    labels = {visible(label) for label in AWKWARD_LABELS}
    with opened(browser, report(tmp_path), viewport=PHONE) as page:
        assert set(page.locator(LABELS).all_text_contents()) == labels
        drawn = {text.rstrip("\u200b") for text in chart_text(page, "memory")}
        assert {"=1+1", "a|b", "[red]x[/red]", "constructor", "__proto__"} <= drawn
        page.locator("[data-figure=memory] .mark-rect path").nth(4).hover()
        assert AWKWARD_LABELS[1] in page.text_content(".tooltip")
        assert page.evaluate("[window.ran, document.images.length]") == [None, 0]

        page.click(LABELS)
        page.eval_on_selector(".scroll", "box => box.scrollLeft = box.scrollWidth")
        for selector in (LABELS, ".about dl:visible"):
            box = page.locator(selector).first.bounding_box()
            assert 0 <= box["x"] < box["x"] + box["width"] <= PHONE["width"]


def test_a_suite_in_which_nothing_ran_still_has_a_page_whose_lists_open(browser, tmp_path):
    waiting = list(ascii_lowercase)
    trials = repeats(cell(), status="invalid", reason="it cannot")
    results.write(tmp_path, trials, cells=[cell(), *map(cell, waiting)])
    with opened(browser, report(tmp_path)) as page:
        assert page.text_content(".headline") == "No cell is ok."
        assert page.text_content(".failed") == "invalid it cannot"
        page.click(".more:text-is('and 21 more')")
        assert f"Not run yet: {', '.join(waiting)}." in page.inner_text(".warning")


def test_tuning_gives_the_label_the_edge_warning_and_the_lr_chart(browser, tmp_path):
    cells = [cell("inside"), cell("edge"), cell("left alone")]
    points = [({"lr": 1e-4}, 2.9), ({"lr": 1e-3}, 2.2), ({"lr": 1e-2}, 2.5), ({"lr": 0.1}, None)]
    tunings = [
        {"group": one.group, "optimizer": one.label, "cells": [one.id], "points": points[:count]}
        | {"best": {"lr": 1e-3}, "at_edge": count == 2}
        for one, count in zip(cells, (4, 2), strict=False)
    ]
    results.write(tmp_path, [r for one in cells for r in repeats(one)], tunings=tunings)
    assert [row["tuned"] for row in read(tmp_path).rows] == [True, True, False]
    with opened(browser, report(tmp_path)) as page:
        assert {"inside", "edge", "1e-4", "1e-1"} <= set(chart_text(page, "lr"))
        assert "edge of its range for edge," in page.text_content(".warning")
        assert "Untuned, unlike the others: left alone." in page.text_content(".notes")


def test_the_script_is_bundled_once_and_again_if_the_cache_is_damaged(tmp_path, monkeypatch):
    bundles = iter(["first('</script>')", "second()"])
    monkeypatch.setattr(vl_convert, "javascript_bundle", lambda: next(bundles))
    monkeypatch.setenv("OPTLAB_CACHE", str(tmp_path))
    assert vega_script() == vega_script() == r"first('\x3c/script>')"
    [kept] = tmp_path.iterdir()
    kept.write_bytes(kept.read_bytes()[:-3])
    assert vega_script() == "second()"
