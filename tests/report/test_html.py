"""The page in a real browser, with no network."""

from contextlib import contextmanager

import pytest
import vl_convert
from support import results
from support.programs import require_program
from support.results import AWKWARD_LABELS, cell, read, repeats

from optlab.report.formats import write
from optlab.report.html import vega_script
from optlab.report.text import visible

DRAWN = "html[data-theme]:not([data-drawing])"
LABELS = "tbody:not([hidden]) th button"


@pytest.fixture(scope="module")
def browser():
    chromium = require_program("chromium", "chromium-browser", "google-chrome")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@contextmanager
def opened(browser, folder, **options):
    path = folder / "report.html"
    write(read(folder), "html", path)
    with browser.new_context(offline=True, **options) as context:
        context.set_default_timeout(120_000)
        page, faults = context.new_page(), []
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("request", lambda sent: sent.url == path.as_uri() or faults.append(sent.url))
        page.goto(path.as_uri())
        page.wait_for_selector(DRAWN)
        assert page.locator(".chart svg").count() == page.locator("figure").count()
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        yield page
        page.wait_for_selector(DRAWN)
        assert faults == []


def chart_text(page, name):
    page.wait_for_selector(DRAWN)
    return page.locator(f"[data-figure={name}] svg text").all_text_contents()


def test_200_cells_sort_and_filter_and_the_charts_follow(browser, tmp_path):
    precisions = ("fp32", "tf32", "bf16-mixed", "fp16-mixed")
    results.write(tmp_path, list(results.matrix(25, seeds=2, precisions=precisions)))
    rows = read(tmp_path).rows
    ok = [row for row in rows if row["status"] == "ok"]
    with opened(browser, tmp_path, color_scheme="dark") as page:
        winner = page.locator(LABELS).first.text_content()
        assert f"{winner} reaches a loss" in page.text_content(".headline")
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

        page.fill("input", "no such label")
        page.wait_for_selector("output:text-is('0 of 200 cells')")


def test_labels_stay_text_on_a_phone(browser, tmp_path):
    cells = [cell(label) for label in AWKWARD_LABELS]
    trials = [r for one in cells for r in repeats(one, notes=[one.label])]
    results.write(tmp_path, trials, name=AWKWARD_LABELS[0])
    labels = {visible(label) for label in AWKWARD_LABELS}
    with opened(browser, tmp_path, viewport={"width": 420, "height": 800}) as page:
        assert set(page.locator(LABELS).all_text_contents()) == labels
        drawn = {text.rstrip("\u200b") for text in chart_text(page, "memory")}
        assert {"=1+1", "a|b", "[red]x[/red]", "constructor", "__proto__"} <= drawn
        page.locator("[data-figure=memory] .mark-rect path").nth(4).hover()
        assert AWKWARD_LABELS[1] in page.text_content("#vg-tooltip-element")
        assert page.evaluate("[window.ran, document.images.length]") == [None, 0]


def test_a_suite_in_which_nothing_ran_still_has_a_page(browser, tmp_path):
    results.write(tmp_path, repeats(cell(), status="invalid", reason="it cannot"))
    with opened(browser, tmp_path) as page:
        assert page.text_content(".headline") == "No cell is ok."
        assert page.text_content(".failed") == "invalid it cannot"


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
    with opened(browser, tmp_path) as page:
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
